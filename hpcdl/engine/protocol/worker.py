"""A worker: an order goes in, and the reply comes out. A tester only scores."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.replica import Replica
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

DISTANCE_EVERY = 16  # exchanges; measuring it costs a pass over the parameters

Poll: TypeAlias = Callable[[], tuple[Order, HostArray | None] | None]  # a pull, if it has come


class Step(NamedTuple):
    samples: int
    loss: float | None
    rate: float
    data_seconds: float = 0.0
    gpu_seconds: float = 0.0
    logged: Mapping[str, float] = {}
    skipped: int = 0  # samples


class Tally(NamedTuple):
    """Of one piece of a dataset."""

    counts: HostArray
    examples: Examples
    sums: Sums = {}  # noqa: RUF012
    ranking: bytes = b""


class _Queued(NamedTuple):
    """A lease that a GPU may still be working on."""

    lease: Lease
    steps: Iterable[Step]
    host_seconds: float
    unused: int | None


class Learner(Protocol):
    """The model and data that a worker trains and scores."""

    notices: list[str]  # for the user; it only grows

    def replica(self, outbox: HostArray) -> Replica:
        """Called once. It may use `outbox` as its own room on the host."""

    def train(self, lease: Lease, between_steps: Callable[[], bool]) -> Iterable[Step]:
        """`between_steps` tells if it changed the state. Reading the steps waits for them."""

    def load_snapshot(self, state: HostArray) -> None:
        """No other payload comes before the last `score` of this snapshot."""

    def score(self, split: Split, start: int, stop: int) -> Tally: ...


class Worker:
    """For each order: `receive` it, train on the lease that this may return, and `answer`.

    It may get a second lease before the pull for its first push has come. The later a pull is
    applied, the more accuracy it costs, so `poll` is asked between steps. The second push waits
    for that pull, or the centre would see the same distance twice.

    Given a way to `send`, it does not wait for a push to leave the GPU either: `answer` returns
    nothing, and the push goes in `send_push`, or between the steps of the next lease.
    """

    def __init__(
        self, rank: int, learner: Learner, alpha: float, codec: Float32Codec, outbox: HostArray
    ) -> None:
        self._rank, self._learner, self._alpha = rank, learner, alpha
        self.codec, self._split, self._outbox = codec, codec.split, outbox
        self._replica = learner.replica(outbox)
        self.inbox, self.is_on_gpu = self._replica.inbox, self._replica.is_on_gpu
        self.awaits_pull = False
        self.poll: Poll = lambda: None
        self.send: Callable[[Answer], None] | None = None
        self._unsent: Reply | _Queued | None = None
        self._leaving: Push | _Queued | None = None
        self._lease: Lease | None = None
        self._round: tuple[Round, HostArray] | None = None  # under way, with its centre
        self._notices_sent = len(learner.notices)
        self._moves = 0
        self._distance: float | None = None
        self._idle_since = time.perf_counter()

    def handle(self, order: Order, payload: HostArray | None = None) -> Answer | None:
        if lease := self.receive(order, payload):
            self.train(lease)
        return self.answer()

    def receive(self, order: Order, payload: HostArray | None) -> Lease | None:
        self._lease = None
        with self._reporting_errors():
            self._unsent = self._obey(order, payload) or self._unsent
        self._began = time.perf_counter()
        return self._lease

    def train(self, lease: Lease) -> None:
        """With the learner. Another loop can itself call `between_steps`, and then `trained`."""
        with self._reporting_errors():
            self.trained(lease, self._learner.train(lease, self.between_steps))

    def between_steps(self) -> bool:
        """True if a pull has changed the state."""
        if not self.is_downloading:
            self.send_push()
        pull = self.poll() if self.awaits_pull and not self._leaving else None
        if pull:
            self._obey(*pull)
        return pull is not None

    def trained(self, lease: Lease, steps: Iterable[Step], unused: int | None = None) -> None:
        """`unused` ends the run early, and is how many batches were left of the lease."""
        seconds = time.perf_counter() - self._began
        queued = _Queued(lease, steps if self.send else [*steps], seconds, unused)
        self._unsent = queued if self.send and not self._round else self._report(queued)

    def fail(self, error: HpcdlError) -> None:
        """In place of `trained`."""
        self._unsent = Failed.of(error, self._rank, f"rank {self._rank}: ")
        self._round = None

    def answer(self) -> Answer | None:
        if self._round:
            with self._reporting_errors():
                return self._end_round(*self._round)
        self.send_push()
        if self.awaits_pull or not self._unsent:
            return None
        reply, self._unsent = self._unsent, None
        if not isinstance(reply, Push | _Queued):
            return Answer(reply)
        self.awaits_pull, self._leaving = True, reply
        self._replica.download()
        return None if self.send else self._take_push()

    @property
    def is_downloading(self) -> bool:
        return self._leaving is not None and not self._replica.is_downloaded()

    def send_push(self) -> None:
        """Sends a push that `answer` has left, once it is on the host."""
        if self._leaving and self.send:
            self.send(self._take_push())

    def _take_push(self) -> Answer:
        leaving, self._leaving = self._leaving, None
        reply = self._report(leaving) if isinstance(leaving, _Queued) else leaving
        assert reply
        state = self._replica.downloaded()
        if isinstance(reply, Failed):
            self.awaits_pull = False
            return Answer(reply)
        return Answer(reply, self.codec.pack(state, self._outbox))

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):  # NaN is reported once, with its step, not warned of
                yield
        except HpcdlError as error:
            self.fail(error)

    def _obey(self, order: Order, payload: HostArray | None) -> Reply | None:
        match order:
            case Start():
                assert payload is not None
                self.codec.start(payload)
                self._replica.load(payload)
                self.awaits_pull, self._idle_since = False, time.perf_counter()
                return Ready(self._rank)
            case Revoke():
                return Awake(self._rank)
            case Lease():
                self._lease = order
            case Round():
                assert payload is not None
                centre = self.codec.follow(payload, self.inbox)
                if order.restarts:
                    self._replica.load(centre)
                self._round, self._lease = (order, centre), order.leases.get(self._rank)
            case Pull():
                self.awaits_pull = False
                if payload is not None:
                    move = self.codec.unpack(payload, self.inbox)
                    self._note_distance(move)
                    self._replica.subtract(move)
            case Snapshot():
                assert payload is not None
                self._learner.load_snapshot(payload)
                return Ready(self._rank) if order.broadcast else None
            case Score():
                began = time.perf_counter()
                tally = self._learner.score(order.split, order.start, order.stop)
                self._idle_since = time.perf_counter()
                seconds, notices = self._idle_since - began, self._new_notices()
                return Scored(
                    self._rank, tally.counts.tobytes(), tally.examples, seconds, notices, *tally[2:]
                )
        return None

    def _note_distance(self, move: HostArray) -> None:
        if self._moves % DISTANCE_EVERY == 0:
            self._distance = float(np.linalg.norm(move[: self._split])) / self._alpha
        self._moves += 1

    def _report(self, queued: _Queued) -> Push | Failed:
        steps = list(queued.steps)
        for index, step in enumerate(steps):
            if step.loss is not None and not math.isfinite(step.loss):
                return diverged(self._rank, queued.lease.step + index, "the loss", step.rate)
        data, gpu = sum(s.data_seconds for s in steps), sum(s.gpu_seconds for s in steps)
        busy, now = max(queued.host_seconds, gpu), time.perf_counter()
        idle, self._idle_since = max(now - self._idle_since - busy, 0), now
        logged = _means(steps)
        return Push(
            self._rank,
            samples=sum(step.samples for step in steps),
            loss=logged.pop("loss", None),
            rate=steps[-1].rate if steps else 0.0,
            compute_seconds=busy - data,
            data_seconds=data,
            distance=self._distance,
            idle_seconds=idle,
            gpu_seconds=gpu,
            notices=self._new_notices(),
            logged=logged,
            skipped=sum(step.skipped for step in steps),
            unused=queued.unused,
        )

    def _new_notices(self) -> tuple[str, ...]:
        first, self._notices_sent = self._notices_sent, len(self._learner.notices)
        return tuple(self._learner.notices[first:])

    def _end_round(self, order: Round, centre: HostArray) -> Answer:
        """After its steps it moves towards the centre. A worker with no lease only moves."""
        reply, self._unsent, self._round = self._unsent or Ready(self._rank), None, None
        assert not isinstance(reply, _Queued)
        share, lease = self._replica.move_towards(centre, self._alpha), self._lease
        self._note_distance(share)
        if lease is None:
            share[self._split :] = 0
            return Answer(reply, share)
        if self._rank != min(order.leases):
            share[self.codec.averaged :] = 0
        if isinstance(reply, Push) and not math.isfinite(share.sum()):
            # The server sees only the sum, and could not tell whose fault it is.
            reply = diverged(self._rank, lease.last_step, "a weight", reply.rate)
        return Answer(reply, share)


def _means(steps: list[Step]) -> dict[str, float]:
    """Of the loss and all else that was logged, over the samples of the steps that have each."""
    totals, samples = defaultdict[str, float](float), defaultdict[str, int](int)
    for step in steps:
        for name, value in ("loss", step.loss), *step.logged.items():
            if value is not None and step.samples:
                totals[name] += value * step.samples
                samples[name] += step.samples
    return {name: total / samples[name] for name, total in totals.items()}
