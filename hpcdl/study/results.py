"""The scores of one run, study or sweep: pooled metrics, their intervals and their spread."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpcdl.config import load_config
from hpcdl.data.dataset import Dataset
from hpcdl.errors import UserError, some
from hpcdl.monitor.records import CONFIG, History, is_run, read_summary
from hpcdl.study.folder import is_scored, is_study, read_study
from hpcdl.study.pooling import Pooled, mean_of
from hpcdl.study.records import VERSION
from hpcdl.study.scores import Examples, Scores, read_scores, score, shows_ranking
from hpcdl.study.splits import Units
from hpcdl.study.trained import load
from hpcdl.study.trials import Sweep, Trial, Trials, is_sweep, read_sweep, read_winner, trial_folder
from hpcdl.tasks import Metrics
from hpcdl.tasks.base import as_detail
from hpcdl.tasks.ranking import RANKED
from hpcdl.text import storable
from hpcdl.training.leaks import scored_test

FEW_UNITS, PARTS = 10, 10
RATES = ("accuracy", "macro_f1", "kappa", "mse", "r2", "cer", "wer", "mae", "dice", "iou", *RANKED)
JSON_FIELDS = (
    *("folds", "seeds", "intervals", "resampled", "seed_deviation"),
    *("by_seed", "by_fold", "by_group", "note", "warnings"),
)


def rates_of(metrics: Metrics, criterion: str | None) -> list[str]:
    """Returns the metrics that a table shows: the built-in ones in order, and then the user's."""
    hidden = () if shows_ranking(metrics.get("classes", ()), criterion) else RANKED
    names = [
        name
        for name, value in metrics.items()
        if isinstance(value, float)
        and name not in hidden
        and (name == criterion or not as_detail(name))
    ]
    own = [name for name in names if name not in (*RATES, "loss")]
    return [rate for rate in RATES if rate in names] + own or names


class Parts(NamedTuple):
    """The metrics of each part of the test data. Results with equal `key` can be paired."""

    unit: str  # "groups", "folds" or "tenths"
    key: object
    metrics: dict[str, Metrics]


@dataclass(frozen=True)
class Result:
    name: str
    runs: list[Path]
    metrics: Metrics  # with several seeds, the mean of each number
    split: str = "test"
    folds: int = 1
    seeds: int = 1
    intervals: dict[str, list[float]] = field(default_factory=dict)
    resampled: dict[str, int] = field(default_factory=dict)  # such as {"groups": 10}
    seed_deviation: dict[str, float] = field(default_factory=dict)
    by_seed: list[Metrics] = field(default_factory=list)
    by_fold: list[Metrics] = field(default_factory=list)
    by_group: dict[str, Metrics] = field(default_factory=dict)
    note: str = ""
    warnings: list[str] = field(default_factory=list)  # of its runs
    examples: Examples | None = None
    criterion: str | None = None  # the metric that selected its models
    parts: Parts | None = None
    sweep: Sweep | None = None
    trials: list[Trial] = field(default_factory=list)  # the best first
    of_sweep: dict[str, Any] = field(default_factory=dict)  # for JSON

    @property
    def rates(self) -> list[str]:
        return rates_of(self.metrics, self.criterion)

    def facts(self) -> dict[str, Any]:
        """Returns the result as the JSON report has it."""
        scored = {self.split: self.metrics} if self.metrics else {}
        shown = {key: getattr(self, key) for key in JSON_FIELDS}
        return {"version": VERSION, "name": self.name} | scored | shown | self.of_sweep


def result_of(path: Path, name: str | None = None) -> Result:
    read = _of_sweep if is_sweep(path) else _of_study if is_study(path) else _of_run
    result = read(path, storable(name or str(path)))
    found = (each for run in result.runs for each in (read_summary(run) or {}).get("warnings", ()))
    return replace(result, warnings=[*dict.fromkeys([*result.warnings, *found])])


