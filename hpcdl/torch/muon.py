"""Muon for a whole module, with the arithmetic of hpcdl/native/muon.py."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from hpcdl.native.backends.base import LEAST_MUON_NORM, NEWTON_SCHULZ
from hpcdl.native.muon import NEWTON_SCHULZ_STEPS, hidden_matrices, muon_gain
from hpcdl.torch.devices import has_bfloat16


class Muon(torch.optim.Optimizer):
    """Muon for a model's hidden matrices and filters, and AdamW for the rest, in one group.

    The rest is vectors, embeddings, and the last matrix that the model defines, which is taken to
    be its output layer.

    Args:
        model: The module itself, not its parameters.
        lr: The learning rate.
        momentum: Muon's momentum.
        weight_decay: Decoupled weight decay.
        betas: AdamW's decay rates.
        eps: AdamW's epsilon.
        dtype: The type in which to orthogonalise. The default is bfloat16 where the hardware
            supports it.

    Raises:
        TypeError: If `model` is not a module.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError("Muon takes the model itself, to tell its hidden layers from the rest")
        trained, hidden = [p for p in model.parameters() if p.requires_grad], _hidden(model)
        places = [place for place, each in enumerate(trained) if id(each) in hidden]
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "betas": betas}
        fused = all(each.is_floating_point() for each in trained)
        defaults |= {"eps": eps, "dtype": dtype, "fused": fused, "hidden": []}
        super().__init__([{"params": trained, "hidden": places}], defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            hidden, batches, rest = set(group["hidden"]), defaultdict(list), []
            for place, each in enumerate(group["params"]):
                if each.grad is not None and place in hidden:
                    batches[len(each), each[0].numel(), each.device].append(each)
                elif each.grad is not None:
                    rest.append(each)
            for matrices in batches.values():
                self._muon_step(matrices, group)
            self._adamw_step(rest, group)
        return loss

    def _muon_step(self, matrices: list[Any], group: dict[str, Any]) -> None:
        momentum, device = group["momentum"], matrices[0].device
        directions = []
        for each in matrices:
            if not (state := self.state[each]):
                state["velocity"] = torch.zeros_like(each)
            velocity = state["velocity"].lerp_(each.grad, 1 - momentum)
            directions.append(each.grad.lerp(velocity, momentum).flatten(1))
        dtype = group["dtype"] or (torch.bfloat16 if has_bfloat16(device) else torch.float32)
        with torch.autocast(device.type, enabled=False):
            steps = _orthogonal(torch.stack(directions), dtype)
        for each, step in zip(matrices, steps, strict=True):
            each.mul_(1 - group["lr"] * group["weight_decay"])
            each.sub_(step.reshape(each.shape), alpha=group["lr"] * muon_gain(*step.shape))

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for each in (each for each in parameters if not self.state[each]):
            steps = torch.zeros((), dtype=torch.float32, device=each.device)
            self.state[each] = {
                "step": steps,
                "mean": torch.zeros_like(each),
                "square": torch.zeros_like(each),
            }
        means, squares, counts = (
            [self.state[each][name] for each in parameters] for name in ("mean", "square", "step")
        )
        adamw(
            *(parameters, [each.grad for each in parameters], means, squares, [], counts),
            has_complex=not group["fused"],
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps", "fused")},
        )


def _hidden(model: nn.Module) -> set[int]:
    """The ids of the parameters that Muon takes."""
    others = nn.Embedding, nn.EmbeddingBag, nn.LayerNorm
    owners = (module for module in model.modules() if isinstance(module, others))
    not_matrices = {id(each) for owner in owners for each in owner.parameters()}
    named = dict(model.named_parameters(remove_duplicate=False))  # a tied output layer counts
    names = hidden_matrices({name: tuple(each.shape) for name, each in named.items()})
    return {id(named[name]) for name in names if named[name].is_floating_point()} - not_matrices


def _orthogonal(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Of a batch of matrices."""
    if x.shape[1] > x.shape[2]:
        return _orthogonal(x.mT, dtype).mT
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=LEAST_MUON_NORM)).to(dtype)
    return newton_schulz(x, NEWTON_SCHULZ_STEPS)


def newton_schulz(x: Tensor, iterations: int) -> Tensor:
    """Of a batch of wide matrices, whose singular values are at most 1."""
    a, b, c = NEWTON_SCHULZ
    for _ in range(iterations):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x
