"""A worker: an order goes in, and the reply comes out. A tester only scores."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from hpcdl.backends.base import Array, Backend, HostArray
from hpcdl.easgd.actions import Answer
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
from hpcdl.easgd.precision import Full
from hpcdl.errors import HpcdlError

DISTANCE_EVERY = 16  # exchanges; measuring it costs a pass over the parameters

Poll: TypeAlias = Callable[[], tuple[Order, HostArray | None] | None]  # a pull, if it has come


class Step(NamedTuple):
    samples: int
    loss: float
    rate: float
    data_seconds: float = 0.0


class Learner(Protocol):
    """The model and data that a worker trains and scores."""

    ops: Backend
    state: Array  # the parameters, then running statistics
    parameter_size: int

    def train(self, lease: Lease, between_steps: Callable[[], None]) -> list[Step]: ...

    def load_snapshot(self, state: Array) -> None: ...

    def score(self, split: Split, start: int, stop: int) -> tuple[HostArray, Examples]: ...


class Worker:
    """It may train on a second lease before the pull for its first push has come.

    The later a pull is applied, the more accuracy it costs, so `poll` is asked between steps. The
    second push waits for that pull, or the centre would see the same distance twice.
    """

    def __init__(
        self, rank: int, learner: Learner, alpha: float, wire: Full, outbox: HostArray
    ) -> None:
        self._rank, self._learner, self._alpha = rank, learner, alpha
        self._ops, self._split = learner.ops, learner.parameter_size
        self._wire, self._outbox = wire, outbox
        self._state = self._ops.mirror(learner.state)
        self._payload = self._ops.zeros(learner.state.shape)
        self._payload_mirror = self._ops.mirror(self._payload)
        self.inbox = self._payload_mirror.host  # a payload that is received here needs no copy
        self.awaits_pull = False
        self.poll: Poll = lambda: None
        self._unsent: Reply | None = None
        self._moves = 0
        self._distance: float | None = None
        self._idle_since = time.perf_counter()

    def handle(self, order: Order, payload: HostArray | None = None) -> Answer | None:
        with np.errstate(all="ignore"):  # NaN is reported once, with its step, not warned of
            try:
                if isinstance(order, Round):
                    return self._round(order.leases.get(self._rank), self._on_device(payload))
                self._unsent = self._obey(order, payload) or self._unsent
            except HpcdlError as error:
                self._unsent = Failed(self._rank, f"rank {self._rank}: {error}", error.exit_status)
        if self.awaits_pull or not self._unsent:
            return None
        reply, self._unsent = self._unsent, None
        if not isinstance(reply, Push):
            return Answer(reply)
        self.awaits_pull = True
        return Answer(reply, self._wire.pack(self._state.read(), self._outbox))

    def _obey(self, order: Order, payload: HostArray | None) -> Reply | None:
        learner, split = self._learner, self._split
        match order:
            case Start():
                self._ops.copy(learner.state, self._on_device(payload))
                self.awaits_pull, self._idle_since = False, time.perf_counter()
                return Ready(self._rank)
            case Lease():
                return self._train(order)
            case Pull():
                self.awaits_pull = False
                if payload is not None:
                    move = self._on_device(self._wire.unpack(payload))
                    self._ops.add(learner.state[:split], move[:split], -1.0)
                    self._note_distance(self.inbox)
            case Snapshot():
                learner.load_snapshot(self._on_device(payload))
                return Ready(self._rank) if order.broadcast else None
            case Score():
                began = time.perf_counter()
                tally, examples = learner.score(order.split, order.start, order.stop)
                self._idle_since = time.perf_counter()
                return Scored(self._rank, tally.tobytes(), examples, self._idle_since - began)
        return None

    def _on_device(self, payload: HostArray | None) -> Array:
        assert payload is not None
        self._payload_mirror.write(payload)
        return self._payload

    def _note_distance(self, move: HostArray) -> None:
        if self._moves % DISTANCE_EVERY == 0:
            self._distance = float(np.linalg.norm(move[: self._split])) / self._alpha
        self._moves += 1

    def _take_early_pull(self) -> None:
        if self.awaits_pull and (pull := self.poll()):
            self._obey(*pull)

    def _train(self, lease: Lease) -> Push | Failed:
        began = time.perf_counter()
        steps = self._learner.train(lease, self._take_early_pull)
        for index, step in enumerate(steps):
            if not math.isfinite(step.loss):
                return diverged(self._rank, lease.step + index, "the loss", step.rate)
        samples = sum(step.samples for step in steps)
        loss = sum(step.loss * step.samples for step in steps) / samples
        data = sum(step.data_seconds for step in steps)
        idle, self._idle_since = began - self._idle_since, time.perf_counter()
        compute = self._idle_since - began - data
        return Push(self._rank, samples, loss, steps[-1].rate, compute, data, self._distance, idle)

    def _round(self, lease: Lease | None, centre: Array) -> Answer:
        """Steps first, then moves towards the centre. A worker with no lease only moves."""
        state, split = self._learner.state, self._split
        reply = self._train(lease) if lease else Ready(self._rank)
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
