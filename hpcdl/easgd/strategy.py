"""What every exchange strategy consists of.

A strategy has a half on the server, `Centre`, and a half on each worker, `Member`. In hierarchical
mode a node's leader runs a `Node` between them. They only do arithmetic on payloads, which are
vectors laid out as `StateLayout` describes. The engine decides when, and carries the payloads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeAlias

import numpy as np

from hpcdl.easgd.compression import NO_BASE, Float32Codec
from hpcdl.native.backends.base import Array, HostArray

DISTANCE_EVERY = 16  # exchanges; measuring it costs a pass over the parameters

# It gets a step's gradients on their device, and may change them in place.
GradientHook: TypeAlias = Callable[[Sequence[Array]], None]


class Replica(Protocol):
    """A worker's copy of the state. Host arrays are free again once a call returns."""

    inbox: HostArray  # a payload that is received here needs no copy
    is_on_gpu: bool

    def load(self, state: HostArray) -> None: ...

    def subtract(self, move: HostArray) -> None:
        """Subtracts `move` from the parameters."""

    def move_towards(self, centre: HostArray, alpha: float) -> HostArray:
        """Returns the parameters' move, followed by the rest of the state."""

    def download(self) -> None:
        """Begins to copy the state, as it is after all queued steps, to the host."""

    def is_downloaded(self) -> bool: ...

    def downloaded(self) -> HostArray:
        """Waits for that copy, and returns it."""


class Centre(ABC):
    """The server's half. Its members are the ranks that push to it.

    A payload that is not finite never touches it: both `absorb` methods then return False.
    """

    velocity: HostArray | None = None  # any state beside the weights, which checkpoints keep

    def __init__(self, state: HostArray, codec: Float32Codec, members: int) -> None:
        self._ops, self._split, self._codec = codec.ops, codec.split, codec
        self.members = members  # that are live
        self.state: HostArray = self._ops.zeros(state.shape)
        self.state[...] = state
        self._keeps_bases = codec.sends_changes
        self._bases: dict[int, HostArray] = {}  # each member's parameters after its last pull
        self._outbox: HostArray | None = None
        self._pushes = 0

    @abstractmethod
    def _exchange(self, parameters: HostArray, payload: HostArray, base: HostArray) -> None:
        """Moves the parameters for one push, and leaves in it what the member must subtract."""

    @abstractmethod
    def _end_round(self, parameters: HostArray, moves: HostArray) -> None:
        """Moves the parameters, given the sum of the workers' moves towards them."""

    @property
    def copies(self) -> bool:
        """Whether it just takes over what is pushed, so that there is nothing to pull."""
        return False

    def start(self, members: Iterable[int]) -> None:
        """Notes that these members are sent the state, to train from it."""
        for member in members if self._keeps_bases else ():
            self._bases[member] = self._ops.zeros((self._split,))
            self._bases[member][...] = self.state[: self._split]

    def absorb_push(self, payload: HostArray, member: int = 0) -> bool:
        """Leaves the member's pull in `payload`, unless the centre `copies` it."""
        codec, state = self._codec, self.state
        if not codec.is_finite(payload):
            return False
        self._pushes += 1
        base, rest = self._bases.get(member, NO_BASE), codec.rest(payload)
        if self.copies:
            codec.read_push(payload, base, into=state[: self._split])
            self.skip_push(payload, member)
            state[self._split :] = rest
            return True
        self._exchange(state[: self._split], payload, base)
        statistics = state[self._split : codec.averaged]
        statistics += 1 / min(self._pushes, self.members) * (rest[: len(statistics)] - statistics)
        state[codec.averaged :] = rest[len(statistics) :]
        return True

    def skip_push(self, payload: HostArray, member: int) -> None:
        """Notes a push that gets no pull, since the member's next one may be a change from it."""
        if (base := self._bases.get(member)) is not None:
            self._codec.read_push(payload, base, into=base)

    def start_rounds(self) -> None:
        if self._codec.sends_changes:
            self._codec.start(self.state)
            self._outbox = self._ops.zeros((self._codec.payload_size,))

    def round_payload(self) -> HostArray:
        return self.state if self._outbox is None else self._codec.pack(self.state, self._outbox)

    def absorb_round(self, total: HostArray, trained: int) -> bool:
        """`total` sums all moves, `trained` workers' statistics, and one worker's exact tensors."""
        if not self._ops.all_finite(total):
            return False
        self._end_round(self.state[: self._split], total[: self._split])
        self.state[self._split :] = total[self._split :]
        self.state[self._split : self._codec.averaged] /= trained
        return True


