"""`hpcdl.sweep`: trains trials side by side, picks one on validation data, and tests it once."""

import math
import shutil
import traceback
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace as changed

from hpcdl.checkpoint.lock import FolderLock
from hpcdl.checkpoint.run_dir import model_path
from hpcdl.config import tables_of
from hpcdl.errors import HpcdlError, Interrupted, UserError
from hpcdl.files import PathLike, written_whole
from hpcdl.launch.run_queue import remove_stale_claims, run_queue
from hpcdl.monitor.console import Console, figure
from hpcdl.monitor.records import CONFIG, read_summary
from hpcdl.monitor.writer import Patience, Writer
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.mpi.launcher import current_launch
from hpcdl.study.folder import PREDICTIONS, SCORES
from hpcdl.study.predictions import predictions_file
from hpcdl.study.records import write_record
from hpcdl.study.results import result_of
from hpcdl.study.scores import score
from hpcdl.study.search import CURVE_STEPS, is_hopeless, next_settings
from hpcdl.study.splits import Units
from hpcdl.study.sweep_setup import SweepRequest, fingerprint_of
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
from hpcdl.training.api import config_source, optional_path
from hpcdl.training.leaks import scored_test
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
    """Searches for the best settings. Under mpirun or srun, every rank must call this.

    Trials train side by side, and the winner is chosen on validation data. Calling it again with
    the same `out` resumes the sweep, and trains only the trials that are unfinished.

    Args:
        config: A TOML file, the name of a recipe, or a dict with the same tables.
        data: The dataset to train on.
        out: The sweep's folder, new or unfinished.
        tries: For each config key to search, a list of values or a range like "1e-4:1e-2:log".
        valid: The dataset that chooses the winner. By default, a part of `data` is held out.
        test: A dataset that is scored once, with the winner.
        trials: The number of trials. By default the whole grid, or 20 if there is a range.
        prune: Stop unpromising trials early. By default on, unless the whole grid is tried.
        ranks_per_trial: How many ranks train each trial. If more than one, one is its server.
        overrides: Values for config keys that all trials share.
        init_from: A run or a model file whose weights every trial starts from.
        quiet: Print no progress.

    Returns:
        The sweep's report as a dict on rank 0, and None on the other ranks.

    Raises:
        UserError: The arguments, config or data are invalid, or differ from those in `out`.
        Interrupted: A signal or a deadline stopped the sweep. Call again to resume.
        HpcdlError: No trial finished, or one failed for a reason other than its settings.
    """
    shared = Request(
        config=config_source(config),
        data=Path(data),
        out=Path(out),
        valid=optional_path(valid),
        test=optional_path(test),
        overrides=overrides or {},
        init_from=optional_path(init_from),
    )
    request = SweepRequest(shared, tries, trials, prune, ranks_per_trial)
    with ExitStack() as resources:
        runs = _TrialRuns(request, Console(quiet), resources)
        return run_queue(runs, shared.out, ranks_per_trial)


