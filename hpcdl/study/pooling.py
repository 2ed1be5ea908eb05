"""Pools several runs' tallies, for the metrics of any part of the test data and their intervals."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcdl.data.labels import natural_order
from hpcdl.native.backends.base import HostArray
from hpcdl.study.scores import Scores
from hpcdl.tasks import Metrics

RESAMPLES = 2000
PERCENTILES = 2.5, 97.5


class Pooled:
    """`scores` has all folds of the first seed, then all folds of the next, and so on."""

    def __init__(self, scores: Sequence[Scores], folds: int) -> None:
        self._scores, self._folds, self._task = scores, folds, scores[0].task()
        self.names = sorted({key for each in scores for key in each.tallies}, key=natural_order)
        self._places = {key: place for place, key in enumerate(self.names)}
        seeds = [scores[first : first + folds] for first in range(0, len(scores), folds)]
        width = len(self._task.brief(np.array(scores[0].total)))
        self._tallies = np.zeros((len(self.names), len(seeds), width))
        for index, each in enumerate(scores):
            places = [self._places[key] for key in each.tallies]
            self._tallies[places, index // folds] += [*each.tallies.values()]
        self._ranks = all(each.rankings for each in scores)
        self._rankings = [self._ranking(each) for each in seeds] if self._ranks else []
        self.by_seed = [*map(self._whole, seeds)]

    def by_fold(self) -> list[Metrics]:
        folds = (self._scores[fold :: self._folds] for fold in range(self._folds))
        return [mean_of([self._whole([run]) for run in runs]) for runs in folds]

    def of(self, weights: HostArray) -> list[Metrics]:
        """Returns each seed's metrics, counting each group or bundle `weights` times."""
        ranked: list[HostArray | None] = [
            np.column_stack(
                [keys, np.bincount(places, counts * weights[owners], len(keys)).astype(int)]
            )
            for keys, places, counts, owners in self._rankings
        ]
        tallies = np.tensordot(weights, self._tallies, 1)
        return [*map(self._task.metrics, tallies, ranked or [None] * len(tallies))]

    def intervals(self, rates: Sequence[str]) -> dict[str, list[float]]:
        """Returns percentile bootstrap intervals for the mean over seeds."""
        count, random = len(self.names), np.random.default_rng(0)
        measured = self.of(np.ones(count, int))[0]
        rates = [rate for rate in rates if rate in measured]
        draws = []
        for _ in range(RESAMPLES if count > 1 and rates else 0):
            by_seed = self.of(np.bincount(random.integers(count, size=count), minlength=count))
            draws.append([[metrics.get(rate, math.nan) for rate in rates] for metrics in by_seed])
        if not draws:
            return {}
        bounds = np.nanpercentile(np.mean(draws, axis=1), PERCENTILES, axis=0)
        return dict(zip(rates, bounds.T.tolist(), strict=True))

    def _whole(self, runs: Sequence[Scores]) -> Metrics:
        rankings = [each.ranking(key) for each in runs for key in each.rankings if self._ranks]
        return self._task.total_metrics(np.sum([each.total for each in runs], axis=0), rankings)

    def _ranking(self, runs: Sequence[Scores]) -> tuple[HostArray, ...]:
        """Returns the distinct keys, and each row's index among them, its count and its unit."""
        parts = [(self._places[key], each.ranking(key)) for each in runs for key in each.rankings]
        keys, counts = np.concatenate([rows for _, rows in parts]).T
        owners = np.repeat([place for place, _ in parts], [len(rows) for _, rows in parts])
        return *np.unique(keys, return_inverse=True), counts, owners


def mean_of(by_seed: Sequence[Metrics]) -> Metrics:
    if not by_seed[1:]:
        return by_seed[0]
    keys = [key for key in by_seed[0] if all(key in each for each in by_seed)]
    same = "samples", "classes"
    return {k: by_seed[0][k] if k in same else _mean([each[k] for each in by_seed]) for k in keys}


def _mean(values: list[Any]) -> Any:
    """Of numbers or lists of them, without those that are None, which is undefined."""
    return np.ma.masked_invalid(np.array(values, float)).mean(axis=0).tolist()
