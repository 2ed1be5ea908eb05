"""The state of PyTorch optimisers as named arrays, with nothing pickled."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hpcdl.checkpoint.model import NamedArrays
from hpcdl.errors import UserError
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.tensors import ModuleTensors, as_array, as_tensor, dtype_name


class OptimizerState:
    """It goes by the parameters' names. Rates and other settings stay as the script has them."""

    def __init__(self, optimizers: Sequence[Optimizer], tensors: ModuleTensors) -> None:
        self._optimizers = optimizers
        self._names = {id(tensors[name]): name for name in tensors.parameter_names}
        self._first_settings = [[*map(_settings, each.param_groups)] for each in optimizers]

    def tree(self) -> list[Any]:
        """Some optimisers keep counters among their settings, so those that changed are in it."""
        return [
            {
                "state": {name: optimizer.state.get(p, {}) for _, name, p in self._of(optimizer)},
                "groups": [
                    {k: v for k, v in _settings(group).items() if k != "lr" and v != first.get(k)}
                    for group, first in zip(optimizer.param_groups, firsts, strict=False)
                ],
            }
            for optimizer, firsts in zip(self._optimizers, self._first_settings, strict=True)
        ]

    def restore(self, tree: list[Any]) -> None:
        for optimizer, saved in zip(self._optimizers, tree, strict=True):
            state = {
                number: {key: _strided_like(parameter, value) for key, value in own.items()}
                for number, name, parameter in self._of(optimizer)
                if (own := saved["state"].get(name))
            }
            groups = optimizer.param_groups
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
            optimizer.param_groups = groups  # the script may hold on to these very dicts
            for group, changed in zip(groups, saved["groups"], strict=False):
                group.update(changed)

    def _of(self, optimizer: Optimizer) -> Iterator[tuple[int, str, Tensor]]:
        """Each trained parameter's number in the state dict, its name, and itself."""
        held = enumerate(each for group in optimizer.param_groups for each in group["params"])
        return ((number, self._names[id(p)], p) for number, p in held if id(p) in self._names)


def to_arrays(tree: Any) -> NamedArrays:
    """A tree of dicts, lists, numbers and tensors: its JSON, and then each tensor."""
    tensors: list[Tensor] = []

    def placeholder(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, Tensor):
            raise UserError(f"an optimiser's state has a {type(value).__name__} in it")
        tensors.append(value)
        return {"tensor": len(tensors) - 1, "dtype": dtype_name(value)}

    yield "tree", np.frombuffer(msgspec.json.encode(tree, enc_hook=placeholder), np.uint8)
    yield from ((f"tensors/{n}", as_array(each.to_dense())) for n, each in enumerate(tensors))


def from_arrays(arrays: Mapping[str, HostArray]) -> Any:
    def filled(node: Any) -> Any:
        if isinstance(node, dict) and node.keys() == {"tensor", "dtype"}:
            return as_tensor(arrays[f"tensors/{node['tensor']}"], node["dtype"])
        if isinstance(node, dict):
            return {key: filled(value) for key, value in node.items()}
        return [*map(filled, node)] if isinstance(node, list) else node

    if "tree" not in arrays:
        raise UserError("it could not be saved")
    return filled(msgspec.json.decode(arrays["tree"].tobytes()))


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if isinstance(value, int | float)}


def _strided_like(parameter: Tensor, value: Any) -> Any:
    """A fused optimiser takes its moments to lie in memory as the parameter does."""
    if not isinstance(value, Tensor) or value.shape != parameter.shape or parameter.is_contiguous():
        return value
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
