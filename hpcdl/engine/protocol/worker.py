"""A worker as a state machine: an order goes in, and the reply comes out. A tester only scores."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.strategy import GradientHook, Replica, Strategy
from hpcdl.engine.protocol.actions import Answer
from hpcdl.engine.protocol.messages import (
    Awake,
    Examples,
    Failed,
    Lease,
    Order,
    Pull,
    Push,
    Ready,
    Reply,
    Revoke,
    Round,
    Score,
    Scored,
    Snapshot,
    Split,
    Start,
    Sums,
    diverged,
)
from hpcdl.errors import HpcdlError
from hpcdl.native.backends.base import HostArray

Poll: TypeAlias = Callable[[], tuple[Order, HostArray | None] | None]  # a pull, if it has come


class Step(NamedTuple):
    """One optimiser step that a training loop must take."""

    batches: list[Any]  # several, if their gradients are accumulated; each has `samples`
    epoch: int
    progress: float  # the share of the run that is done
    samples: int  # that all workers had committed at this lease's start, and this one took since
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


class Learner(Protocol):
    """The model and data that a worker trains and scores."""

    notices: list[str]  # for the user; it only grows

    def replica(self, outbox: HostArray) -> Replica:
        """It is called once, and may use `outbox` as its own memory on the host."""

    def add_gradient_hook(self, hook: GradientHook) -> None: ...

    def batches(self, lease: Lease, step: int) -> list[Any]: ...

    def cut_step_short(self) -> bool:
        """The loop has been left in mid-step. Returns whether that step was taken all the same."""

    def results(self) -> Iterable[BatchResult]:
        """Those of the batches since the last call. Reading them may wait for a GPU."""

    def load_snapshot(self, state: HostArray) -> None:
        """No other payload comes before the last `score` of this snapshot."""

    def score(self, split: Split, start: int, stop: int) -> Tally: ...


class _Trained(NamedTuple):
    """A lease that a GPU may still be working on."""

    lease: Lease
    results: Iterable[BatchResult]
    host_seconds: float
    data_seconds: float
    unused: int | None


class Worker:
    """For each order, `receive` it, take the `steps` of any lease that it brings, and `answer`.

    A second lease may come before the pull for the first push. The later a pull is applied, the
    more accuracy it costs, so `poll` is asked between steps. The second push waits for that pull,
    or the centre would see the same distance twice.

    Given a way to `send`, it does not wait for a push to leave the GPU either: `answer` returns
    nothing, and the push goes in `send_push`, or between the steps of the next lease.
    """

    def __init__(
        self,
        rank: int,
        learner: Learner,
        strategy: Strategy,
        codec: Float32Codec,
        outbox: HostArray,
    ) -> None:
        self._rank, self._learner, self.replica = rank, learner, learner.replica(outbox)
        self.member = strategy.member(self.replica, codec, outbox)
        if self.member.gradient_hook:
            learner.add_gradient_hook(self.member.gradient_hook)
        self.lease: Lease | None = None  # that it must train on before it answers
        self.awaits_pull = False
        self.poll: Poll = lambda: None
        self.send: Callable[[Answer], None] | None = None
        self._unsent: Reply | _Trained | None = None
        self._leaving: Push | _Trained | None = None  # its payload is being copied to the host
        self._round: Round | None = None
        self._notices_sent = len(learner.notices)
        self._idle_since = time.perf_counter()

    def receive(self, order: Order, payload: HostArray | None) -> None:
        with self._reporting_errors():
            self._unsent = self._obey(order, payload) or self._unsent
        self._began, self._data_seconds = time.perf_counter(), 0.0
        self._steps_begun = 0

    def steps(self) -> Iterator[Step]:
        """The steps of its lease. Every training loop, hpcdl's or a user's, gets them from here."""
        lease = self.lease
        assert lease
        samples = lease.samples
        try:
            for index in range(lease.start, lease.stop):
                has_new_weights = self._between_steps() or index == lease.start
                asked = time.perf_counter()
                batches = self._learner.batches(lease, index)
                self._data_seconds += time.perf_counter() - asked
                self._steps_begun += 1
                yield Step(batches, lease.epoch, lease.progress_at(index), samples, has_new_weights)
                samples += sum(each.samples for each in batches)
            self._end_lease(unused=None)
        except HpcdlError as error:
            self.fail(error)

    def leave(self) -> None:
        """Hands back the rest of its lease, since its loop has been left. That ends the run."""
        assert self.lease
        done = self._steps_begun
        if done and not self._learner.cut_step_short():
            done -= 1
        self._end_lease(unused=self.lease.stop - self.lease.start - done)

    def fail(self, error: HpcdlError) -> None:
        """Answers with this error, in place of the work that was ordered."""
        self._unsent = Failed.of(error, self._rank, f"rank {self._rank}: ")
        self.lease = self._round = None

    def answer(self) -> Answer | None:
        if self._round:
            with self._reporting_errors():
                return self._end_round(self._round)
        self.send_push()
        if self.awaits_pull or not self._unsent:
            return None
        reply, self._unsent = self._unsent, None
        if not isinstance(reply, Push | _Trained):
            return Answer(reply)
        self.awaits_pull, self._leaving = True, reply
        self.replica.download()
        return None if self.send else self._take_push()

    @property
    def is_downloading(self) -> bool:
        return self._leaving is not None and not self.replica.is_downloaded()

    def send_push(self) -> None:
        """Sends a push that `answer` has left, once it is on the host."""
        if self._leaving and self.send:
            self.send(self._take_push())

    def _obey(self, order: Order, payload: HostArray | None) -> Reply | None:
        match order:
            case Start():
                assert payload is not None
                self.member.start(payload)
                self.awaits_pull, self._idle_since = False, time.perf_counter()
                return Ready(self._rank)
            case Revoke():
                return Awake(self._rank)
            case Lease():
                self.lease = order
            case Round():
                assert payload is not None
                self.member.begin_round(payload)
                self._round, self.lease = order, order.leases.get(self._rank)
            case Pull():
                self.awaits_pull = False
                if payload is not None:
                    self.member.pull(payload)
            case Snapshot():
                assert payload is not None
                self._learner.load_snapshot(payload)
                return Ready(self._rank) if order.broadcast else None
            case Score():
                return self._score(order)
        return None

    def _score(self, order: Score) -> Scored:
        began = time.perf_counter()
        counts, examples, sums, ranking = self._learner.score(order.split, order.start, order.stop)
        self._idle_since = time.perf_counter()
        seconds, notices = self._idle_since - began, self._new_notices()
        return Scored(self._rank, counts.tobytes(), examples, seconds, notices, sums, ranking)

    def _between_steps(self) -> bool:
        """Returns whether a pull has changed the state."""
        if not self.is_downloading:
            self.send_push()
        pull = self.poll() if self.awaits_pull and not self._leaving else None
        if pull:
            self._obey(*pull)
        return pull is not None

    def _end_lease(self, unused: int | None) -> None:
        lease = self.lease
        assert lease
        self.lease, results = None, self._learner.results()
        seconds = time.perf_counter() - self._began
        trained = _Trained(lease, results, seconds, self._data_seconds, unused)
        self._unsent = trained if self.send and not self._round else self._report(trained)

    def _take_push(self) -> Answer:
        leaving, self._leaving = self._leaving, None
        reply = self._report(leaving) if isinstance(leaving, _Trained) else leaving
        assert reply
        payload = self.member.push()
        if isinstance(reply, Failed):
            self.awaits_pull = False
            return Answer(reply)
        return Answer(reply, payload)

    def _end_round(self, order: Round) -> Answer:
        """A worker that had no lease in the round still makes its move."""
        reply, self._unsent, self._round = self._unsent or Ready(self._rank), None, None
        assert not isinstance(reply, _Trained)
        lease = order.leases.get(self._rank)
        share = self.member.end_round(bool(lease), self._rank == min(order.leases, default=None))
        if lease and isinstance(reply, Push) and not math.isfinite(share.sum()):
            # The server sees only the sum, and could not tell whose fault it is.
            reply = diverged(self._rank, lease.last_step, "a weight", reply.rate)
        return Answer(reply, share)

    def _report(self, trained: _Trained) -> Push | Failed:
        results = list(trained.results)
        for index, result in enumerate(results):
            if result.loss is not None and not math.isfinite(result.loss):
                return diverged(self._rank, trained.lease.step + index, "the loss", result.rate)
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