def _criterion(run: Path) -> str | None:
    return load_config(run / CONFIG, {}).validation.metric if is_run(run) else None


def _of_study(path: Path, name: str) -> Result:
    study = read_study(path)
    runs = study.runs(path)
    if missing := [run.name for run in runs if not is_scored(run)]:
        raise UserError(
            f"{path} lacks {len(missing)} of its {len(runs)} runs: {some(missing)}. "
            "Run the same `hpcdl crossval` again to finish them."
        )
    scores = [read_scores(run) for run in runs]
    pooled = _pooled(name, runs, scores, study.folds, study.identity["folds or splits"])
    return replace(pooled, metrics=_with_own_metrics(pooled.metrics, runs, scores[0].own_metrics))


def _with_own_metrics(metrics: Metrics, runs: list[Path], registered: Sequence[str]) -> Metrics:
    """Adds the user's metrics.

    They have no tally, so the runs are averaged, weighted by samples.
    """
    tests = [(read_summary(run) or {}).get("test", {}) for run in runs]
    own = registered or [
        each for each in rates_of(tests[0], None) if each not in (*RATES, *metrics)
    ]
    if not own or not all(isinstance(each.get(name), float) for each in tests for name in own):
        return metrics
    weights = [each["samples"] for each in tests]
    means = np.average([[each[name] for name in own] for each in tests], 0, weights)
    return metrics | dict(zip(own, means.tolist(), strict=True))


def _of_run(run: Path, name: str) -> Result:
    if not is_run(run):
        state = "is neither a study nor a run" if run.exists() else "does not exist"
        raise UserError(f"{run} {state}. Give the --out of `hpcdl crossval`, `sweep` or `train`.")
    summary = read_summary(run) or {}
    if summary.get("status") != "finished":
        raise UserError(f"{run} has not finished. Wait for it, or resume it with --resume.")
    plain = Result(name, [run], summary.get("test", {}), criterion=_criterion(run))
    if "test" not in summary:
        note = "These are the validation scores that selected the model. It has no test data."
        option = "`validate`" if "script" in summary else "--valid or --test"
        note = note if "valid" in summary else f"It was trained with no {option}."
        return replace(plain, metrics=summary.get("valid", {}), split="valid", note=note)
    try:
        scores, key = (read_scores(run), run) if is_scored(run) else _scored_again(run, plain)
    except UserError as error:
        return replace(plain, note=f"It has no intervals: {error}")
    return _with_intervals(plain, scores, key)


def _with_intervals(plain: Result, scores: Scores, key: object) -> Result:
    pooled = _pooled(plain.name, plain.runs, [scores], 1, key)
    return replace(pooled, metrics=plain.metrics, by_seed=[], by_fold=[])


def _scored_again(run: Path, recorded: Result) -> tuple[Scores, str]:
    """Scores a single run again: it stored only totals, and intervals need scores by group."""
    paths = History(run).events("start")[-1]["datasets"]
    with ExitStack() as held:
        dataset = held.enter_context(Dataset(paths["test"]))
        items = np.arange(len(dataset))
        if dataset.samples != recorded.metrics["samples"]:  # copies were not scored
            others = {k: Path(v) for k, v in paths.items() if v != paths["train"]}
            items = scored_test(Path(paths["train"]), others, False, held)[1]
        scores = score(load(run), Units(dataset), items, criterion=recorded.criterion)
    now, then = scores.task().metrics(np.array(scores.total)), recorded.metrics
    key = "mse" if "mse" in now else "loss"
    if now["samples"] != then["samples"] or not np.isclose(now[key], then[key], 1e-3):
        raise UserError(f"{dataset.path} is not the data that it was tested on.")
    return scores, dataset.fingerprint()