class Member:
    """A worker's half. At an exchange it gives up the share `alpha` of its distance."""

    # If set, it is called between each backward pass and the optimiser's step.
    gradient_hook: GradientHook | None = None

    def __init__(
        self, replica: Replica, codec: Float32Codec, outbox: HostArray, alpha: float
    ) -> None:
        self.replica, self.codec, self._outbox, self._alpha = replica, codec, outbox, alpha
        self.distance: float | None = None  # from the centre, when it was last measured
        self._moves = 0

    def start(self, state: HostArray) -> None:
        self.codec.start(state)
        self.replica.load(state)

    def push(self) -> HostArray:
        """The payload. The replica's download must have begun."""
        return self.codec.pack(self.replica.downloaded(), self._outbox)

    def pull(self, payload: HostArray) -> None:
        move = self.codec.unpack(payload, self.replica.inbox)
        self._note_distance(move)
        self.replica.subtract(move)

    def begin_round(self, payload: HostArray) -> None:
        self._centre = self.codec.follow(payload, self.replica.inbox)

    def end_round(self, has_trained: bool, is_first: bool) -> HostArray:
        """Moves towards the centre, and returns this worker's share of the round's sum."""
        share = self.replica.move_towards(self._centre, self._alpha)
        self._note_distance(share)
        if not has_trained:
            share[self.codec.split :] = 0
        elif not is_first:
            share[self.codec.averaged :] = 0
        return share

    def _note_distance(self, move: HostArray) -> None:
        if self._moves % DISTANCE_EVERY == 0:
            self.distance = float(np.linalg.norm(move[: self.codec.split])) / self._alpha
        self._moves += 1


class Node:
    """A leader's part: a centre for its workers, which it pushes as a worker pushes its state."""

    def __init__(self, centre: Centre, codec: Float32Codec, outbox: HostArray) -> None:
        self.centre, self._codec, self._outbox = centre, codec, outbox
        self._workers: set[int] = set()

    def start(self, state: HostArray, workers: Iterable[int]) -> None:
        self.centre.state[...] = state
        self._codec.start(self.centre.state)
        for worker in workers:
            self.add_worker(worker)

    def add_worker(self, worker: int) -> None:
        """Notes that it is sent the node's centre, to train from it."""
        self._workers.add(worker)
        self.centre.members = len(self._workers)
        self.centre.start([worker])

    def remove_worker(self, worker: int) -> None:
        self._workers.discard(worker)
        self.centre.members = len(self._workers)

    def exchange(self, worker: int, payload: HostArray) -> bool:
        """Leaves the worker's pull in `payload`. It returns False if that was not finite."""
        return self.centre.absorb_push(payload, worker)

    def push(self) -> HostArray:
        return self._codec.pack(self.centre.state, self._outbox)

    def pull(self, payload: HostArray) -> None:
        self._move(self._codec.unpack(payload, self._outbox)[: self._codec.split])

    def _move(self, move: HostArray) -> None:
        self._codec.ops.add(self.centre.state[: self._codec.split], move, -1.0)


@dataclass(frozen=True, kw_only=True)
class Strategy(ABC):
    """Makes the halves that belong together, each on the rank that runs it."""

    keeps_copies: ClassVar[bool] = False  # whether the server keeps each member's parameters

    in_rounds: bool = False  # all workers exchange together, over the tree
    alpha: float = 1.0

    @abstractmethod
    def centre(self, state: HostArray, codec: Float32Codec, members: int) -> Centre: ...

    def member(self, replica: Replica, codec: Float32Codec, outbox: HostArray) -> Member:
        return Member(replica, codec, outbox, self.alpha)

    @abstractmethod
    def node(self, workers: int, codec: Float32Codec, outbox: HostArray) -> Node:
        """`codec` is for the link to the server. Within a node nothing is compressed."""

    @abstractmethod
    def describe(self) -> str:
        """Its settings, for the run's first lines."""
