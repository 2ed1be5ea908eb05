"""A worker as a state machine: an order goes in, and the reply comes out. A tester only scores."""

import math
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from hpcdl.easgd.gradients import Averager, GradientMember
from hpcdl.easgd.strategy import Member, Replica
from hpcdl.engine.protocol.actions import Answer, Send
from hpcdl.engine.protocol.messages import (
    Awake,
    Examples,
    Failed,
    Lease,
    LoopReport,
    Note,
    Noted,
    Order,
    Push,
    Ready,
    Reply,
    Revoke,
    Score,
    Scored,
    Snapshot,
    Split,
    Start,
    Sums,
    Validated,
    diverged,
)
from hpcdl.errors import HpcdlError
from hpcdl.mpi.launcher import crashing_alone
from hpcdl.native.backends.base import HostArray


class Step(NamedTuple):
    """One optimiser step that a training loop must take."""

    batches: list[Any]  # each has `samples`; a worker may have no part in a shared step
    epoch: int
    progress: float  # the share of the run that is done
    number: int  # the steps before it, by the run's clock
    lease: Lease
    has_new_weights: bool  # an exchange may have changed them since the last step


class BatchResult(NamedTuple):
    samples: int
    loss: float | None
    rate: float
    gpu_seconds: float = 0.0
    logged: Mapping[str, float] = {}
    skipped: int = 0  # samples


class Tally(NamedTuple):
    """The scores of one piece of a dataset."""

    counts: HostArray
    examples: Examples
    sums: Sums = {}  # noqa: RUF012
    ranking: bytes = b""
    changes: bytes = b""


class Learner(Protocol):
    """The model and data that a worker trains and scores."""

    notices: list[str]  # for the user; it only grows

    def replica(self, outbox: HostArray) -> Replica:
        """It is called once, and may use `outbox` as its own memory on the host."""

    def averager(self, member: GradientMember) -> Averager:
        """From now on, it has the member average its gradients before each optimiser step."""

    def private_state(self) -> Iterable[tuple[str, HostArray]]:
        """What a worker has beyond the centre. The arrays are valid until its next step."""

    def restore_private_state(self, state: dict[str, HostArray]) -> None: ...

    def batches(self, lease: Lease, step: int) -> list[Any]: ...

    def cut_step_short(self) -> bool:
        """The loop has been left in mid-step. Returns whether that step was taken all the same."""

    def results(self) -> Iterable[BatchResult]:
        """Those of the batches since the last call. Reading them may wait for a GPU."""

    def load_snapshot(self, state: HostArray) -> None:
        """No other payload comes before the last `score` of this snapshot."""

    def score(self, split: Split, start: int, stop: int) -> Tally: ...


@runtime_checkable
class LoopLearner(Protocol):
    """What the learner of a user's own loop has as well."""

    def take_notes(self, notes: Iterable[Note]) -> None: ...

    def validated(self, news: Validated) -> tuple[bool, bytes]:
        """Returns whether to stop the run, and the changes for the other workers."""

    def report(self) -> LoopReport:
        """At a lease's end. It raises if the loop has done what cannot be exchanged."""


class Trained(NamedTuple):
    """Leases that a GPU may still be working on."""

    first_step: int
    last_step: int
    results: Iterable[BatchResult]
    host_seconds: float
    data_seconds: float
    unused: int | None
    loop: LoopReport


