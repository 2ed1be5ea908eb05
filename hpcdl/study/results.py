"""The figures of one study or run: pooled metrics, their intervals and their spread over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.dataset import Dataset
from hpcdl.data.labels import natural_order
from hpcdl.errors import UserError, some
from hpcdl.monitor.records import History, is_run, read_summary
from hpcdl.study.folder import is_scored, is_study, read_study
from hpcdl.study.records import VERSION
from hpcdl.study.scores import Examples, Scores, read_scores, score
from hpcdl.study.splits import Units
from hpcdl.study.trained import load
from hpcdl.tasks import Metrics, Task
from hpcdl.text import storable

RESAMPLES, FEW_UNITS = 2000, 10
PERCENTILES = 2.5, 97.5
RATES = ("accuracy", "macro_f1", "kappa", "mse", "r2", "cer", "wer")


def rates_in(*metrics: Metrics) -> list[str]:
    """hpcdl's own in their usual order, and then the user's."""
    names = {name: 0 for each in metrics for name, v in each.items() if isinstance(v, float)}
    own = [name for name in names if name not in (*RATES, "loss")]
    return [rate for rate in RATES if rate in names] + own or [*names]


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

    def facts(self) -> dict[str, Any]:
        """For JSON."""
        hidden = "runs", "metrics", "split", "examples"
        scored = {self.split: self.metrics} if self.metrics else {}
        shown = {key: value for key, value in vars(self).items() if key not in hidden}
        return {"version": VERSION, "name": self.name} | scored | shown


def result_of(path: Path, name: str | None = None) -> Result:
    result = _result_of(path, storable(name or str(path)))
    found = (each for run in result.runs for each in (read_summary(run) or {}).get("warnings", ()))
    return replace(result, warnings=[*dict.fromkeys(found)])


def _result_of(path: Path, name: str) -> Result:
    if is_study(path):
        study = read_study(path)
        runs = study.runs(path)
        if missing := [run.name for run in runs if not is_scored(run)]:
            raise UserError(
                f"{path} lacks {len(missing)} of its {len(runs)} runs: {some(missing)}. "
                "Run the same `hpcdl crossval` again to finish them."
            )
        pooled = _pooled(name, runs, [read_scores(run) for run in runs], study.folds)
        return replace(pooled, metrics=_with_own_metrics(pooled.metrics, runs))
    if not is_run(path):
        state = "is neither a study nor a run" if path.exists() else "does not exist"
        raise UserError(f"{path} {state}. Give the --out of `hpcdl crossval` or `hpcdl train`.")
    return _of_run(path, name)


def _with_own_metrics(metrics: Metrics, runs: list[Path]) -> Metrics:
    """A registered metric has no tally, so this is the runs' mean, weighted by their samples."""
    tests = [(read_summary(run) or {}).get("test", {}) for run in runs]
    own = [name for name in rates_in(tests[0]) if name not in metrics]
    if not own or not all(isinstance(each.get(name), float) for each in tests for name in own):
        return metrics
    weights = [each["samples"] for each in tests]
    means = np.average([[each[name] for name in own] for each in tests], 0, weights)
    return metrics | dict(zip(own, means.tolist(), strict=True))


def _of_run(run: Path, name: str) -> Result:
    summary = read_summary(run) or {}
    if summary.get("status") != "finished":
        raise UserError(f"{run} has not finished. Wait for it, or go on with --resume.")
    if "test" not in summary:
        note = "These are validation scores, which chose the model. It has no test data."
        lacking = "`validate`" if "script" in summary else "--valid or --test"
        note = note if "valid" in summary else f"It was trained with no {lacking}."
        return Result(name, [run], summary.get("valid", {}), "valid", note=note)
    try:
        scores = read_scores(run) if is_scored(run) else _scored_again(run, summary["test"])
    except UserError as error:
        return Result(name, [run], summary["test"], note=f"It has no intervals: {error}")
    return replace(
        _pooled(name, [run], [scores], 1), metrics=summary["test"], by_seed=[], by_fold=[]
    )


def _scored_again(run: Path, recorded: Metrics) -> Scores:
    """A lone run keeps only its totals, and intervals need them group by group."""
    with Dataset(History(run).events("start")[-1]["datasets"]["test"]) as dataset:
        scores = score(load(run), Units(dataset), np.arange(len(dataset)))
    now = scores.task().metrics(np.array(scores.total))
    key = "mse" if "mse" in now else "loss"
    if now["samples"] != recorded["samples"] or not np.isclose(now[key], recorded[key], 1e-3):
        raise UserError(f"{dataset.path} is not the data that it was tested on.")
    return scores


def _pooled(name: str, runs: list[Path], scores: list[Scores], folds: int) -> Result:
    first, task = scores[0], scores[0].task()
    totals = np.array([each.total for each in scores]).reshape(-1, folds, len(first.total))
    by_seed = [task.metrics(each) for each in totals.sum(axis=1)]
    names = sorted({key for each in scores for key in each.tallies}, key=natural_order)
    tallies = np.zeros((len(names), len(totals), len(task.brief(totals[0, 0]))))
    places = {key: place for place, key in enumerate(names)}
    for index, each in enumerate(scores):
        tallies[[places[key] for key in each.tallies], index // folds] += [*each.tallies.values()]

    rates = [rate for rate in RATES if rate in by_seed[0]]
    deviations = {r: float(np.std([m[r] for m in by_seed], ddof=1)) for r in rates if by_seed[1:]}
    groups = (
        zip(names, tallies, strict=True) if first.unit == "groups" and not first.bundled else ()
    )
    return Result(
        name,
        runs,
        _mean(by_seed),
        folds=folds,
        seeds=len(by_seed),
        intervals=_intervals(task, tallies, rates) if len(names) > 1 else {},
        resampled={first.unit: sum(each.units for each in scores[:folds])},
        seed_deviation=deviations,
        by_seed=by_seed,
        by_fold=[_brief_mean(task, each) for each in totals.swapaxes(0, 1)],
        by_group={key: _brief_mean(task, each) for key, each in groups},
        note=_caveat(len(names), first.unit),
        examples=first.examples,
    )


def _caveat(count: int, unit: str) -> str:
    if count == 1:
        return f"It has no intervals, which need two {unit} or more."
    return f"Intervals over only {count} {unit} tend to be too narrow." * (count < FEW_UNITS)


def _intervals(task: Task, tallies: HostArray, rates: Sequence[str]) -> dict[str, list[float]]:
    """The percentile bootstrap of the mean over seeds. `tallies` is [unit][seed][...]."""
    count, random = len(tallies), np.random.default_rng(0)
    draws = []
    for _ in range(RESAMPLES):
        weights = np.bincount(random.integers(count, size=count), minlength=count)
        by_seed = map(task.metrics, np.tensordot(weights, tallies, 1))
        draws.append([[metrics[rate] for rate in rates] for metrics in by_seed])
    bounds = np.percentile(np.mean(draws, axis=1), PERCENTILES, axis=0)
    return dict(zip(rates, bounds.T.tolist(), strict=True))


def _mean(by_seed: Sequence[Metrics]) -> Metrics:
    keys = [key for key in by_seed[0] if key not in ("samples", "classes") and by_seed[1:]]
    return by_seed[0] | {k: np.mean([each[k] for each in by_seed], axis=0).tolist() for k in keys}


def _brief_mean(task: Task, by_seed: HostArray) -> Metrics:
    mean = _mean([task.metrics(task.brief(each)) for each in by_seed])
    return {key: value for key, value in mean.items() if not isinstance(value, list)}
