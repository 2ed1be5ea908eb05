"""Averages a module's gradients among the workers, in buckets, while the backward pass runs.

The pass returns with the averages in `.grad`, so whatever the loop does next sees what DDP gives.
"""

import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.optim import Optimizer

from hpcdl.easgd.gradients import GradientMember
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.devices import collective_device
from hpcdl.torch.groups.sharding import own_rows
from hpcdl.torch.tensors import ModuleTensors, watch_gradient

BUCKETS = 8  # to a model, as far as the limits on their floats allow
LEAST_BUCKET, MOST_BUCKET = 1 << 18, 1 << 23
NAME_BYTES = 512


class _Bucket:
    def __init__(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        self.parameters, sizes = parameters, [_own(each).numel() for each in parameters]
        self.flat = torch.empty(sum(sizes), dtype=torch.float32, device=device)
        parts = zip(self.flat.split(sizes), parameters, strict=True)
        self.views = [part.view(_own(each).shape) for part, each in parts]
        self.host = self.flat if device.type == "cpu" else self.flat.cpu()

    def fill(self) -> None:
        """A gradient that this pass has not touched counts as it is, or else as zero."""
        for parameter, view in zip(self.parameters, self.views, strict=True):
            view.zero_() if parameter.grad is None else view.copy_(_own(parameter.grad))


def after_backward(work: Callable[[], None], turn: int = 1) -> None:
    """From a gradient's hook. Turn 1 is also that of DDP and FSDP, and the others follow it."""
    later = partial(after_backward, work, turn - 1)
    torch.autograd.Variable._execution_engine.queue_callback(later if turn > 1 else work)


class ModuleAverager:
    """Set `is_armed` for the backward passes whose result the optimiser will use.

    Unless it `overlaps`, every bucket waits for the end of the pass.
    """

    turn = 1  # after the backward pass

    def __init__(
        self,
        tensors: ModuleTensors,
        optimizers: Sequence[Optimizer],
        member: GradientMember,
        overlaps: bool,
        cleanup: ExitStack,
    ) -> None:
        self._member, self._device, self.is_armed = member, tensors.device, False
        # Gradients mostly come in the reverse of the order in which the model defines its layers.
        self._parameters = [tensors[name] for name in reversed(tensors.parameter_names)]
        floats = min(max(tensors.layout.parameter_size // BUCKETS, LEAST_BUCKET), MOST_BUCKET)
        self._buckets = [_Bucket(each, self._device) for each in _cut(self._parameters, floats)]
        self._overlaps = overlaps and len(self._buckets) > 1
        self._bucket_of = [n for n, each in enumerate(self._buckets) for _ in each.parameters]
        self._used = np.zeros(len(self._parameters), bool)  # since the last average
        self._missing: list[int] | None = None  # gradients of each bucket, during a pass
        self._seen: set[int] = set()
        self._launched = self._steps = self._averages = 0
        self._must_repeat = False
        self._group: Any = None  # of torch.distributed, if that carries the buckets
        self._works: list[Any] = []
        for index, each in enumerate(self._parameters):
            watch_gradient(each, partial(self._note_gradient, index), cleanup)
        for optimizer in optimizers:
            cleanup.callback(optimizer.register_step_pre_hook(self._before_step).remove)

    def regroup(self) -> None:
        """NCCL carries uncompressed buckets, if each worker has a GPU of its own."""
        member, self._group = self._member, None
        card = collective_device(self._device)
        cards = _gather_text(member, card and f"{socket.gethostname()} {card}")
        if member.codec.sends_changes or not all(cards) or len(set(cards)) < max(len(cards), 2):
            return
        rank, size, host = member.peers.rank, member.peers.size, cards[0].partition(" ")[0]
        connect = distributed.TCPStore  # type: ignore[attr-defined]
        store = None if rank else connect(host, 0, size, True, wait_for_workers=False)
        port = int(_gather_text(member, str(store.port if store else 0))[0])
        self._group = new_process_group(store or connect(host, port, size), rank, size)

    def average_now(self) -> None:
        """Averages whatever gradients there are, without a backward pass."""
        if self._missing is None:
            self._used |= [each.grad is not None for each in self._parameters]
            self._begin()
        self._finish()

    def stand_in(self) -> None:
        while self._exchange()[-1]:
            pass

    def end_step(self) -> tuple[int, int]:
        self._finish()  # if a backward pass has raised
        counts, self.is_armed = (self._steps, self._averages), False
        self._steps = self._averages = 0
        return counts

    def _note_gradient(self, index: int, parameter: Tensor) -> None:
        self._used[index] = True
        if not self.is_armed:
            return
        if self._missing is None:
            self._begin()
            after_backward(self._finish, self.turn)
        assert self._missing
        if not self._overlaps:
            return
        if index in self._seen:  # as under reentrant checkpointing
            self._must_repeat |= self._bucket_of[index] < self._launched
            return
        self._seen.add(index)
        self._missing[self._bucket_of[index]] -= 1
        # All workers must launch them in the same order. The last has nothing left to overlap with.
        while self._launched < len(self._buckets) - 1 and not self._missing[self._launched]:
            self._launch(overlaps=True)

    def _before_step(self, _: Optimizer, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        """A loop may also assign the gradients itself, or step before its last batch."""
        self._steps += 1
        if self.is_armed and any(map(callable, (*arguments, named.get("closure")))):
            return  # the closure's backward pass is yet to come
        if self._missing is not None or self._used.any() or not self._averages:
            self.average_now()

    def _begin(self) -> None:
        self._missing, self._seen = [len(each.parameters) for each in self._buckets], set()
        if self._group:
            self._member.begin_average()
        elif self._overlaps:
            self._member.in_background(self._member.begin_average)

    def _launch(self, overlaps: bool) -> None:
        key, member = self._launched, self._member
        bucket, self._launched = self._buckets[key], key + 1
        with torch.no_grad():
            bucket.fill()
        if self._group:
            bucket.flat.mul_(member.weight) if member.weight else bucket.flat.zero_()
            self._works.append(self._group.allreduce([bucket.flat]))
            member.sent_bytes += 2 * bucket.flat.nbytes
            return
        average = partial(member.average, bucket.host.copy_(bucket.flat).numpy(), key)
        if overlaps:
            member.in_background(average)
        else:
            member.wait()
            average()

    def _exchange(self) -> HostArray:
        """Completes the average. Returns the workers' sum of `_facts`."""
        while self._launched < len(self._buckets):
            self._launch(overlaps=False)
        while self._works:
            self._works.pop(0).wait()
        self._member.sum(facts := self._facts())
        self._launched, self._must_repeat = 0, False
        return facts

    def _facts(self) -> HostArray:
        """Whether each parameter has a new gradient; whether that is sparse; whether to repeat."""
        sparse = (each.grad is not None and each.grad.is_sparse for each in self._parameters)
        return np.array([*self._used, *sparse, self._must_repeat], np.float32)

    @torch.no_grad()
    def _finish(self) -> None:
        if self._missing is None:
            return
        if not (self._group or self._overlaps):
            self._member.begin_average()
        while (facts := self._exchange())[-1]:
            pass
        used, sparse = np.split(facts[:-1], 2)
        views = (view for bucket in self._buckets for view in bucket.views)
        for bucket in () if self._group else self._buckets:
            bucket.flat.copy_(bucket.host)
        for parameter, view, is_used, is_sparse in zip(
            self._parameters, views, used, sparse, strict=True
        ):
            if is_used:  # or else the optimiser must go on leaving it alone
                _assign(parameter, view, is_sparse)
        self._used[...], self._missing = False, None
        self._averages += 1


def new_process_group(store: Any, rank: int, size: int) -> Any:
    return distributed.ProcessGroupNCCL(store, rank, size, distributed.ProcessGroupNCCL.Options())


def _gather_text(member: GradientMember, text: str) -> list[str]:
    rows = member.gather(np.frombuffer(text.encode().ljust(NAME_BYTES), np.uint8))
    return [row.tobytes().decode().rstrip() for row in rows]


def _cut(parameters: Sequence[Tensor], floats: int) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    filled = floats
    for each in parameters:
        if filled >= floats:
            buckets.append([])
            filled = 0
        buckets[-1].append(each)
        filled += each.numel()
    return buckets


def _assign(parameter: Tensor, mean: Tensor, is_sparse: bool) -> None:
    mean = torch.view_as_complex(mean.clone()) if parameter.is_complex() else mean
    if is_sparse:  # `to_sparse` takes hundreds of times as long
        rows = mean.reshape(len(mean), -1).any(1).nonzero().T
        values = mean[rows[0]].to(parameter)
        parameter.grad = torch.sparse_coo_tensor(rows, values, mean.shape, check_invariants=False)
    else:
        parameter.grad = torch.empty_like(parameter) if parameter.grad is None else parameter.grad
        own_rows(parameter.grad).copy_(mean)


def _own(tensor: Tensor) -> Tensor:
    """The real numbers that this rank exchanges."""
    tensor = own_rows(tensor).to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