class Worker(ABC):
    """For each order, `receive` it, take the `steps` of any leases that it brings, and `answer`.

    A subclass adds the orders of its exchange.
    """

    def __init__(self, rank: int, learner: Learner, member: Member) -> None:
        self._rank, self._learner, self.member, self.replica = rank, learner, member, member.replica
        self._loop = learner if isinstance(learner, LoopLearner) else None
        self.leases: list[Lease] = []  # that it must train on before it answers
        self.sends: list[Send] = []  # to other ranks, before it answers
        self._unsent: Reply | None = None
        self._notices_sent = len(learner.notices)
        self._idle_since = time.perf_counter()

    @property
    def awaited(self) -> int:
        """The rank that it listens to, beside the server."""
        return 0

    def receive(self, order: Order, payload: HostArray | None) -> None:
        self._steps_begun = 0
        with self._reporting_errors():
            self._unsent = self._obey(order, payload) or self._unsent
        self._began, self._data_seconds = time.perf_counter(), 0.0

    def take_notes(self, notes: Iterable[Note]) -> None:
        if self._loop:
            self._loop.take_notes(notes)

    def steps(self) -> Iterator[Step]:
        """Every training loop, hpcdl's or a user's, gets the steps of its leases from here."""
        places = [(each, each.start + n) for each in self.leases for n in range(each.count)]
        try:
            for lease, index in places:
                has_new_weights = self._before_step() or not self._steps_begun
                asked = time.perf_counter()
                batches = self._learner.batches(lease, index)
                self._data_seconds += time.perf_counter() - asked
                self._steps_begun += 1
                self._note_batches(sum(each.samples for each in batches))
                place = lease.epoch, lease.progress_at(index), lease.run_step_at(index)
                yield Step(batches, *place, lease, has_new_weights)
                if self._after_step():
                    break
            self._end_leases(unused=None)
        except HpcdlError as error:
            self.fail(error)

    def leave(self) -> None:
        """Hands back the rest of its leases, since its loop has been left. That ends the run."""
        done = self._steps_begun
        if done and not self._learner.cut_step_short():
            done -= 1
        with self._reporting_errors():
            self._end_leases(unused=sum(each.count for each in self.leases) - done)

    def fail(self, error: HpcdlError) -> None:
        """Answers with this error, in place of the work that was ordered."""
        self._unsent, self.leases = Failed.of(error, self._rank, f"rank {self._rank}: "), []

    def answer(self) -> Answer | None:
        reply, self._unsent = self._unsent, None
        return Answer(reply) if reply else None

    def _obey(self, order: Order, payload: HostArray | None) -> Reply | None:
        match order:
            case Start():
                self._start(order, payload)
                return Ready(self._rank)
            case Revoke():
                return Awake(self._rank)
            case Snapshot():
                self._learner.load_snapshot(self._own_centre() if payload is None else payload)
                return Ready(self._rank) if order.broadcast else None
            case Score():
                return self._score(order)
            case Validated():
                assert self._loop
                return Noted(self._rank, *self._loop.validated(order))
        return None

    def _start(self, order: Start, state: HostArray | None) -> None:
        assert state is not None
        self.member.start(state)
        self._idle_since = time.perf_counter()

    def _own_centre(self) -> HostArray:
        raise NotImplementedError("only a worker in lockstep holds the centre")

    def _before_step(self) -> bool:
        """Returns whether the weights have changed."""
        return False

    def _note_batches(self, samples: int) -> None:  # noqa: B027
        pass

    def _after_step(self) -> bool:
        """Returns whether to leave out the remaining steps."""
        return False

    def _end_leases(self, unused: int | None) -> None:
        leases, self.leases, results = self.leases, [], self._learner.results()
        steps, seconds = (leases[0].step, leases[-1].last_step), time.perf_counter() - self._began
        loop = self._loop.report() if self._loop else LoopReport()
        with np.errstate(all="ignore"):
            self._end_training(Trained(*steps, results, seconds, self._data_seconds, unused, loop))

    @abstractmethod
    def _end_training(self, trained: Trained) -> None:
        """Prepares the answer to the leases."""

    def _score(self, order: Score) -> Scored:
        began = time.perf_counter()
        with crashing_alone():
            tally = self._learner.score(order.split, order.start, order.stop)
        self._idle_since = time.perf_counter()
        seconds, notices = self._idle_since - began, self._new_notices()
        scores = tally.counts.tobytes(), tally.examples, seconds, notices, tally.sums
        return Scored(self._rank, *scores, tally.ranking, tally.changes)

    def _report(self, trained: Trained) -> Push | Failed:
        results = list(trained.results)
        for index, result in enumerate(results):
            if result.loss is not None and not math.isfinite(result.loss):
                return diverged(self._rank, trained.first_step + index, "the loss", result.rate)
        gpu_seconds = sum(each.gpu_seconds for each in results)
        busy, now = max(trained.host_seconds, gpu_seconds), time.perf_counter()
        idle, self._idle_since = max(now - self._idle_since - busy, 0), now
        logged = _means(results)
        return Push(
            self._rank,
            samples=sum(each.samples for each in results),
            loss=logged.pop("loss", None),
            rate=results[-1].rate if results else 0.0,
            compute_seconds=busy - trained.data_seconds,
            data_seconds=trained.data_seconds,
            distance=self.member.distance,
            idle_seconds=idle,
            gpu_seconds=gpu_seconds,
            notices=self._new_notices(),
            logged=logged,
            skipped=sum(each.skipped for each in results),
            unused=trained.unused,
            loop=trained.loop,
        )

    def _new_notices(self) -> tuple[str, ...]:
        first, self._notices_sent = self._notices_sent, len(self._learner.notices)
        return tuple(self._learner.notices[first:])

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):  # NaN is reported once, with its step
                yield
        except HpcdlError as error:
            self.fail(error)


def _means(results: list[BatchResult]) -> dict[str, float]:
    """The mean of the loss and of each logged value, over the samples that have it."""
    totals, samples = defaultdict[str, float](float), defaultdict[str, int](int)
    for result in results:
        for name, value in ("loss", result.loss), *result.logged.items():
            if value is not None and result.samples:
                totals[name] += value * result.samples
                samples[name] += result.samples
    return {name: total / samples[name] for name, total in totals.items()}
