"""The state of PyTorch optimisers, by the names of their parameters."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpcdl.torch.groups.group import own_group
from hpcdl.torch.groups.sharding import from_rows, is_dtensor, like, local, own_rows
from hpcdl.torch.tensors import ModuleTensors
from hpcdl.torch.trees import are_same

_SETTINGS = int, float, str, tuple, Tensor, type(None)


class OptimizerState:
    """Make it before the first step. A setting that a later script changes takes its new value."""

    def __init__(self, optimizers: Sequence[Optimizer], tensors: ModuleTensors) -> None:
        self._optimizers = optimizers
        names = *tensors.parameter_names, *tensors.frozen_names
        self._parameters = {name: tensors[name] for name in names}
        self._names = {id(each): name for name, each in self._parameters.items()}
        self._first = self.settings()

    def settings(self) -> list[list[dict[str, Any]]]:
        """Of each group of each optimiser. Some keep counters among them."""
        return [[*map(_settings, each.param_groups)] for each in self._optimizers]

    def assign(self, settings: Sequence[Sequence[Mapping[str, Any]]]) -> None:
        for optimizer, groups in zip(self._optimizers, settings, strict=True):
            for group, values in zip(optimizer.param_groups, groups, strict=False):
                for key, value in values.items():
                    is_tensor = isinstance(
                        group.get(key), Tensor
                    )  # which a graph may have captured
                    group[key] = group[key].copy_(torch.as_tensor(value)) if is_tensor else value

    def reset_settings(self) -> None:
        self.assign(self._first)

    def tree(self) -> list[Any]:
        trees = []
        for optimizer, first, now in zip(
            self._optimizers, self._first, self.settings(), strict=True
        ):
            whole, names = optimizer.state_dict(), dict(self._numbered(optimizer))
            added = optimizer.param_groups[len(first) :]
            trees.append(
                {
                    "state": {names.get(k, k): _sharded(v) for k, v in whole["state"].items()},
                    "groups": now,
                    "first": first,
                    "added": [[self._names[id(p)] for p in group["params"]] for group in added],
                    "rest": {k: v for k, v in whole.items() if k not in ("state", "param_groups")},
                }
            )
        return trees

    def restore(self, trees: list[Any]) -> None:
        settings = []
        for optimizer, first, saved in zip(self._optimizers, self._first, trees, strict=False):
            held = {name for _, name in self._numbered(optimizer)}
            for names in filter(held.isdisjoint, saved.get("added", [])):
                optimizer.add_param_group({"params": [self._parameters[name] for name in names]})
            self._load(optimizer, saved)
            groups = [dict(each) for each in saved["groups"]]
            for group, now, then in zip(groups, first, saved.get("first", ()), strict=False):
                for key in now.keys() & group.keys():
                    if not are_same(now[key], then.get(key)):
                        del group[key]
            settings.append(groups)
        self.assign(settings + [[]] * (len(self._optimizers) - len(settings)))

    def _load(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        numbers = {name: number for number, name in self._numbered(optimizer)}
        gone = self._parameters.keys() - numbers.keys()
        saved = {**saved, "state": {k: self._fitted(k, v) for k, v in saved["state"].items()}}
        state = {
            numbers.get(k, k): v for k, v in saved["state"].items() if v != {} and k not in gone
        }
        groups = optimizer.param_groups
        optimizer.load_state_dict(optimizer.state_dict() | saved.get("rest", {}) | {"state": state})
        if "param_groups" in vars(optimizer):
            optimizer.param_groups = groups  # the script may hold on to these very dicts
        for name in numbers.keys() & saved["state"].keys():
            parameter = self._parameters[name]
            for key, value in saved["state"][name].items():
                loaded = optimizer.state[parameter].get(key)
                if isinstance(value, Tensor) and isinstance(loaded, Tensor):
                    optimizer.state[parameter][key] = _as_saved(value, loaded, parameter)

    def _fitted(self, name: Any, state: Any) -> Any:
        """A parameter's state, sharded as the parameter is now."""
        if name not in self._parameters or not isinstance(state, dict):
            return state
        parameter = self._parameters[name]
        return {k: like(v, parameter) if isinstance(v, Tensor) else v for k, v in state.items()}

    def _numbered(self, optimizer: Optimizer) -> Iterator[tuple[int, str]]:
        """Each parameter's number in the state dict, and its name."""
        held = enumerate(each for group in optimizer.param_groups for each in group["params"])
        return ((number, self._names[id(p)]) for number, p in held if id(p) in self._names)


class Masters:
    """Copies of the weights in an optimiser's state, which each step writes over the weights.

    They must follow an exchange, or the next step would undo it.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self.keys: set[Any] | None = None  # in a parameter's state; None until there is some

    def check(self) -> None:
        """After a step, keeps the keys whose tensor is still equal to its parameter."""
        if self.keys == set():
            return
        states = [(p, own) for p, own in self._states() if own]
        states = [each for each in states if each[0].grad is not None] or states
        for parameter, own in states if self.keys is None else states[:1]:
            equal = {key for key, value in own.items() if _is_copy(value, parameter)}
            if self.keys is not None:
                self.keys &= equal
            elif local(parameter).any():  # zeros equal too much
                self.keys = equal
                break

    @torch.no_grad()
    def follow(self) -> None:
        for parameter, own in self._states() if self.keys else ():
            for master in (local(value) for key, value in own.items() if key in (self.keys or ())):
                weights = local(parameter).to(master.device)
                master += weights.to(master.dtype) - master.to(weights.dtype).to(master.dtype)

    def _states(self) -> Iterator[tuple[Tensor, dict[Any, Any]]]:
        items = (item for each in self._optimizers for item in each.state.items())
        return ((p, own) for p, own in items if isinstance(p, Tensor) and isinstance(own, dict))


def _sharded(state: Any) -> Any:
    """In a group, each rank saves only its own rows of a state that DDP keeps whole."""
    if own_group().size == 1 or not isinstance(state, dict):
        return state
    return {
        key: from_rows(own_rows(v), v.shape)
        if isinstance(v, Tensor) and v.ndim and not is_dtensor(v)
        else v
        for key, v in state.items()
    }


def _is_copy(value: Any, parameter: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.shape != parameter.shape or value.is_sparse:
        return False
    value, parameter = local(value), local(parameter)
    is_own_memory = value.data_ptr() != parameter.data_ptr()
    return is_own_memory and torch.equal(value.to(parameter), parameter)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    plain = ((key, value) for key, value in group.items() if isinstance(value, _SETTINGS))
    return {key: deepcopy(value) if isinstance(value, Tensor) else value for key, value in plain}


def _as_saved(saved: Tensor, loaded: Tensor, parameter: Tensor) -> Tensor:
    """PyTorch loads it in the parameter's type. A fused optimiser needs its strides too."""
    if saved.shape == parameter.shape and not parameter.is_contiguous():
        return torch.empty_like(parameter, dtype=saved.dtype).copy_(saved)
    return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
