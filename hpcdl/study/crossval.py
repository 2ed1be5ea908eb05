"""`hpcdl.crossval`: one run for each fold and seed."""

import hashlib
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.config import Config, load_config, tables_of
from hpcdl.data.dataset import Dataset
from hpcdl.errors import UserError, some
from hpcdl.files import PathLike
from hpcdl.launch.run_queue import run_queue
from hpcdl.monitor.console import Console, metrics_line
from hpcdl.monitor.records import read_summary
from hpcdl.mpi.launcher import current_launch
from hpcdl.study import folder
from hpcdl.study.folder import PREDICTIONS, SCORES, Study, is_scored, is_study, run_folder
from hpcdl.study.predictions import predictions_file
from hpcdl.study.records import write_record
from hpcdl.study.results import result_of
from hpcdl.study.scores import score
from hpcdl.study.splits import Side, Splits, Units, deal, read_splits, write_splits
from hpcdl.study.tables import terminal
from hpcdl.study.trained import load
from hpcdl.text import printable
from hpcdl.training.api import config_source, optional_path
from hpcdl.training.leaks import with_stored_leaks
from hpcdl.training.loop import run
from hpcdl.training.request import Request
from hpcdl.training.setup import prepare

DEFAULT_FOLDS = 5
ASSUMED_RANKS = 3  # if the launcher does not tell: enough for a server, a worker and a tester


def crossval(
    config: PathLike | Mapping[str, Any],
    data: PathLike,
    out: PathLike,
    *,
    folds: int | None = None,
    seeds: int = 1,
    splits: PathLike | None = None,
    split_seed: int = 0,
    only: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
    ranks_per_run: int | None = None,
) -> dict[str, Any] | None:
    """Cross-validates a config. Under mpirun or srun, every rank must call this.

    Folds are stratified, and keep each group of the dataset together. Calling it again with the
    same `out` resumes the study, and trains only the runs that are unfinished.

    Args:
        config: A TOML file, the name of a recipe, or a dict with the same tables.
        data: The dataset to split into folds.
        out: The study's folder, new or unfinished.
        folds: The number of folds. By default 5, or as many as `splits` has.
        seeds: How many times to train each fold, each time with another seed.
        splits: A splits.json to follow, from another study or written by you.
        split_seed: The seed with which the data is divided into folds.
        only: Train just the run with this number, counted from 0.
        overrides: Values for config keys, such as `{"train.epochs": 10}`.
        quiet: Print no progress.
        ranks_per_run: Train runs side by side, on this many ranks each. By default all ranks
            train one run after another.

    Returns:
        On rank 0, once every run is finished, the study's report as a dict. Otherwise None.

    Raises:
        UserError: The arguments, config or data are invalid, or differ from those in `out`.
        Interrupted: A signal or a deadline stopped a run at a checkpoint. Call again to resume.
        HpcdlError: A run failed, for example because its loss became NaN.
    """
    shared = Request(config_source(config), Path(data), Path(out), None, None, overrides or {})
    options = folds, int(seeds), optional_path(splits), split_seed, only, ranks_per_run, quiet
    runs = _Folds(shared, *options)
    with closing(runs.resources):
        return run_queue(runs, shared.out, ranks_per_run)


def unfinished_runs(
    shared: Request, ranks: int, folds: int, seeds: int, splits: Path | None, split_seed: int
) -> list[int]:
    """Creates the study, or checks it against these settings, without training anything."""
    runs = _Folds(shared, folds, seeds, splits, split_seed, ranks_per_run=ranks)
    with closing(runs.resources):
        return runs.open()


