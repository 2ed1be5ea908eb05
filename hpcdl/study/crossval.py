"""`hpcdl.crossval`: one run for each fold and seed."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.config import Config, load_config, tables_of
from hpcdl.data.dataset import Dataset
from hpcdl.errors import Interrupted, UserError, some
from hpcdl.files import PathLike
from hpcdl.launch.preemption import listening
from hpcdl.launch.together import Claim, in_step, on_rank_0, side_by_side
from hpcdl.monitor.console import Console, metrics_line
from hpcdl.monitor.records import read_summary
from hpcdl.mpi.launcher import check_teams, current_launch, run_launch
from hpcdl.study import folder
from hpcdl.study.folder import PREDICTIONS, SCORES, Study, is_scored, is_study, run_folder
from hpcdl.study.inspection import spelt_alike
from hpcdl.study.predictions import predictions_file
from hpcdl.study.records import write_record
from hpcdl.study.results import result_of
from hpcdl.study.scores import score
from hpcdl.study.splits import Side, Splits, Units, deal, read_splits, write_splits
from hpcdl.study.tables import terminal
from hpcdl.study.trained import load
from hpcdl.text import printable
from hpcdl.training.api import config_source
from hpcdl.training.loop import run
from hpcdl.training.request import Request
from hpcdl.training.setup import prepare

USUAL_FOLDS = 5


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
    """Trains and scores whichever of the `folds` x `seeds` runs in `out` are unfinished.

    Folds are by group where the dataset has groups, and stratified, or as in the file `splits`.
    `only` is the number of the one run to train. With `ranks_per_run`, runs train side by side on
    so many ranks each. The rest is as for `train`. Once every run is finished, rank 0 returns what
    `report` gives as JSON. Otherwise the result is None.
    """
    like = Request(config_source(config), Path(data), Path(out), None, None, overrides or {})
    schedule = _Schedule(like, folds, int(seeds), splits, split_seed, only, Console(quiet))

    def work(claim: Claim) -> None:
        for request in in_step(schedule.requests(claim), like):
            run(request, quiet or schedule.is_side_by_side)

    with listening(), resumable():
        if ranks_per_run is None:
            work(lambda index: True)
        else:
            on_rank_0(partial(schedule.begin, ranks_per_run))
            schedule.is_side_by_side = True
            side_by_side(ranks_per_run, like.out, work)
            on_rank_0(schedule.finish)
    return schedule.result


@contextmanager
def resumable() -> Iterator[None]:
    """A study needs no --resume."""
    try:
        yield
    except Interrupted as error:
        raise Interrupted(str(error).replace(" with --resume", " to go on")) from error


def unfinished_runs(
    like: Request, ranks: int, folds: int, seeds: int, splits: Path | None, split_seed: int
) -> list[int]:
    """Makes the study, or checks it against these settings, and trains nothing."""
    schedule = _Schedule(like, folds, seeds, splits, split_seed, None, Console())
    with Dataset(like.data) as dataset:
        return list(schedule.open(dataset, load_config(like.config, like.overrides), ranks)[2])


@dataclass
class _Schedule:
    """A server's part: all that happens before, between and after the runs."""

    like: Request
    folds: int | None
    seeds: int
    splits_file: PathLike | None
    split_seed: int
    only: int | None
    console: Console
    result: dict[str, Any] | None = None
    is_side_by_side: bool = False

    def begin(self, ranks_each: int) -> None:
        """Before runs side by side, so that only one rank makes the study and speaks of it."""
        check_teams(current_launch().size, ranks_each)
        with Dataset(self.like.data) as dataset:
            self.open(dataset, load_config(self.like.config, self.like.overrides), ranks_each)

    def requests(self, claim: Claim) -> Iterator[Request]:
        """The runs that need training. Each must be finished before the next is asked for."""
        config = load_config(self.like.config, self.like.overrides)
        with Dataset(self.like.data) as dataset:
            # Where only MPI knows the number of ranks, assume enough for a tester.
            splits, runs, unfinished = self.open(dataset, config, run_launch().size or 3)
            tables = tables_of(self.like.config)  # its file may be edited meanwhile
            for index in filter(claim, unfinished):
                request = self._request(splits, config, index)
                self.console.line(f"{runs[index].name}: run {index + 1} of {len(runs)}")
                if (read_summary(request.out) or {}).get("status") != "finished":
                    yield replace(request, config=tables)
                _score(request.out, splits, index, config.validation.metric)
                test = (read_summary(request.out) or {}).get("test", {})
                line = f"{runs[index].name}: test  {metrics_line(test)}"
                self.console.line(line if self.is_side_by_side else "")
        if not self.is_side_by_side:
            self.finish()

    def open(
        self, dataset: Dataset, config: Config, ranks: int
    ) -> tuple[Splits, list[Path], Iterator[int]]:
        """Makes the study or joins it. Gives its splits, its runs, and which are left to do."""
        dataset.store.check()
        out, splits = self.like.out, self._splits(Units(dataset.conformed(dataset.schema)), config)
        indices = self._indices(len(splits) * self.seeds)
        wanted = Study(folds=len(splits), seeds=self.seeds, identity=_identity(config, splits))
        if not is_study(out):
            # A config that no run would take must not become the study's.
            prepare(self._request(splits, config, indices[0]), ranks)
            folder.create(out, wanted, partial(write_splits, splits))
        runs = folder.join(out, wanted).runs(out)
        return splits, runs, (index for index in indices if not is_scored(runs[index]))

    def _splits(self, units: Units, config: Config) -> Splits:
        if self.splits_file is None:
            splits = deal(units, USUAL_FOLDS if self.folds is None else self.folds, self.split_seed)
        else:
            splits = read_splits(Path(self.splits_file), units)
        notes = spelt_alike("groups", units.dataset.manifest.groups)
        if self.folds not in (None, len(splits)):
            raise UserError(f"{self.splits_file} has {len(splits)} folds, not {self.folds}.")
        if len(untested := np.flatnonzero((splits.sides != Side.TEST).all(axis=0))):
            names = some(str(units.names[each]) for each in untested.tolist())
            notes.append(f"Note: no fold tests these {units.noun}: {names}.")
        for note in () if self.is_side_by_side else notes:
            self.console.line(printable(note))
        return splits.with_validation(config.validation.fraction, self.split_seed)

    def _indices(self, count: int) -> range:
        if count < 1:
            raise UserError("a study needs one seed or more.")
        if self.only is None:
            return range(count)
        if not 0 <= self.only < count:
            raise UserError(f"--only is {self.only}, but the runs are numbered 0 to {count - 1}.")
        return range(self.only, self.only + 1)

    def _request(self, splits: Splits, config: Config, index: int) -> Request:
        seed, fold = divmod(index, len(splits))
        out = run_folder(self.like.out, len(splits), index)
        overrides = {**self.like.overrides, "train.seed": config.train.seed + seed}
        return replace(
            self.like,
            out=out,
            overrides=overrides,
            resume=out.exists(),
            fold=splits.fold(fold),
            is_in_study=True,
        )

    def finish(self) -> None:
        runs = folder.read_study(out := self.like.out).runs(out)
        if missing := sum(not is_scored(each) for each in runs):
            self.console.line(f"{len(runs) - missing} of the {len(runs)} runs in {out} are done.")
            return
        folder.pool_predictions(out, runs)
        result = result_of(out)
        self.result = result.facts()
        self.console.line(f"{terminal([result])}The predictions are in {out / PREDICTIONS}")


def _score(run: Path, splits: Splits, index: int, criterion: str | None) -> None:
    """The scores are written last, and mark the run as done."""
    model, (seed, fold) = load(run), divmod(index, len(splits))
    with predictions_file(model, run / PREDICTIONS, fold=fold, seed=seed) as write:
        scores = score(model, splits.units, splits.fold(fold).scored["test"], write, criterion)
    write_record(scores, run / SCORES, indent=0)


def _identity(config: Config, splits: Splits) -> dict[str, Any]:
    return folder.shared_settings(config) | {
        "data": splits.units.dataset.fingerprint(),
        "folds or splits": hashlib.sha256(splits.sides.tobytes()).hexdigest(),
    }
