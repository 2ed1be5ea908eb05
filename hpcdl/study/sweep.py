"""`hpcdl.sweep`: trials side by side, chosen on validation data, and one test of the winner."""

import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace as changed

from hpcdl.checkpoint.lock import FolderLock
from hpcdl.checkpoint.run_dir import model_path
from hpcdl.config import tables_of
from hpcdl.data.dataset import Dataset
from hpcdl.errors import HpcdlError, UserError
from hpcdl.files import PathLike, written_whole
from hpcdl.launch.preemption import listening
from hpcdl.launch.together import Claim, in_step, on_rank_0, side_by_side
from hpcdl.monitor.console import Console, figure
from hpcdl.monitor.records import CONFIG, read_summary
from hpcdl.monitor.writer import Patience, Writer
from hpcdl.mpi.launcher import check_teams, current_launch
from hpcdl.study.crossval import resumable
from hpcdl.study.folder import PREDICTIONS, SCORES
from hpcdl.study.predictions import predictions_file
from hpcdl.study.records import write_record
from hpcdl.study.results import result_of
from hpcdl.study.scores import score
from hpcdl.study.search import CURVE_STEPS, is_hopeless, next_settings
from hpcdl.study.splits import Units
from hpcdl.study.sweep_setup import SweepRequest
from hpcdl.study.tables import terminal
from hpcdl.study.trained import load
from hpcdl.study.trials import (
    BEST_CONFIG,
    SWEEP,
    WINNER,
    State,
    Sweep,
    Trial,
    Trials,
    Winner,
    read_sweep,
    read_winner,
    trial_folder,
)
from hpcdl.text import printable
from hpcdl.training.api import config_source
from hpcdl.training.loop import run
from hpcdl.training.request import Request


def sweep(
    config: PathLike | Mapping[str, Any],
    data: PathLike,
    out: PathLike,
    tries: Mapping[str, Any],
    *,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    trials: int | None = None,
    prune: bool | None = None,
    ranks_per_trial: int = 1,
    overrides: Mapping[str, Any] | None = None,
    init_from: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Any] | None:
    """Trains whichever trials in `out` are unfinished, and scores `test` with the best.

    `tries` maps config keys to a list of values, or to a range such as "1e-4:1e-2:log". Under
    mpirun or srun every rank calls this, and each `ranks_per_trial` of them take one trial at a
    time. Rank 0 returns what `report` gives as JSON, and the others None.
    """
    valid, test, init_from = (None if e is None else Path(e) for e in (valid, test, init_from))
    like = Request(
        config_source(config),
        Path(data),
        Path(out),
        valid,
        test,
        overrides or {},
        init_from=init_from,
    )
    request = SweepRequest(like, tries, trials, prune, ranks_per_trial)
    console, results = Console(quiet), []
    with listening(), resumable(), ExitStack() as cleanup:
        on_rank_0(partial(_begin, request, console, cleanup))
        side_by_side(ranks_per_trial, like.out, _Team(request, console).work)
        on_rank_0(lambda: results.append(_finish(request, console)))
    return results[0] if results else None


def _begin(request: SweepRequest, console: Console, cleanup: ExitStack) -> None:
    out, ranks = request.like.out, current_launch().size
    check_teams(ranks, request.ranks_each)
    request.create(plan := request.checked())
    cleanup.enter_context(closing(FolderLock(out)))
    write_record(plan, out / SWEEP)
    for stale in out.glob(".claims-*"):
        shutil.rmtree(stale, ignore_errors=True)
    teams = f", {ranks // request.ranks_each} at a time" if ranks else ""
    held = f"{request.held_out:.0%} of {request.like.data}, which is held out"
    lines = [
        f"{plan.trials} trials{teams}, chosen by {plan.metric} on {request.like.valid or held}"
    ]
    for line in [*lines, *(f"Warning: {each}" for each in plan.warnings)]:
        console.line(printable(line))