@dataclass
class _Folds:
    """A study's runs, as the queue takes them. Only a group's first rank reads config and data."""

    shared: Request  # what all runs have in common; `out` is the study's folder
    folds: int | None
    seeds: int
    splits_file: Path | None
    split_seed: int
    only: int | None = None
    ranks_per_run: int | None = None
    quiet: bool = False
    resources: ExitStack = field(default_factory=ExitStack)

    def open(self) -> list[int]:
        out, splits = self.shared.out, self._splits
        for note in self._notes():
            self._console.line(printable(note))
        numbers = self._numbers()
        wanted = Study(folds=len(splits), seeds=self.seeds, identity=self._identity())
        if not is_study(out):
            # A config that no run would accept must not become the study's.
            ranks = self.ranks_per_run or current_launch().size or ASSUMED_RANKS
            prepare(self._request(numbers[0]), ranks)
            folder.create(out, wanted, partial(write_splits, splits))
        folder.join(out, wanted)
        return [number for number in numbers if not is_scored(self._folder(number))]

    def start(self, number: int) -> Request | None:
        if is_scored(out := self._folder(number)):  # by another job, since this one began
            return None
        study = folder.read_study(self.shared.out)
        self._console.line(f"{out.name}: run {number + 1} of {study.folds * study.seeds}")
        return replace(self._request(number), config=self._tables)

    def train(self, entry: Request | None) -> None:
        run(entry or self.shared, quiet=self.quiet or self._is_side_by_side)

    def finish(self, number: int) -> None:
        """The scores are written last, and mark the run as done."""
        out, splits = self._folder(number), self._splits
        model, (seed, fold) = load(out), divmod(number, len(splits))
        tested = splits.fold(fold).scored["test"]
        with predictions_file(model, out / PREDICTIONS, fold=fold, seed=seed) as write:
            scores = score(model, splits.units, tested, write, self._config.validation.metric)
        write_record(scores, out / SCORES, indent=0)
        if self._is_side_by_side:  # the run itself printed nothing
            metrics = (read_summary(out) or {}).get("test", {})
            self._console.line(f"{out.name}: test  {metrics_line(metrics)}")
        else:
            self._console.line("")

    def close(self) -> dict[str, Any] | None:
        out = self.shared.out
        runs = folder.read_study(out).runs(out)
        if (done := sum(map(is_scored, runs))) < len(runs):
            self._console.line(f"{done} of the {len(runs)} runs in {out} are done.")
            return None
        folder.pool_predictions(out, runs)
        result = result_of(out)
        self._console.line(f"{terminal([result])}The predictions are in {out / PREDICTIONS}")
        return result.facts()

    @property
    def _is_side_by_side(self) -> bool:
        return self.ranks_per_run is not None

    @cached_property
    def _console(self) -> Console:
        return Console(self.quiet)

    @cached_property
    def _config(self) -> Config:
        config, out = load_config(self.shared.config, self.shared.overrides), self.shared.out
        if not is_study(out):
            return config
        return with_stored_leaks(config, folder.read_study(out).identity, "data.allow_leaks")

    @cached_property
    def _tables(self) -> dict[str, Any]:
        """The config's file is read only once, as it may be edited while the study trains."""
        return tables_of(self.shared.config)

    @cached_property
    def _splits(self) -> Splits:
        validation_fraction = self._config.validation.fraction
        dataset = self.resources.enter_context(Dataset(self.shared.data))
        dataset.store.check()
        units = Units(dataset.conformed(dataset.schema), self._config.data.allow_leaks)
        if self.splits_file is None:
            folds = DEFAULT_FOLDS if self.folds is None else self.folds
            splits = deal(units, folds, self.split_seed)
        else:
            splits = read_splits(self.splits_file, units)
        if self.folds not in (None, len(splits)):
            raise UserError(f"{self.splits_file} has {len(splits)} folds, not {self.folds}.")
        return splits.with_validation(validation_fraction, self.split_seed)

    def _notes(self) -> list[str]:
        units = self._splits.units
        notes = []
        if untested := np.flatnonzero((self._splits.sides != Side.TEST).all(axis=0)).tolist():
            names = some(str(units.names[each]) for each in untested)
            notes.append(f"Note: no fold tests these {units.noun}: {names}.")
        return notes

    def _numbers(self) -> range:
        if (count := len(self._splits) * self.seeds) < 1:
            raise UserError("a study needs at least one seed.")
        if self.only is None:
            return range(count)
        if not 0 <= self.only < count:
            raise UserError(f"--only is {self.only}, but the runs are numbered 0 to {count - 1}.")
        return range(self.only, self.only + 1)

    def _identity(self) -> dict[str, Any]:
        return folder.shared_settings(self._config) | {
            "data": self._splits.units.dataset.fingerprint(),
            "folds or splits": hashlib.sha256(self._splits.sides.tobytes()).hexdigest(),
        }

    def _folder(self, number: int) -> Path:
        return run_folder(self.shared.out, len(self._splits), number)

    def _request(self, number: int) -> Request:
        out, (seed, fold) = self._folder(number), divmod(number, len(self._splits))
        own = {"train.seed": self._config.train.seed + seed}
        own |= {"data.allow_leaks": self._config.data.allow_leaks}
        return replace(
            self.shared,
            out=out,
            overrides={**self.shared.overrides, **own},
            resume=out.exists(),
            fold=self._splits.fold(fold),
            is_in_study=True,
        )