def _of_sweep(path: Path, name: str) -> Result:
    """Reads a sweep. An unfinished one shows its trials so far."""
    sweep, winner = read_sweep(path), read_winner(path)
    trials = sweep.ranked(Trials(path).all())
    listed = {each.number: _trial_facts(path, each) for each in trials}
    best = trials[0].number if trials and trials[0].state == "finished" else None
    result, notes = Result(name, [], {}, "valid", criterion=sweep.metric), []
    if left := sweep.trials - sum(each.state != "unfinished" for each in trials):
        notes.append(f"{left} of its {sweep.trials} trials are unfinished.")
    if best is not None:
        result = replace(result, runs=[trial_folder(path, best)], metrics=listed[best]["valid"])
    is_tested = bool(winner and winner.test and winner.number == best)
    if winner and winner.test and is_tested:
        result = _with_intervals(
            replace(result, metrics=winner.test), read_scores(path), winner.test_data
        )
        if winner.tested[1:]:
            notes.append(f"{len(winner.tested)} winners were tested, as trials were added.")
    elif best is not None:
        notes.append(
            "These are the validation scores that selected the winner, so they are optimistic."
        )
    facts = None if best is None else listed[best] | ({"test": result.metrics} if is_tested else {})
    return replace(
        result,
        note=" ".join(filter(None, [*notes, result.note])),
        warnings=sweep.warnings,
        sweep=sweep,
        trials=trials,
        of_sweep={
            "metric": sweep.metric,
            "trials": [listed[k] for k in sorted(listed)],
            "best": facts,
        },
    )


def _trial_facts(sweep: Path, trial: Trial) -> dict[str, Any]:
    summary = read_summary(trial_folder(sweep, trial.number)) or {}
    facts = {key: getattr(trial, key) for key in ("number", "state", "settings", "value", "error")}
    valid = summary.get("valid") if trial.value is not None else None
    return facts | {"valid": valid, "epochs": summary.get("epochs")}


def _pooled(name: str, runs: list[Path], scores: list[Scores], folds: int, key: object) -> Result:
    """Pools the runs. Results on the same test data, split the same way, have the same `key`."""
    first, pooled, criterion = scores[0], Pooled(scores, folds), _criterion(runs[0])
    by_seed, names, metrics = pooled.by_seed, pooled.names, mean_of(pooled.by_seed)
    rates = [each for each in rates_of(metrics, criterion) if each not in first.own_metrics]

    def brief(part: Metrics) -> Metrics:
        return {k: v for k, v in part.items() if k in ("samples", "loss", *rates)}

    def in_parts(count: int) -> list[Metrics]:
        places = np.arange(len(names)) % count
        return [brief(mean_of(pooled.of((places == each).astype(int)))) for each in range(count)]

    by_fold, by_group = [*map(brief, pooled.by_fold())], {}
    if first.unit == "groups" and not first.bundled:
        by_group = dict(zip(names, in_parts(len(names)), strict=True))
        parts = Parts("groups", {k: v["samples"] for k, v in by_group.items()}, by_group)
    else:
        own = by_fold if folds > 1 else in_parts(PARTS) if len(names) >= PARTS else []
        parts = Parts(
            "folds" if folds > 1 else "tenths", key, {str(k): v for k, v in enumerate(own)}
        )
    return Result(
        name,
        runs,
        metrics,
        folds=folds,
        seeds=len(by_seed),
        intervals=pooled.intervals(rates),
        resampled={first.unit: sum(each.units for each in scores[:folds])},
        seed_deviation={
            r: float(np.std([m[r] for m in by_seed], ddof=1)) for r in rates if by_seed[1:]
        },
        by_seed=by_seed,
        by_fold=by_fold,
        by_group=by_group,
        note=_caveat(len(names), first.unit),
        examples=first.examples,
        criterion=criterion,
        parts=parts,
    )


def _caveat(count: int, unit: str) -> str:
    if count == 1:
        return f"It has no intervals, which need at least two {unit}."
    return f"Intervals over only {count} {unit} tend to be too narrow." if count < FEW_UNITS else ""
