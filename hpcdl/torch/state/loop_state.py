"""All of a script's state that its workers share, beside the model."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

from hpcdl.engine.job import Job
from hpcdl.torch.reach import attributes, reachable
from hpcdl.torch.state.kept import Found
from hpcdl.torch.state.optimizers import Masters, OptimizerState
from hpcdl.torch.state.schedules import Schedules, schedulers_among
from hpcdl.torch.tensors import ModuleTensors
from hpcdl.torch.trees import are_same


class Inventory:
    """What can be reached from `roots`, and has to do with these optimisers and this model."""

    def __init__(
        self, roots: Mapping[str, Any], given: list[Optimizer], tensors: ModuleTensors
    ) -> None:
        objects = dict(reachable(roots))
        own = {id(tensors[name]) for name in tensors.parameter_names}
        others = (each for each in objects.values() if issubclass(type(each), Optimizer))
        stepping = (each for each in others if own.intersection(_held(each)))
        self.optimizers = [*{id(each): each for each in (*given, *stepping)}.values()]
        self.schedulers = schedulers_among(objects.values(), self.optimizers)
        self.found = Found(objects.items(), tensors.module)


class LoopState:
    """Make it before the first step."""

    def __init__(self, inventory: Inventory, tensors: ModuleTensors, job: Job) -> None:
        self._tensors, self.found = tensors, inventory.found
        self.optimizers = OptimizerState(inventory.optimizers, tensors)
        self.schedules = Schedules(inventory.schedulers, self.optimizers, job)
        self.masters = Masters(inventory.optimizers)
        self._first_flags = self._flags()
        self.masters.check()  # of those that the optimiser made from this rank's first weights

    def toggled(self) -> dict[str, bool]:
        """Whether each parameter trains, where the loop has changed that."""
        return {k: v for k, v in self._flags().items() if v != self._first_flags[k]}

    def tree(self) -> dict[str, Any]:
        return {
            "optimizers": self.optimizers.tree(),
            "schedules": self.schedules.tree(),
            "found": self.found.tree(),
            "masters": self.masters.keys or None,
            "toggled": self.toggled(),
        }

    def restore(self, tree: Mapping[str, Any], knows_steps: bool) -> None:
        for name, trains in (self._first_flags | tree.get("toggled", {})).items():
            self._tensors[name].requires_grad_(trains)
        self.optimizers.restore(tree["optimizers"])
        self.masters.keys = tree.get("masters")
        self.found.restore(tree.get("found", {}))
        if "schedules" in tree:
            self.schedules.restore(tree["schedules"], knows_steps)

    def rates(self) -> dict[str, Any]:
        """For `changes_since`."""
        return {"settings": self.optimizers.settings(), "schedulers": self.schedules.states()}

    def changes_since(self, before: Mapping[str, Any]) -> dict[str, Any]:
        """What `adopt` needs to do the same on another worker. It is empty if nothing changed."""
        if are_same(now := self.rates(), before):
            return {}
        settings = [
            [_changed(*groups) for groups in zip(*optimizers, strict=False)]
            for optimizers in zip(now["settings"], before["settings"], strict=True)
        ]
        states = zip(now["schedulers"], before["schedulers"], strict=True)
        whole = (each.state_dict() for each in self.schedules.schedulers)
        schedulers = [
            None if are_same(new, old) else {key: own[key] for key in old} | new
            for (new, old), own in zip(states, whole, strict=True)
        ]
        return {"settings": settings, "schedulers": schedulers}

    def adopt(self, changes: Mapping[str, Any]) -> None:
        self.optimizers.assign(changes["settings"])
        self.schedules.load(changes["schedulers"])

    def _flags(self) -> dict[str, bool]:
        return {name: self._tensors[name].requires_grad for name in self._tensors.parameter_names}


def _changed(new: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in new.items() if not are_same(value, old.get(key))}


def _held(optimizer: Optimizer) -> Iterator[int]:
    """A wrapper that only passes calls on has no groups of its own, and so holds nothing."""
    return (
        id(p) for group in attributes(optimizer).get("param_groups", ()) for p in group["params"]
    )
