"""Keeps a script's learning-rate schedulers at the point that the whole run has reached."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from xxhash import xxh3_64_hexdigest

from hpcdl.engine.job import Job
from hpcdl.engine.protocol.worker import Step
from hpcdl.errors import UserError, some
from hpcdl.torch.reach import attributes
from hpcdl.torch.state.optimizers import OptimizerState
from hpcdl.torch.trees import to_bytes

PROBED_STEPS = 1, 3, 10, 30, 100, 300, 1000, 10_000, 100_000
STREAK = 2  # steps in a row that a scheduler must have moved in, to count as stepped at each


def schedulers_among(objects: Iterable[Any], optimizers: Sequence[Optimizer]) -> list[Any]:
    """Those of these optimisers, from any library, except the parts of another."""
    ours, found = {*map(id, optimizers)}, []
    for each in objects:
        is_named = any("sched" in kind.__name__.lower() for kind in type(each).__mro__)
        optimizer = attributes(each).get("optimizer")
        is_ours = ours & {id(optimizer), id(attributes(optimizer).get("optimizer"))}
        if is_named and is_ours and hasattr(each, "load_state_dict"):
            found.append(each)
    parts = {id(part) for each in found for part in _parts(each)[1:]}
    return [each for each in found if id(each) not in parts]


class Schedules:
    """Make it before the first step.

    With equal steps on the same workers it changes nothing. Otherwise it steps the schedulers
    more often than the loop does, or takes back some of the loop's steps.
    """

    def __init__(self, schedulers: Sequence[Any], optimizers: OptimizerState, job: Job) -> None:
        self.schedulers, self._optimizers, self._job = schedulers, optimizers, job
        self._firsts = [_digests(each) for each in schedulers]
        self._functions = [[*map(_probed, _parts(each))] for each in schedulers]
        self._clock = 0  # the steps that the schedulers have been led through
        self._run_steps = self._horizon = job.position.steps  # as the schedulers were set for
        self.is_stretched = False  # over a run that has more or fewer steps by now
        self._streaks = [0] * len(schedulers)
        self._counts: list[Any] | None = None  # as a step began
        self._undo: tuple[list[Any], list[Any]] | None = None

    def begin_step(self, step: Step, is_exact: bool) -> None:
        """`is_exact` is whether the workers take each step together."""
        self.is_stretched |= step.lease.run_steps != self._run_steps
        due = int(step.progress * self._horizon) if self.is_stretched else step.number
        due, undo = min(due, self._horizon - 1), self._undo
        pairs = zip(self.schedulers, self._streaks, strict=True)
        moving, self._undo = [each for each, streak in pairs if streak >= STREAK], None
        if moving and due > self._clock:
            _advance(moving, due - self._clock)
            self._clock = due
        elif moving and due < self._clock and undo:
            for each, state in zip(self.schedulers, undo[0], strict=True):
                each.load_state_dict(state)
            self._optimizers.assign(undo[1])
            self._clock -= 1
        if moving and (self.is_stretched or due != self._clock or not is_exact):
            self._undo = [e.state_dict() for e in self.schedulers], self._optimizers.settings()
        self._counts = [*map(_count, self.schedulers)]

    def end_step(self, counts_anyway: bool) -> None:
        """Unless it `counts_anyway`, a step in which no scheduler moved is made up for later."""
        if self._counts is None:
            return
        moved = [_count(e) != then for e, then in zip(self.schedulers, self._counts, strict=True)]
        if any(moved) or counts_anyway:
            self._clock += 1
            self._streaks = [n + 1 if m else 0 for n, m in zip(self._streaks, moved, strict=True)]
        self._counts = None

    def states(self) -> list[dict[str, Any]]:
        """Only what has changed since the script made each."""
        states = []
        for each, first in zip(self.schedulers, self._firsts, strict=True):
            now, state = _digests(each), _plain(each.state_dict())
            states.append({key: state[key] for key in now if now[key] != first.get(key)})
        return states

    def load(self, states: Iterable[Mapping[str, Any] | None]) -> None:
        for each, state in zip(self.schedulers, states, strict=True):
            if state:
                each.load_state_dict(each.state_dict() | dict(state))
        self._undo = None

    def tree(self) -> dict[str, Any]:
        return {
            "kinds": [type(each).__name__ for each in self.schedulers],
            "definitions": self._definitions(),
            "states": self.states(),
            "counts": [*map(_count, self.schedulers)],
            "streaks": self._streaks,
            "budget": self._job.config.train.budget,
            "clock": [self._clock, self._horizon, self._run_steps, self.is_stretched],
        }

    def restore(self, tree: Mapping[str, Any], knows_steps: bool) -> None:
        """After the optimisers. `knows_steps` is whether the script has read `run.steps`."""
        kinds, position = [type(each).__name__ for each in self.schedulers], self._job.position
        if kinds != tree["kinds"]:
            raise UserError(
                f"the run cannot be resumed: its schedulers were [{some(tree['kinds'])}], and are "
                f"now [{some(kinds)}]. Make the same ones before the loop, or start a new run."
            )
        self._streaks = tree["streaks"]
        self._clock, horizon, run_steps, was_stretched = tree["clock"]
        if is_extended := tree["budget"] != self._job.config.train.budget:
            horizon, run_steps, was_stretched = position.steps, position.steps, False
        self._horizon = horizon
        self.is_stretched = was_stretched or run_steps != position.steps
        counts = tree["counts"]
        if tree["definitions"] == self._definitions() or None in counts:
            self.load(tree["states"])
            return
        # The script has set other schedules, which are led to the same point from their start.
        if self.is_stretched and not is_extended:
            self._horizon = position.steps if knows_steps else position.fresh_steps
        scale = self._horizon / horizon
        self._clock = round(self._clock * scale)
        self._optimizers.reset_settings()
        for each, count, streak in zip(self.schedulers, counts, self._streaks, strict=True):
            _advance([each], (round(count * scale) if streak >= STREAK else count) - _count(each))

    def _definitions(self) -> str:
        return xxh3_64_hexdigest(to_bytes([self._firsts, self._functions]))


def _parts(scheduler: Any) -> list[Any]:
    inner = attributes(scheduler).get("_schedulers", ())
    return [scheduler, *(part for each in inner for part in _parts(each))]


def _count(scheduler: Any) -> Any:
    """Its steps so far, or None if only the script can step it."""
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
        return None
    return next((e.last_epoch for e in _parts(scheduler) if hasattr(e, "last_epoch")), None)


def _advance(schedulers: Sequence[Any], steps: int) -> None:
    with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped yet
        for _ in range(steps):
            for each in schedulers:
                each.step()


def _plain(state: Any) -> Any:
    """Without functions and other objects, which the script makes anew."""
    if type(state) is dict:
        return {key: _plain(value) for key, value in state.items() if _is_plain(value)}
    return [*map(_plain, state)] if type(state) is list else state


def _is_plain(value: Any) -> bool:
    with suppress(UserError):
        return type(value) is dict or bool(to_bytes(_plain(value)))
    return False


def _digests(scheduler: Any) -> dict[str, str]:
    state = _plain(scheduler.state_dict())
    return {key: xxh3_64_hexdigest(to_bytes(value)) for key, value in state.items()}


def _probed(scheduler: Any) -> list[str]:
    """A state dict does not show what a `LambdaLR` computes."""
    values = []
    for function in attributes(scheduler).get("lr_lambdas", ()):
        for step in PROBED_STEPS:
            with suppress(Exception):  # it need not be defined beyond the run's end
                values.append(f"{float(function(step)):.9g}")
    return values
