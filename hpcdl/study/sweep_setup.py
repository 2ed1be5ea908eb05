"""Checks a sweep's arguments before anything is trained, and creates or reopens its folder."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from numbers import Integral
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace as changed

from hpcdl.config import Config, SettingError, load_config
from hpcdl.data.dataset import Dataset
from hpcdl.data.splitting import hold_out
from hpcdl.engine.job import Job
from hpcdl.errors import UserError
from hpcdl.files import refuse_occupied, written_whole
from hpcdl.study.folder import check_identity, shared_settings
from hpcdl.study.records import write_record
from hpcdl.study.search import load_optuna
from hpcdl.study.space import Range, Space, grid_size, parse_space, values_to_check
from hpcdl.study.trials import SWEEP, Sweep, is_sweep, read_sweep, trial_folder
from hpcdl.tasks.directions import mode_of
from hpcdl.training.leaks import with_stored_leaks
from hpcdl.training.request import Fold, Request
from hpcdl.training.setup import prepare, starting_point

DEFAULT_TRIALS, MAX_TRIALS = 20, 10_000
DEFAULT_FRACTION = 0.2


@dataclass
class SweepRequest:
    shared: Request  # what all trials have in common; `out` is the sweep's folder
    tries: Mapping[str, Any]
    trials: int | None
    prune: bool | None
    ranks_per_trial: int

    @cached_property
    def config(self) -> Config:
        config, out = load_config(self.shared.config, self.shared.overrides), self.shared.out
        if not is_sweep(out):
            return config
        return with_stored_leaks(config, read_sweep(out).identity, "data.allow_leaks")

    @property
    def held_out(self) -> float:
        """The fraction of the training data that is held out for validation."""
        return 0.0 if self.shared.valid else self.config.validation.fraction or DEFAULT_FRACTION

    @cached_property
    def _fold(self) -> Fold | None:
        """The validation split, which is the same for all trials, whatever their seeds."""
        if not self.held_out:
            return None
        with Dataset(self.shared.data) as dataset:
            seed, allow_leaks = self.config.train.seed, self.config.data.allow_leaks
            train, valid = hold_out(dataset, self.held_out, seed, allow_leaks)
        assert train.selection is not None and valid.selection is not None
        return Fold(train.selection, {"valid": valid.selection})

    def for_trial(self, number: int, settings: Mapping[str, Any]) -> Request:
        """A trial gets no test data, so that the test score cannot influence the choice."""
        out, overrides = (
            trial_folder(self.shared.out, number),
            {**self.shared.overrides, **settings, "data.allow_leaks": self.config.data.allow_leaks},
        )
        own = replace(self.shared, out=out, overrides=overrides, resume=out.exists(), test=None)
        return replace(own, fold=self._fold, is_in_study=True)

    def plan(self) -> Sweep:
        """Checks everything and returns the sweep that the folder should hold, without writing."""
        out, space = self.shared.out, parse_space(self.tries, self.shared.overrides)
        stored = read_sweep(out) if is_sweep(out) else None
        trials = self._trial_count(space, stored)
        plan = self._extended(stored, space, trials) if stored else self._new(space, trials)
        if self.prune is not None:
            plan = changed(plan, prunes=self.prune)
        if plan.prunes or not plan.is_grid:
            load_optuna()
        return plan

    def create(self, plan: Sweep) -> None:
        if not is_sweep(self.shared.out):
            with written_whole(self.shared.out.resolve()) as draft:
                write_record(plan, draft / SWEEP)

    def _trial_count(self, space: Space, stored: Sweep | None) -> int:
        if self.trials is not None and (not isinstance(self.trials, Integral) or self.trials < 1):
            raise UserError(f"trials must be a whole number from 1, not {self.trials!r}.")
        size = grid_size(space)
        trials = int(self.trials or (stored.trials if stored else size or DEFAULT_TRIALS))
        if (trials := min(trials, size or trials)) > MAX_TRIALS:
            raise UserError(
                f"{trials:,} trials are over the limit of {MAX_TRIALS:,}. Set fewer with --trials."
            )
        return trials

    def _extended(self, stored: Sweep, space: Space, trials: int) -> Sweep:
        check_identity(self.shared.out, "sweep", self._identity(space), stored.identity)
        warnings = self._job(_probes(space)).warnings if self.shared.test else stored.warnings
        return changed(stored, trials=max(trials, stored.trials), warnings=warnings)

    def _new(self, space: Space, trials: int) -> Sweep:
        identity, is_grid = self._identity(space), trials == grid_size(space)
        refuse_occupied(self.shared.out)
        space = {key: self._checked_values(space, key) for key in space}
        job = self._job(_probes(space), loads_weights=True)
        metric = str(job.config.validation.metric)
        return Sweep(
            space=space,
            trials=trials,
            is_grid=is_grid,
            prunes=not is_grid,
            metric=metric,
            mode=str(mode_of(metric, job.config.validation.mode)),
            seed=self.config.train.seed,
            identity=identity,
            warnings=job.warnings,
        )

    def _identity(self, space: Space) -> dict[str, Any]:
        shared = self.shared
        return shared_settings(self.config) | {
            "data": fingerprint_of(shared.data),
            "validation data": fingerprint_of(shared.valid),
            "weights to start from": shared.init_from and str(shared.init_from.resolve()),
            "settings to try": msgspec.to_builtins(sorted(space.items())),
        }

    def _checked_values(self, space: Space, key: str) -> list[Any] | Range:
        """Rejects a value that no trial could use. A range like 1:2 of a float key gets floats."""
        for value in values_to_check(values := space[key]):
            job = self._job(probe | {key: value} for probe in _probes(space))
        if isinstance(values, Range) and isinstance(_setting(job.config, key), float):
            return changed(values, low=float(values.low), high=float(values.high))
        return values

    def _job(self, probes: Iterable[dict[str, Any]], loads_weights: bool = False) -> Job:
        """The job for the first of these settings that is valid. It also checks the test data."""
        errors = []
        for settings in probes:
            try:
                request = replace(self.for_trial(MAX_TRIALS, settings), test=self.shared.test)
                job = prepare(request, self.ranks_per_trial)
                return starting_point(request, job)[0] if loads_weights else job
            except UserError as error:
                if not error.blames_settings:
                    raise
                errors.append(error)
        raise self._attributed(errors[0])

    def _attributed(self, error: UserError) -> UserError:
        """A trial gets its settings as overrides, so its error would blame --set for them."""
        cause: BaseException | None = error
        while cause and not isinstance(cause, SettingError):
            cause = cause.__context__
        if not isinstance(cause, SettingError) or _covers(cause.key, self.shared.overrides):
            return error
        return UserError(f"--try: {cause}") if _covers(cause.key, self.tries) else error


def fingerprint_of(path: Path | None) -> str | None:
    if path is None:
        return None
    with Dataset(path) as dataset:
        return dataset.fingerprint()


def _covers(key: str, others: Iterable[str]) -> bool:
    """Whether `key` is one of `others`, or the table that holds one of them."""
    return any(f"{other}.".startswith(f"{key}.") for other in others)


def _probes(space: Space) -> Iterator[dict[str, Any]]:
    """A few settings that together use every listed value, followed by the config's own."""
    lists = {key: values_to_check(values) for key, values in space.items()}
    for index in range(max(map(len, lists.values()))):
        yield {key: values[index % len(values)] for key, values in lists.items()}
    yield {}


def _setting(config: Config, key: str) -> Any:
    """The value as the run has it, or None if a layer stores it in another form."""
    with suppress(LookupError, TypeError, ValueError):
        return reduce(
            lambda table, part: table[part if isinstance(table, dict) else int(part)],
            key.split("."),
            msgspec.to_builtins(config),
        )
    return None
