"""A worker: an order goes in, and the reply comes out. A tester only scores."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from hpcdl.backends.base import Array, Backend, HostArray
from hpcdl.easgd.actions import Answer
from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.messages import (
    Examples,
    Failed,
    Lease,
    Order,
    Pull,
    Push,
    Ready,
    Reply,
    Round,
    Score,
    Scored,
    Snapshot,
    Split,
    Start,
    diverged,
)
from hpcdl.errors import HpcdlError

DISTANCE_EVERY = 16  # exchanges; measuring it costs a pass over the parameters

Poll: TypeAlias = Callable[[], tuple[Order, HostArray | None] | None]  # a pull, if it has come


class Step(NamedTuple):
    samples: int
    loss: float
    rate: float
    data_seconds: float = 0.0
    gpu_seconds: float = 0.0


class _Queued(NamedTuple):
    """A lease that a GPU may still be working on."""

    lease: Lease
    steps: Iterable[Step]
    host_seconds: float


class Learner(Protocol):
    """The model and data that a worker trains and scores."""

    ops: Backend
    state: Array  # the parameters, then running statistics
    parameter_size: int

    def train(self, lease: Lease, between_steps: Callable[[], bool]) -> Iterable[Step]:
        """`between_steps` tells if it changed the state. Reading the steps waits for them."""

    def load_snapshot(self, state: Array) -> None: ...

    def score(self, split: Split, start: int, stop: int) -> tuple[HostArray, Examples]: ...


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
        self._ops, self._split = learner.ops, learner.parameter_size
        self._codec, self._outbox = codec, outbox
        self._state = self._ops.transfer(learner.state)
        self._payload = self._ops.zeros(learner.state.shape)
        self._payload_mirror = self._ops.transfer(self._payload)
        self.inbox = self._payload_mirror.host  # a payload that is received here needs no copy
        self.is_on_gpu = self._ops.device == "cuda"
        self.awaits_pull = False
        self.poll: Poll = lambda: None
        self.send: Callable[[Answer], None] | None = None
        self._unsent: Reply | _Queued | None = None
        self._leaving: Push | _Queued | None = None
        self._lease: Lease | None = None
        self._centre: Array | None = None  # during a synchronous round
        self._notices_sent = len(self._ops.notices)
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

    def trained(self, lease: Lease, steps: Iterable[Step]) -> None:
        queued = _Queued(lease, steps if self.send else [*steps], time.perf_counter() - self._began)
        self._unsent = queued if self.send and self._centre is None else self._report(queued)

    def answer(self) -> Answer | None:
        if self._centre is not None:
            with self._reporting_errors():
                return self._end_round(self._centre)
        self.send_push()
        if self.awaits_pull or not self._unsent:
            return None
        reply, self._unsent = self._unsent, None
        if not isinstance(reply, Push | _Queued):
            return Answer(reply)
        self.awaits_pull, self._leaving = True, reply
        self._state.download()
        return None if self.send else self._take_push()

    @property
    def is_downloading(self) -> bool:
        return self._leaving is not None and not self._state.is_done()

    def send_push(self) -> None:
        """Sends a push that `answer` has left, once it is on the host."""
        if self._leaving and self.send:
            self.send(self._take_push())

    def _take_push(self) -> Answer:
        leaving, self._leaving = self._leaving, None
        reply = self._report(leaving) if isinstance(leaving, _Queued) else leaving
        assert reply
        self._state.wait()
        if isinstance(reply, Failed):
            self.awaits_pull = False
            return Answer(reply)
        return Answer(reply, self._codec.pack(self._state.host, self._outbox))

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):  # NaN is reported once, with its step, not warned of
                yield
        except HpcdlError as error:
            self._unsent = Failed(self._rank, f"rank {self._rank}: {error}", error.exit_status)
            self._centre = None

    def _obey(self, order: Order, payload: HostArray | None) -> Reply | None:
        learner, split = self._learner, self._split
        match order:
            case Start():
                self._ops.copy(learner.state, self._on_device(payload))
                self.awaits_pull, self._idle_since = False, time.perf_counter()
                return Ready(self._rank)
            case Lease():
                self._lease = order
            case Round():
                self._centre, self._lease = self._on_device(payload), order.leases.get(self._rank)
            case Pull():
                self.awaits_pull = False
                if payload is not None:
                    pull = self._codec.unpack(payload)
                    move = self._on_device(pull) if self.is_on_gpu else pull
                    self._ops.add(learner.state[:split], move[:split], -1.0)
                    self._note_distance(pull)
            case Snapshot():
                learner.load_snapshot(self._on_device(payload))
                return Ready(self._rank) if order.broadcast else None
            case Score():
                began = time.perf_counter()
                tally, examples = learner.score(order.split, order.start, order.stop)
                self._idle_since = time.perf_counter()
                seconds = self._idle_since - began
                return Scored(self._rank, tally.tobytes(), examples, seconds, self._new_notices())
        return None

    def _on_device(self, payload: HostArray | None) -> Array:
        assert payload is not None
        self._payload_mirror.write(payload)
        return self._payload

    def _note_distance(self, move: HostArray) -> None:
        if self._moves % DISTANCE_EVERY == 0:
            self._distance = float(np.linalg.norm(move[: self._split])) / self._alpha
        self._moves += 1

    def _report(self, queued: _Queued) -> Push | Failed:
        steps = list(queued.steps)
        for index, step in enumerate(steps):
            if not math.isfinite(step.loss):
                return diverged(self._rank, queued.lease.step + index, "the loss", step.rate)
        samples = sum(step.samples for step in steps)
        loss = sum(step.loss * step.samples for step in steps) / samples
        data, gpu = sum(s.data_seconds for s in steps), sum(s.gpu_seconds for s in steps)
        busy, now = max(queued.host_seconds, gpu), time.perf_counter()
        idle, self._idle_since = max(now - self._idle_since - busy, 0), now
        times = busy - data, data, self._distance, idle, gpu
        return Push(self._rank, samples, loss, steps[-1].rate, *times, self._new_notices())

    def _new_notices(self) -> tuple[str, ...]:
        first, self._notices_sent = self._notices_sent, len(self._ops.notices)
        return tuple(self._ops.notices[first:])

    def _end_round(self, centre: Array) -> Answer:
        """After its steps it moves towards the centre. A worker with no lease only moves."""
        state, split, lease = self._learner.state, self._split, self._lease
        reply, self._unsent, self._centre = self._unsent or Ready(self._rank), None, None
        assert not isinstance(reply, _Queued)
        self._ops.elastic_move(state[:split], centre[:split], self._alpha)
        if split < state.size:
            self._ops.copy(centre[split:], state[split:])
        share = self._payload_mirror.read()
        self._note_distance(share)
        if lease is None:
            share[split:] = 0
        elif isinstance(reply, Push) and not math.isfinite(share.sum()):
            # The server sees only the sum, and could not tell whose fault it is.
            reply = diverged(self._rank, lease.last_step, "a weight", reply.rate)
        return Answer(reply, share)
