"""How hpcdl calls a registered module, and how an `Evaluator` does."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.errors import UserError
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.batches import as_stored, channels_first
from hpcdl.torch.numerics import scoring
from hpcdl.training.evaluator import ITEMS_PER_PIECE, side_by_side

MOST_SAMPLES, MOST_INPUTS, UTTERANCE_LANES = 256, 1 << 20, 16  # in a batch to score


class Forward:
    """A `forward` that has a parameter `lengths` or `state` is given that too."""

    def __init__(self, module: nn.Module, spec: ModelSpec) -> None:
        self.module, self._kind = module, spec.schema.kind
        names = inspect.signature(getattr(module, "_orig_mod", module).forward).parameters
        self.takes_lengths = "lengths" in names and self._kind != "samples"
        self.takes_state = "state" in names and self._kind == "recordings"
        self.state: Any = None  # as nn.LSTM and nn.GRU have it: the lanes are on axis 1

    def __call__(
        self, x: Tensor, lengths: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs, and for utterances how many of them each has."""
        like = next(self.module.parameters())
        dtype = like.dtype if like.is_floating_point() else x.dtype
        x, more = x.to(like.device, dtype, non_blocking=True), dict[str, Any]()
        if self.takes_lengths and lengths is not None:
            more["lengths"] = lengths.clamp(min=1)  # an idle lane cannot be packed
        if self.takes_state:
            more["state"] = self._kept(reset, like.device)
        result = self.module(x, **more)
        outputs, second = (*result, None)[:2] if isinstance(result, tuple) else (result, None)
        outputs = getattr(outputs, "logits", outputs)
        if not isinstance(outputs, Tensor):
            raise UserError(f"the model returns a {type(outputs).__name__}, and not a tensor.")
        if self.takes_state:
            self.state = each_tensor(second, Tensor.detach)
        if self._kind != "utterances" or lengths is None:
            return outputs, None
        if isinstance(second, Tensor) and not second.is_floating_point():
            return outputs, second.cpu()
        return outputs, -(-lengths * outputs.shape[1] // x.shape[1])

    def _kept(self, reset: Tensor | None, device: torch.device) -> Any:
        if self.state is None or reset is None or reset.all():
            return None
        lanes = reset.to(device, non_blocking=True)

        def cleared(part: Tensor) -> Tensor:
            if part.shape[1:2] != lanes.shape:
                raise UserError(
                    f"the model's state has the shape {list(part.shape)}, but needs the batch's "
                    f"{len(lanes)} lanes on axis 1, as nn.LSTM has them."
                )
            return part.to(device).masked_fill(lanes.reshape(-1, *[1] * (part.ndim - 2)), 0)

        return each_tensor(self.state, cleared)


def each_tensor(state: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(state, Tensor):
        return function(state)
    if not isinstance(state, list | tuple):
        raise UserError("a model that takes `state` must return (outputs, state), in tensors.")
    return tuple(each_tensor(part, function) for part in state)


class ModuleInference:
    """The module must be in eval mode. No item's outputs depend on the others in its batch."""

    def __init__(self, module: nn.Module, spec: ModelSpec) -> None:
        self.module, self._forward, self._spec = module, Forward(module, spec), spec
        self.notices: list[str] = []
        self.lanes = {
            "samples": int(np.clip(MOST_INPUTS // np.prod(spec.schema.shape), 1, MOST_SAMPLES)),
            "recordings": ITEMS_PER_PIECE["recordings"],
            "utterances": UTTERANCE_LANES if self._forward.takes_lengths else 1,
        }[spec.schema.kind]

    def samples(self, x: HostArray) -> HostArray:
        outputs, _ = self._run(channels_first(torch.from_numpy(x)))
        return as_stored(outputs.float(), self._spec.schema).contiguous().cpu().numpy()

    def sequences(self, lanes: list[HostArray], reset: bool) -> list[HostArray]:
        window = self._spec.window if self._spec.schema.kind == "recordings" else None
        x, lengths = map(torch.from_numpy, side_by_side(lanes, len(lanes), window))
        fresh = torch.full((len(lanes),), reset)
        outputs, frames = self._run(x.transpose(0, 1).contiguous(), lengths, fresh)
        rows = outputs.float().reshape(*outputs.shape[:2], -1).contiguous().cpu().numpy()
        counts = (lengths if frames is None else frames).tolist()
        return [lane[:count] for lane, count in zip(rows, counts, strict=True)]

    def _run(self, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        with scoring(next(self.module.parameters()).device):
            return self._forward(*inputs)
