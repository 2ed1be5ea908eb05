"""Scores numbered snapshots of the centre in leased pieces, and keeps the best."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from hpcdl.engine.protocol.messages import Examples, Push, Score, Scored, Split, Sums
from hpcdl.native.backends.base import HostArray

Metrics: TypeAlias = dict[str, Any]
ToMetrics: TypeAlias = Callable[[HostArray, list[HostArray]], Metrics]  # of counts and rankings


@dataclass(frozen=True, eq=False)
class CentreSnapshot:
    number: int  # of exchanges so far
    epochs: float
    samples: int
    state: HostArray
    steps: int = 0
    shards: str = ""  # if the groups hold the state, and it is empty here: its folder


@dataclass(frozen=True)
class Evaluated:
    split: Split
    snapshot: CentreSnapshot
    metrics: Metrics
    is_best: bool
    examples: Examples


class Total:
    """The sum of some pieces' tallies."""

    def __init__(self) -> None:
        self.counts: Any = 0
        self.sums: Sums = {}
        self.rankings: list[bytes] = []

    def add(self, counts: HostArray | int, sums: Sums, ranking: bytes = b"") -> None:
        self.rankings += [ranking] if ranking else []
        self.counts = self.counts + counts
        for name, (total, weight) in sums.items():
            before = self.sums.get(name, (0, 0))
            self.sums[name] = before[0] + total, before[1] + weight

    def add_push(self, push: Push) -> None:
        """Its loss and whatever else it has logged, by its samples."""
        values = push.logged | ({} if push.loss is None else {"loss": push.loss})
        self.add(0, {name: (each * push.samples, push.samples) for name, each in values.items()})

    def metrics(self, of_counts: ToMetrics) -> Metrics:
        own = {name: total / (weight or math.nan) for name, (total, weight) in self.sums.items()}
        rankings = [np.frombuffer(each, np.int64).reshape(-1, 2) for each in self.rankings]
        return of_counts(self.counts, rankings) | own


class _Evaluation:
    """Pieces are fixed, and summed in order, so that metrics do not depend on the ranks."""

    def __init__(self, split: Split, snapshot: CentreSnapshot, items: int, piece: int) -> None:
        self.split, self.snapshot, self._items, self._piece = split, snapshot, items, piece
        self.examples: Examples = []
        self.unleased = deque(range(0, items, piece))
        self._early: dict[int, Scored] = {}
        self._summed = 0
        self.total = Total()

    def lease(self) -> Score:
        start = self.unleased.popleft()
        return Score(self.split, start, min(start + self._piece, self._items))

    def add(self, start: int, scored: Scored) -> bool:
        """True once the total is complete."""
        self._early[start] = scored
        while self._summed in self._early:
            piece = self._early.pop(self._summed)
            self.total.add(np.frombuffer(piece.tally), piece.sums, piece.ranking)
            self._summed += self._piece
        return self._summed >= self._items


class Scoring:
    """One evaluation runs at a time. Of those that wait only the newest is kept, so a slow
    tester skips snapshots and holds nothing up. Only validation data chooses the best.
    """

    def __init__(
        self,
        sizes: Mapping[Split, int],
        piece: int,
        to_metrics: ToMetrics,
        selection_score: Callable[[Metrics], float],
        patience: int = 0,
        every: int = 0,
        is_large: bool = False,
    ) -> None:
        """A score is due `every` so many exchanges, or else once an epoch.

        If the model `is_large`, the server keeps only the best snapshot and the one being scored.
        """
        self.every, self.is_large = every, is_large
        self.sizes, self._to_metrics, self._selection_score = sizes, to_metrics, selection_score
        self._piece = piece
        self._running: _Evaluation | None = None
        self._waiting: _Evaluation | None = None
        self._leases: dict[int, Score] = {}
        self._patience = patience
        self.scores_without_gain = 0
        self.is_stopped = False  # by whoever watches the scores
        self.best: Evaluated | None = None
        self.latest: dict[Split, Evaluated] = {}

    @property
    def busy(self) -> bool:
        return self._running is not None

    @property
    def has_stalled(self) -> bool:
        return self.is_stopped or 0 < self._patience <= self.scores_without_gain

    def unfinished(self) -> list[CentreSnapshot]:
        """The snapshots whose validation scores are still to come."""
        evaluations = self._running, self._waiting
        return [each.snapshot for each in evaluations if each and each.split == "valid"]

    @property
    def offered(self) -> CentreSnapshot | None:
        """The snapshot that `lease` would hand out a piece of."""
        return self._running.snapshot if self._running and self._running.unleased else None

    @property
    def pieces(self) -> int:
        """Of the evaluation that is on offer."""
        return math.ceil(self.sizes[self._running.split] / self._piece) if self._running else 0

    def request(self, split: Split, snapshot: CentreSnapshot) -> None:
        evaluation = _Evaluation(split, snapshot, self.sizes[split], self._piece)
        if self._running:
            self._waiting = evaluation
        else:
            self._running = evaluation

    def lease(self, rank: int) -> Score:
        assert self._running
        self._leases[rank] = self._running.lease()
        return self._leases[rank]

    def release(self, rank: int) -> None:
        if lease := self._leases.pop(rank, None):
            assert self._running
            self._running.unleased.appendleft(lease.start)

    def commit(self, scored: Scored) -> Evaluated | None:
        """The evaluation's result, if this was its last piece."""
        done = self._running
        assert done
        done.examples += scored.examples
        if not done.add(self._leases.pop(scored.rank).start, scored):
            return None
        self._running, self._waiting = self._waiting, None
        metrics = done.total.metrics(self._to_metrics)
        score = self._selection_score(metrics)
        to_beat = self._selection_score(self.best.metrics) if self.best else -math.inf
        gain = score - to_beat if math.isfinite(score) else -math.inf
        is_best = done.split == "valid" and gain >= 0
        if done.split == "valid" and not self.has_stalled:
            self.scores_without_gain = 0 if gain > 0 else self.scores_without_gain + 1
        result = self.latest[done.split] = Evaluated(
            done.split, done.snapshot, metrics, is_best, done.examples
        )
        if is_best:
            self.best = result
        return result