class _TrialRuns:
    """A sweep's trials, as the queue takes them."""

    def __init__(self, request: SweepRequest, console: Console, resources: ExitStack) -> None:
        self._request, self._console, self._resources = request, console, resources
        self._out, self._trials = request.shared.out, Trials(request.shared.out)
        self._failure: Exception | None = None  # of the current trial

    def open(self) -> range:
        request, shared = self._request, self._request.shared
        request.create(plan := request.plan())
        self._resources.enter_context(closing(FolderLock(self._out)))
        write_record(plan, self._out / SWEEP)
        remove_stale_claims(self._out)

        ranks = current_launch().size
        at_once = f", {ranks // request.ranks_per_trial} at a time" if ranks else ""
        valid = shared.valid or f"{request.held_out:.0%} of {shared.data}, which is held out"
        self._say(f"{plan.trials} trials{at_once}, chosen by {plan.metric} on {valid}")
        for warning in plan.warnings:
            self._say(f"Warning: {warning}")
        return range(plan.trials)

    def start(self, number: int) -> Request | None:
        trial = self._trials.get(number)
        if trial and trial.has_ended:
            return None
        if not trial:
            settings = next_settings(self._plan, number, self._trials.all())
            trial = Trial(number=number, settings=settings)
        patience = Patience(self._request.config.faults.disk_seconds, lambda: None)
        self._writer, self._failure = Writer(self._console.line, patience), None
        error = trial.error if trial.state == "unfinished" else ""
        self._record(changed(trial, state="unfinished", error=error))
        self._writer.finish()
        request = self._request.for_trial(number, trial.settings)
        return replace(request, config=self._tables, callback=self._on_validation)

    def train(self, entry: Request | None) -> None:
        try:
            run(entry or self._request.shared, quiet=True)
        except HpcdlError as error:
            if entry and isinstance(error, Interrupted) and error.is_crash:
                self._note_stuck(error)
            if not error.blames_settings:
                raise
            self._failure = error
        except Exception as error:  # in a lone rank's server; several ranks have aborted by now
            traceback.print_exc()
            self._failure = error

    def finish(self, number: int) -> None:
        self._record(trial := self._ended_trial())
        self._writer.finish()
        value = "" if trial.value is None else f", {self._plan.metric} {figure(trial.value)}"
        self._say(f"trial {number} {trial.state}{value}: {trial.describe()}")

    def close(self) -> dict[str, Any]:
        best = self._plan.ranked(self._trials.all())[0]
        if best.state != "finished":
            raise HpcdlError(f"no trial finished. With {best.describe()}: {best.error}")
        _keep_winner(self._plan, best, self._request)
        result, config = result_of(self._out), self._out / BEST_CONFIG
        self._console.line(f"\n{terminal([result])}The winner's config is {config}")
        return result.facts()

    @cached_property
    def _plan(self) -> Sweep:
        return read_sweep(self._out)

    @cached_property
    def _tables(self) -> dict[str, Any]:
        """The config's file is read only once, as it may be edited while the sweep trains."""
        return tables_of(self._request.shared.config)

    def _say(self, line: str) -> None:
        self._console.line(printable(line))

    def _record(self, trial: Trial) -> None:
        """Makes this the current trial. A thread writes it, so a slow disk stalls no training."""
        self._trial = trial
        self._writer.submit(partial(self._trials.write, trial), key="trial")

    def _note_stuck(self, error: Interrupted) -> None:
        """Only a restart frees its ranks. The first time, a node may be to blame."""
        state: State = "stuck" if self._trial.error else "unfinished"
        self._record(changed(self._trial, state=state, error=str(error)))
        self._writer.finish()
        heartbeat.report(fault=f"trial {self._trial.number} got stuck", is_fault_settled=True)

    def _on_validation(self, validation: dict[str, Any]) -> bool:
        """Extends the trial's learning curve, and returns whether to prune it."""
        trial, value = self._trial, validation["metrics"].get(self._plan.metric, math.nan)
        if math.isfinite(value) and not trial.is_hopeless:
            epochs = trial.settings.get("train.epochs", self._request.config.train.epochs)
            steps = trial.settings.get("train.steps", self._request.config.train.steps)
            share = validation["step"] / steps if "step" in validation else None
            step = round(CURVE_STEPS * (share or validation["epochs"] / epochs))
            trial = changed(trial, curve=trial.curve | {step: value})
            others = self._trials.all() if self._plan.prunes else []
            self._record(changed(trial, is_hopeless=is_hopeless(self._plan, trial, others)))
        return self._trial.is_hopeless

    def _ended_trial(self) -> Trial:
        trial = self._trial
        state: State
        if failure := self._failure:
            if not isinstance(failure, HpcdlError):
                return changed(trial, state="failed", error=f"{type(failure).__name__}: {failure}")
            state = "refused" if isinstance(failure, UserError) else "diverged"
            return changed(trial, state="failed" if failure.is_crash else state, error=str(failure))
        summary = read_summary(trial_folder(self._out, trial.number)) or {}
        if (value := summary.get("valid", {}).get(self._plan.metric)) is None:
            return changed(trial, state="diverged", error="its score was never finite.")
        state = "pruned" if trial.is_hopeless and summary["stopped_early"] else "finished"
        return changed(trial, state=state, value=value, error="")


def _keep_winner(plan: Sweep, best: Trial, request: SweepRequest) -> None:
    """Copies the best trial's config and model, and tests it, unless that was done before."""
    out, test = request.shared.out, request.shared.test
    previous, fingerprint = read_winner(out), fingerprint_of(test)
    if previous and previous.number == best.number and fingerprint in (None, previous.test_data):
        return
    for name in PREDICTIONS, SCORES:  # those of an earlier winner
        (out / name).unlink(missing_ok=True)
    for name, copy in (CONFIG, out / BEST_CONFIG), ("best.h5", model_path(out, "best")):
        with written_whole(copy) as draft:
            shutil.copy(trial_folder(out, best.number) / name, draft)
    tested, metrics = set(previous.tested if previous else ()), None
    if test:
        tested.add(best.number)
        metrics = _test_winner(plan, request)
    winner = Winner(number=best.number, test=metrics, test_data=fingerprint, tested=sorted(tested))
    write_record(winner, out / WINNER)


def _test_winner(plan: Sweep, request: SweepRequest) -> dict[str, Any]:
    shared, allow_leaks = request.shared, request.config.data.allow_leaks
    model, paths = load(shared.out), {"valid": shared.valid, "test": shared.test}
    with ExitStack() as held:
        test, items = scored_test(shared.data, paths, allow_leaks, held)
        with predictions_file(model, shared.out / PREDICTIONS) as write:
            scores = score(model, Units(test), items, write, plan.metric)
        write_record(scores, shared.out / SCORES, indent=0)
        return model.metrics(test.conformed(model.schema).select(items))
