"""Finds what a user's loop has done that the exchanges or a resume would get wrong."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hpcdl.checkpoint.fingerprint import first_difference
from hpcdl.engine.job import Job
from hpcdl.errors import UserError
from hpcdl.torch.tensors import ModuleTensors

CURE = "Set it from run.step or run.progress, or use a scheduler, or list the counter in `keep`."


class ModelGuard:
    def __init__(
        self, tensors: ModuleTensors, optimizers: Sequence[Optimizer], job: Job, cleanup: ExitStack
    ) -> None:
        self._tensors, self._optimizers, self._job, self._checks = tensors, optimizers, job, 0
        self._own = {
            id(tensors[name]) for name in (*tensors.parameter_names, *tensors.frozen_names)
        }
        self._versions = self._frozen_versions()
        self._stranger: Optimizer | None = None
        cleanup.callback(register_optimizer_step_pre_hook(self._note_step).remove)

    def check(self) -> None:
        """At a lease's end. It raises a UserError that names the change."""
        tensors = self._tensors
        tensors.check_structure()
        if self._stranger:
            raise UserError(
                f"the loop steps an optimiser, {type(self._stranger).__name__}, that did not exist "
                "when it began, and so is not saved. Make all optimisers before the loop."
            )
        if any(
            each not in self._own for optimizer in self._optimizers for each in _held(optimizer)
        ):
            raise UserError(
                "the optimiser has been given a tensor that is no parameter of the model, and so "
                "is not exchanged. Make it a part of the model before `elastic`."
            )
        for name in (name for name in tensors.frozen_names if tensors[name].requires_grad):
            raise UserError(
                f"the model's {name} was frozen when the run began, and so is not exchanged. To "
                "unfreeze it later, freeze it inside the `with` block."
            )
        # Comparing the values reads them all, so it is done ever more rarely.
        self._checks, versions = self._checks + 1, self._frozen_versions()
        if versions and (versions != self._versions or self._checks.bit_count() == 1):
            self._versions, now = versions, tensors.fingerprint()
            if change := first_difference(now, {key: self._job.fingerprint[key] for key in now}):
                raise UserError(
                    f"{change} than when the run began, but frozen parameters are not exchanged. "
                    "If the loop changes it, freeze it only inside the `with` block."
                )

    def _frozen_versions(self) -> list[int]:
        return [self._tensors[name]._version for name in self._tensors.frozen_names]

    def _note_step(self, optimizer: Optimizer, *_: object) -> None:
        is_known = any(optimizer is each for each in self._optimizers)
        if not is_known and "param_groups" in vars(optimizer) and self._own & {*_held(optimizer)}:
            self._stranger = optimizer


class RateGuard:
    """Finds a loop that sets its rate by a count of its own, where that goes wrong."""

    def __init__(self, is_async: bool) -> None:
        self._is_async = is_async
        self._first: list[float] | None = None  # of the whole run
        self._last: list[float] | None = None
        self._is_resuming, self._problem = False, ""

    def note(self, rates: list[float], is_explained: bool, has_read_clock: bool) -> None:
        """After each step. A change `is_explained` by a scheduler, or by something that is kept."""
        if self._last not in (None, rates) and not is_explained:
            if self._is_resuming and rates == self._first:
                self._problem = "has begun again at the resume"
            elif self._is_async and not has_read_clock and not self._is_resuming:
                self._problem = "differs between workers that exchange in their own time"
        self._first, self._last, self._is_resuming = self._first or rates, rates, False

    def check(self) -> None:
        if self._problem:
            raise UserError(
                f"the loop sets the learning rate by a count of its own, which {self._problem}. "
                + CURE
            )

    def excuse(self) -> None:
        """The rate has been changed on all workers."""
        self._last = None

    def tree(self) -> dict[str, Any]:
        return {"first": self._first, "last": self._last}

    def restore(self, tree: Mapping[str, Any]) -> None:
        self._first, self._last, self._is_resuming = tree["first"], tree["last"], True


def _held(optimizer: Optimizer) -> list[int]:
    return [id(each) for group in optimizer.param_groups for each in group["params"]]
