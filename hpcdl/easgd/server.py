"""Rank 0, as a state machine: a message and the time go in, and actions come out.

MPI, the one-process mode and the tests' simulator all drive this same code. The caller performs
the actions in order, before it receives again, because a payload may be the inbox itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.easgd.centre import Centre
from hpcdl.easgd.ledger import Ledger, LedgerState
from hpcdl.easgd.messages import (
    Failed,
    Gathered,
    Order,
    Pull,
    Push,
    Reply,
    Round,
    Scored,
    Snapshot,
    Split,
    Start,
    Stop,
    diverged,
)
from hpcdl.easgd.scoring import CentreSnapshot, Evaluated, Scoring


@dataclass(frozen=True)
class Send:
    rank: int
    order: Order
    payload: HostArray | None = None


@dataclass(frozen=True)
class Broadcast:
    """Down the tree, to every worker."""

    order: Order
    payload: HostArray


@dataclass(frozen=True)
class Committed:
    push: Push
    epochs: float  # the run's totals, with this push
    samples: int
    seconds: float


@dataclass(frozen=True)
class Progress:
    """All that a run needs to go on, on any number of ranks."""

    centre: CentreSnapshot
    ledger: LedgerState
    train_seconds: float
    best: Evaluated | None
    scores_without_gain: int
    unscored: list[CentreSnapshot]


Action: TypeAlias = Send | Broadcast | Committed | Evaluated


class Server:
    def __init__(
        self,
        centre: Centre,
        ledger: Ledger,
        scoring: Scoring,
        workers: Sequence[int],
        tester: int | None = None,
        synchronous: bool = False,
        score_every: int = 0,
    ) -> None:
        self.centre, self.ledger, self.scoring = centre, ledger, scoring
        self._workers, self._tester, self._score_every = set(workers), tester, score_every
        self._everyone = self._workers | ({tester} if tester else set())
        self._in_rounds = synchronous and len(workers) > 1
        self._idle = self._everyone - self._workers
        self._snapshot_on: dict[int, CentreSnapshot] = {}
        self._first_lease_time: float | None = None
        self._unscored: list[Split] = [s for s in ("valid", "test") if s in scoring.sizes]
        # Without validation data a tester watches the test data, which then chooses nothing.
        self._watched = self._unscored[:1] if tester or "valid" in scoring.sizes else []
        self.samples = self.exchanges = 0
        self.train_seconds = self._earlier_seconds = 0.0
        self.final: CentreSnapshot | None = None
        self.failure: Failed | None = None
        self.interruption: Failed | None = None
        self.done = False

    @property
    def chosen(self) -> CentreSnapshot | None:
        """The best snapshot on the validation data, or else the final one."""
        return self.scoring.best.snapshot if self.scoring.best else self.final

    def progress(self) -> Progress:
        """As of the last commit. Work that is out on lease would be done again."""
        scoring = self.scoring
        unscored = [each for each in scoring.unfinished() if each is not self.final]
        return Progress(
            self.snapshot(),
            self.ledger.state(),
            self.train_seconds,
            scoring.best,
            scoring.scores_without_gain,
            unscored,
        )

    def restore(self, progress: Progress) -> None:
        """Before `start`. The ledger must have been made from `progress.ledger`."""
        self.centre.state[...] = progress.centre.state
        self.samples, self.exchanges = progress.centre.samples, progress.centre.number
        self.train_seconds = self._earlier_seconds = progress.train_seconds
        self.scoring.best = progress.best
        self.scoring.scores_without_gain = progress.scores_without_gain
        for snapshot in progress.unscored:
            self.scoring.request("valid", snapshot)

    def interrupt(self, reason: Failed) -> list[Action]:
        """Leases nothing more, takes in what is out, then stops every rank."""
        self.interruption = reason
        return list(self._assign())

    def start(self) -> list[Action]:
        return [Broadcast(Start(), self.centre.state)]

    def handle(self, message: Reply | Gathered, now: float) -> list[Action]:
        if self._first_lease_time is None:
            self._first_lease_time = now
        seconds = self._earlier_seconds + now - self._first_lease_time
        replies = message.replies if isinstance(message, Gathered) else [message]
        self._idle.update(reply.rank for reply in replies)
        failures = (reply for reply in replies if isinstance(reply, Failed))
        self.failure = self.failure or next(failures, None)

        actions: list[Action] = []
        pushes = [reply for reply in replies if isinstance(reply, Push)]
        if pushes and not self.failure:
            actions += self._exchange(pushes, seconds)
        if isinstance(message, Scored):
            result = self.scoring.commit(
                message.rank, np.frombuffer(message.tally), message.examples
            )
            actions += [result] if result else []
        actions += self._assign()
        # Reports go last, so that no worker waits for a log to be written.
        return sorted(actions, key=lambda action: isinstance(action, Committed | Evaluated))

    def snapshot(self) -> CentreSnapshot:
        epochs = float(self.ledger.epochs_committed)
        return CentreSnapshot(self.exchanges, epochs, self.samples, self.centre.state.copy())

    def _exchange(self, pushes: list[Push], seconds: float) -> Iterator[Action]:
        centre, first = self.centre, pushes[0]
        if not (centre.absorb_round(len(pushes)) if self._in_rounds else centre.absorb_push()):
            last_step = self.ledger.lease_of(first.rank).last_step
            self.failure = diverged(first.rank, last_step, "a weight", first.rate)
            return
        if not self._in_rounds and len(self._workers) > 1:
            yield Send(first.rank, Pull(), centre.inbox)
        marks = self._marks()
        self.exchanges += 1
        self.train_seconds = seconds
        for push in pushes:
            self.ledger.commit(push.rank)
            self.samples += push.samples
            yield Committed(push, float(self.ledger.epochs_committed), self.samples, seconds)
        if self._marks() > marks and self._watched and not self.ledger.finished:
            self.scoring.request(self._watched[0], self.snapshot())

    def _marks(self) -> int:
        """How many times a score has been due."""
        every = self._score_every
        return self.exchanges // every if every else int(self.ledger.epochs_committed)

    def _assign(self) -> Iterator[Action]:
        """Gives each idle rank what there is to do: scoring first, then training."""
        if self.failure or self.interruption:
            yield from self._stop()
            return
        self.ledger.closed = self.scoring.has_stalled
        if self.ledger.finished and not self.final:
            self.final = self.snapshot()
        if self.final and not self.scoring.busy:
            yield from self._conclude(self.final)
            return
        for rank in sorted(self._idle):
            may_score = self._tester in (None, rank) or self.final
            if may_score and (snapshot := self.scoring.offered):
                yield from self._lease_scoring(rank, snapshot)
            elif rank != self._tester and not self._in_rounds:
                yield from self._lease_training(rank)
        if self._in_rounds and self._workers <= self._idle and not self.final:
            offers = {rank: self.ledger.lease(rank) for rank in sorted(self._workers)}
            leases = {rank: lease for rank, lease in offers.items() if lease}
            self._idle -= self._workers
            yield Broadcast(Round(leases), self.centre.state)

    def _lease_training(self, rank: int) -> Iterator[Action]:
        if lease := self.ledger.lease(rank):
            self._idle.remove(rank)
            yield Send(rank, lease)

    def _lease_scoring(self, rank: int, snapshot: CentreSnapshot) -> Iterator[Action]:
        if self._snapshot_on.get(rank) is not snapshot:
            self._snapshot_on[rank] = snapshot
            yield Send(rank, Snapshot(broadcast=False), snapshot.state)
        self._idle.remove(rank)
        yield Send(rank, self.scoring.lease(rank))

    def _conclude(self, final: CentreSnapshot) -> Iterator[Action]:
        """Scores the final centre on the validation data, then the best on the test data."""
        if not self._unscored:
            yield from self._stop()
        elif self._workers <= self._idle:
            split = self._unscored.pop(0)
            snapshot = final if split == "valid" else self.chosen or final
            self.scoring.request(split, snapshot)
            self._snapshot_on.update(dict.fromkeys(self._workers, snapshot))
            self._idle -= self._workers
            yield Broadcast(Snapshot(broadcast=True), snapshot.state)

    def _stop(self) -> Iterator[Action]:
        if self._idle == self._everyone:
            self.done = True
            stop = Stop(self.failure or self.interruption)
            yield from (Send(rank, stop) for rank in sorted(self._everyone))