class _Team:
    """Each of its ranks runs `work`. The rest is for the first alone."""

    def __init__(self, request: SweepRequest, console: Console) -> None:
        self._request, self._console = request, console
        self._out, self._trials = request.like.out, Trials(request.like.out)
        self._failure: HpcdlError | None = None

    def work(self, claim: Claim) -> None:
        for request in in_step(self._requests(claim), self._request.like):
            try:
                run(request, quiet=True)
            except HpcdlError as error:
                if not error.blames_settings:
                    raise
                self._failure = error

    def _requests(self, claim: Claim) -> Iterator[Request]:
        self._plan = plan = read_sweep(self._out)
        tables = tables_of(self._request.like.config)  # its file may be edited meanwhile
        patience = Patience(self._request.config.faults.disk_seconds, lambda: None)
        for number in filter(claim, range(plan.trials)):
            trial = self._trials.get(number)
            if trial and trial.has_ended:
                continue
            self._writer, self._failure = Writer(self._console.line, patience), None
            if not trial:
                trial = Trial(
                    number=number, settings=next_settings(plan, number, self._trials.all())
                )
            self._record(changed(trial, state="unfinished", error=""), waits=True)
            request = self._request.for_trial(number, trial.settings)
            if (read_summary(request.out) or {}).get("status") != "finished":
                yield replace(request, config=tables, callback=self._validated)
            self._record(ended := self._ended(request.out), waits=True)
            value = "" if ended.value is None else f", {plan.metric} {figure(ended.value)}"
            self._console.line(
                printable(f"trial {number} {ended.state}{value}: {ended.describe()}")
            )

    def _record(self, trial: Trial, waits: bool = False) -> None:
        self._trial = trial
        self._writer.submit(partial(self._trials.write, trial), key="trial")
        if waits:
            self._writer.finish()

    def _validated(self, validation: dict[str, Any]) -> bool:
        trial, value = self._trial, validation["metrics"].get(self._plan.metric, math.nan)
        if math.isfinite(value) and not trial.is_hopeless:
            epochs = trial.settings.get("train.epochs", self._request.config.train.epochs)
            step = round(CURVE_STEPS * validation["epochs"] / epochs)
            trial = changed(trial, curve=trial.curve | {step: value})
            others = self._trials.all() if self._plan.prunes else []
            self._record(changed(trial, is_hopeless=is_hopeless(self._plan, trial, others)))
        return self._trial.is_hopeless

    def _ended(self, folder: Path) -> Trial:
        state: State
        if failure := self._failure:
            state = "refused" if isinstance(failure, UserError) else "diverged"
            return changed(self._trial, state=state, error=str(failure))
        summary = read_summary(folder) or {}
        if (value := summary.get("valid", {}).get(self._plan.metric)) is None:
            return changed(self._trial, state="diverged", error="its score was never finite.")
        state = "pruned" if self._trial.is_hopeless and summary["stopped_early"] else "finished"
        return changed(self._trial, state=state, value=value)


def _finish(request: SweepRequest, console: Console) -> dict[str, Any]:
    out, test = request.like.out, request.like.test
    plan = read_sweep(out)
    best = plan.ranked(Trials(out).all())[0]
    if best.state != "finished":
        raise HpcdlError(f"no trial finished. With {best.describe()}: {best.error}")
    before, fingerprint = read_winner(out), None
    if test:
        with Dataset(test) as dataset:
            fingerprint = dataset.fingerprint()
    if not before or before.number != best.number or fingerprint not in (None, before.test_data):
        for name, kept in (CONFIG, out / BEST_CONFIG), ("best.h5", model_path(out, "best")):
            with written_whole(kept) as draft:
                shutil.copy(trial_folder(out, best.number) / name, draft)
        tested = sorted({*(before.tested if before else ()), *([best.number] if test else ())})
        metrics = _tested(plan, out, test) if test else None
        write_record(
            Winner(number=best.number, test=metrics, test_data=fingerprint, tested=tested),
            out / WINNER,
        )
    result = result_of(out)
    console.line(f"\n{terminal([result])}The winner's config is {out / BEST_CONFIG}")
    return result.facts()


def _tested(plan: Sweep, out: Path, test: Path) -> dict[str, Any]:
    model = load(out)
    with Dataset(test) as dataset, predictions_file(model, out / PREDICTIONS) as write:
        scores = score(model, Units(dataset), np.arange(len(dataset)), write, plan.metric)
    write_record(scores, out / SCORES, indent=0)
    return model.evaluate(test)
