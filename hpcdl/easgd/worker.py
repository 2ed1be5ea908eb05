"""Every rank but 0: an order goes in, and the reply comes out. A tester only scores."""

import math
import time
from typing import NamedTuple, Protocol

import numpy as np

from hpcdl.backends.base import Array, Backend, HostArray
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

    def train(self, lease: Lease) -> list[Step]: ...

    def load_snapshot(self, state: Array) -> None: ...

    def score(self, split: Split, start: int, stop: int) -> tuple[HostArray, Examples]: ...


class Answer(NamedTuple):
    reply: Reply
    payload: HostArray | None = None


class Worker:
    def __init__(self, rank: int, learner: Learner, alpha: float) -> None:
        self._rank, self._learner, self._alpha = rank, learner, alpha
        self._ops, self._split = learner.ops, learner.parameter_size
        self._state = self._ops.mirror(learner.state)
        self._payload = self._ops.zeros(learner.state.shape)
        self._payload_mirror = self._ops.mirror(self._payload)
        self.inbox = self._payload_mirror.host
        self._moves = 0
        self._distance: float | None = None

    def handle(self, order: Order) -> Answer | None:
        try:
            with np.errstate(all="ignore"):  # NaN is reported once, with its step, not warned of
                return self._obey(order)
        except HpcdlError as error:
            return Answer(Failed(self._rank, f"rank {self._rank}: {error}", error.exit_status))

    def _obey(self, order: Order) -> Answer | None:
        learner, split = self._learner, self._split
        match order:
            case Start():
                self._ops.copy(learner.state, self._received())
                return Answer(Ready(self._rank))
            case Lease():
                reply = self._train(order)
                return Answer(reply, self._state.read() if isinstance(reply, Push) else None)
            case Pull():
                self._ops.add(learner.state[:split], self._received()[:split], -1.0)
                self._note_distance(self.inbox)
            case Round():
                return self._round(order.leases.get(self._rank))
            case Snapshot():
                learner.load_snapshot(self._received())
                return Answer(Ready(self._rank)) if order.broadcast else None
            case Score():
                began = time.perf_counter()
                tally, examples = learner.score(order.split, order.start, order.stop)
                seconds = time.perf_counter() - began
                return Answer(Scored(self._rank, tally.tobytes(), examples, seconds))
        return None

    def _received(self) -> Array:
        self._payload_mirror.upload()
        self._payload_mirror.wait()  # the next message may overwrite the inbox
        return self._payload

    def _note_distance(self, move: HostArray) -> None:
        if self._moves % DISTANCE_EVERY == 0:
            self._distance = float(np.linalg.norm(move[: self._split])) / self._alpha
        self._moves += 1

    def _train(self, lease: Lease) -> Push | Failed:
        began = time.perf_counter()
        steps = self._learner.train(lease)
        for index, step in enumerate(steps):
            if not math.isfinite(step.loss):
                return diverged(self._rank, lease.step + index, "the loss", step.rate)
        samples = sum(step.samples for step in steps)
        loss = sum(step.loss * step.samples for step in steps) / samples
        data = sum(step.data_seconds for step in steps)
        compute = time.perf_counter() - began - data
        return Push(self._rank, samples, loss, steps[-1].rate, compute, data, self._distance)

    def _round(self, lease: Lease | None) -> Answer:
        """Steps first, then moves towards the centre. A worker with no lease only moves."""
        centre, state, split = self._received(), self._learner.state, self._split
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
