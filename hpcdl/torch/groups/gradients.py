"""Makes a step's gradients the mean over all its samples: within a group, and then between them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcdl.errors import UserError
from hpcdl.torch.averaging import ModuleAverager, after_backward
from hpcdl.torch.groups.group import own_group
from hpcdl.torch.groups.sharding import average, complete_rows, copy_from_first, is_dtensor
from hpcdl.torch.tensors import ModuleTensors, is_ddp, watch_gradient


class GroupGradients:
    """DDP and FSDP weigh all ranks alike, so each rank's gradients are first scaled by `weight`.

    Parameters that the script has given to neither are averaged here, once `is_armed`.
    """

    def __init__(
        self,
        model: nn.Module,
        tensors: ModuleTensors,
        optimizers: Sequence[Optimizer],
        on_gradient: Callable[[], None],
        cleanup: ExitStack,
    ) -> None:
        self.weight, self.is_armed, self._is_due, self._is_queued = 1.0, False, False, False
        self._on_gradient, self._cleanup, self._scaled = on_gradient, cleanup, set[int]()
        parameters = [tensors[name] for name in tensors.parameter_names]
        in_ddp = {id(p) for each in model.modules() if is_ddp(each) for p in each.parameters()}
        self._unwrapped = [p for p in parameters if not is_dtensor(p) and id(p) not in in_ddp]
        self._scale(parameters)
        for module in tensors.sharded_modules:
            cleanup.callback(module.register_forward_pre_hook(self._scale_unsharded).remove)
        for each in self._unwrapped:
            watch_gradient(each, self._note_gradient, cleanup)
        for optimizer in optimizers:
            cleanup.callback(optimizer.register_step_pre_hook(lambda *_: self._average()).remove)

    def _scale(self, parameters: Sequence[Tensor]) -> None:
        for each in (p for p in parameters if id(p) not in self._scaled and not is_dtensor(p)):
            self._scaled.add(id(each))
            is_wanted, each.requires_grad = each.requires_grad, True
            self._cleanup.callback(each.register_hook(self._weighted).remove)
            each.requires_grad = is_wanted

    def _scale_unsharded(self, module: nn.Module, _: object) -> None:
        """FSDP's gradients go to other parameters, which a module has only while it runs."""
        self._scale([each for each in module.parameters() if each.requires_grad])

    def _weighted(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if gradient.is_sparse:
            raise UserError("a group cannot exchange sparse gradients. Set sparse=False.")
        self._on_gradient()
        return gradient if self.weight == 1 else gradient * self.weight

    def _note_gradient(self, _: Tensor) -> None:
        self._is_due = True
        if self.is_armed and not self._is_queued:
            self._is_queued = True
            after_backward(self._average, turn=2)

    @torch.no_grad()
    def _average(self) -> None:
        is_due, self._is_due, self._is_queued = self._is_due, False, False
        if not is_due:
            return
        has_gradient = torch.tensor([each.grad is not None for each in self._unwrapped])
        gradients = []
        for each, is_used in zip(
            self._unwrapped, own_group().gather(has_gradient).any(0), strict=True
        ):
            if is_used:
                each.grad = torch.zeros_like(each) if each.grad is None else each.grad
                gradients.append(each.grad)
        average(gradients)


class GroupAverager(ModuleAverager):
    """Averages this rank's rows between the groups, once its own group has agreed on them."""

    turn = 3

    def regroup(self) -> None:
        """MPI carries the rows, as NCCL could not be called off when a group is lost."""

    @torch.no_grad()
    def _finish(self) -> None:
        if self._missing is None:
            return
        if self._member.peers.size == 1:
            self._used[...], self._missing, self._averages = False, None, self._averages + 1
            return
        # DDP writes to every gradient as its pass ends, also to one that was averaged before.
        self._used[...] = [each.grad is not None for each in self._parameters]
        super()._finish()
        whole = [each for each in self._parameters if not is_dtensor(each)]
        gradients = [torch.empty_like(each) if each.grad is None else each.grad for each in whole]
        complete_rows([each for each in gradients if each.ndim])
        copy_from_first([each for each in gradients if not each.ndim])
