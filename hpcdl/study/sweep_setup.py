"""Checks what a sweep is asked for, before anything is trained, and makes or joins its folder."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from numbers import Integral
from typing import Any

import msgspec
from msgspec.structs import replace as changed

from hpcdl.config import Config, load_config
from hpcdl.data.dataset import Dataset, hold_out
from hpcdl.engine.job import Job, mode_of
from hpcdl.errors import UserError
from hpcdl.files import refuse_occupied, written_whole
from hpcdl.study.folder import refuse_other, shared_settings
from hpcdl.study.records import write_record
from hpcdl.study.search import load_optuna
from hpcdl.study.space import Range, Space, grid_size, landmarks, parse_space
from hpcdl.study.trials import SWEEP, Sweep, is_sweep, read_sweep, trial_folder
from hpcdl.training.request import Fold, Request
from hpcdl.training.setup import prepare, starting_point

USUAL_TRIALS, MOST_TRIALS = 20, 10_000
USUAL_FRACTION = 0.2


@dataclass
class SweepRequest:
    like: Request  # what all trials share; `out` is the sweep's folder
    tries: Mapping[str, Any]
    trials: int | None
    prune: bool | None
    ranks_each: int

    @cached_property
    def config(self) -> Config:
        return load_config(self.like.config, self.like.overrides)

    @property
    def held_out(self) -> float:
        """The share of the data that is for validation."""
        return 0.0 if self.like.valid else self.config.validation.fraction or USUAL_FRACTION

    @cached_property
    def _fold(self) -> Fold | None:
        """The same for all trials, whatever their seeds."""
        if not self.held_out:
            return None
        with Dataset(self.like.data) as dataset:
            train, valid = hold_out(dataset, self.held_out, self.config.train.seed)
        assert train.selection is not None and valid.selection is not None
        return Fold(train.selection, {"valid": valid.selection})

    def for_trial(self, number: int, settings: Mapping[str, Any]) -> Request:
        """It has no test data."""
        out, overrides = trial_folder(self.like.out, number), {**self.like.overrides, **settings}
        own = replace(self.like, out=out, overrides=overrides, resume=out.exists(), test=None)
        return replace(own, fold=self._fold, is_in_study=True)

    def checked(self) -> Sweep:
        """The sweep that the folder should hold. It writes nothing."""
        out, space = self.like.out, parse_space(self.tries, self.like.overrides)
        size, held = grid_size(space), read_sweep(out) if is_sweep(out) else None
        if self.trials is not None and (not isinstance(self.trials, Integral) or self.trials < 1):
            raise UserError(f"trials must be a whole number from 1, not {self.trials!r}.")
        trials = int(self.trials or (held.trials if held else size or USUAL_TRIALS))
        if (trials := min(trials, size or trials)) > MOST_TRIALS:
            raise UserError(
                f"{trials:,} trials are over the limit of {MOST_TRIALS:,}. Give --trials."
            )
        identity = self._identity(space)
        if held:
            refuse_other(out, "sweep", identity, held.identity)
            warnings = self._job(_points(space)).warnings if self.like.test else held.warnings
            sweep = changed(held, trials=max(trials, held.trials), warnings=warnings)
        else:
            refuse_occupied(out)
            space = {key: self._checked(space, key) for key in space}
            job = self._job(_points(space), is_whole=True)
            metric = str(job.config.validation.metric)
            sweep = Sweep(
                space=space,
                trials=trials,
                is_grid=trials == size,
                prunes=trials != size,
                metric=metric,
                mode=mode_of(metric, job.config.validation.mode),
                seed=self.config.train.seed,
                identity=identity,
                warnings=job.warnings,
            )
        sweep = sweep if self.prune is None else changed(sweep, prunes=self.prune)
        if sweep.prunes or not sweep.is_grid:
            load_optuna()
        return sweep

    def create(self, sweep: Sweep) -> None:
        if not is_sweep(self.like.out):
            with written_whole(self.like.out.resolve()) as draft:
                write_record(sweep, draft / SWEEP)

    def _identity(self, space: Space) -> dict[str, Any]:
        def fingerprint(path: Any) -> str:
            with Dataset(path) as dataset:
                return dataset.fingerprint()

        like = self.like
        return shared_settings(self.config) | {
            "data": fingerprint(like.data),
            "validation data": like.valid and fingerprint(like.valid),
            "weights to start from": like.init_from and str(like.init_from.resolve()),
            "settings to try": msgspec.to_builtins(sorted(space.items())),
        }

    def _checked(self, space: Space, key: str) -> list[Any] | Range:
        """Refuses a value that no trial could have. A range of a real-valued key becomes real."""
        for value in landmarks(values := space[key]):
            job = self._job(each | {key: value} for each in _points(space))
        if isinstance(values, Range) and isinstance(_setting(job.config, key), float):
            return changed(values, low=float(values.low), high=float(values.high))
        return values

    def _job(self, points: Iterable[dict[str, Any]], is_whole: bool = False) -> Job:
        """With the first of these settings that go together. It also checks the test data."""
        refusals = []
        for settings in points:
            try:
                request = replace(self.for_trial(MOST_TRIALS, settings), test=self.like.test)
                job = prepare(request, self.ranks_each)
                return starting_point(request, job)[0] if is_whole else job
            except UserError as error:
                if not error.blames_settings:
                    raise
                refusals.append(str(error))
        is_set = any(key in refusals[0] for key in self.like.overrides)
        raise UserError(refusals[0] if is_set else refusals[0].replace("--set:", "--try:", 1))


def _points(space: Space) -> Iterator[dict[str, Any]]:
    """A few that have every listed value between them, and then the config's own."""
    lists = {key: landmarks(values) for key, values in space.items()}
    for place in range(max(map(len, lists.values()))):
        yield {key: values[place % len(values)] for key, values in lists.items()}
    yield {}


def _setting(config: Config, key: str) -> Any:
    """As the run has it. None if a layer's table keeps it in a form of its own."""
    with suppress(LookupError, TypeError, ValueError):
        return reduce(
            lambda table, part: table[part if isinstance(table, dict) else int(part)],
            key.split("."),
            msgspec.to_builtins(config),
        )
    return None
