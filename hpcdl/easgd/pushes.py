"""What the asynchronous strategies share: a member pushes its state, and is sent a pull.

In hierarchical mode a node's leader runs a `Node` between its workers and the server.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from hpcdl.easgd.compression import NO_BASE, Float32Codec
from hpcdl.easgd.strategy import Centre, Member, Replica, Strategy
from hpcdl.native.backends.base import HostArray


class AsyncCentre(Centre, ABC):
    """It answers each push at once."""

    def __init__(self, state: HostArray, codec: Float32Codec, members: int) -> None:
        super().__init__(state, codec, members)
        self._keeps_bases = codec.sends_changes
        self._bases: dict[int, HostArray] = {}  # each member's parameters after its last pull
        self._pushes = 0

    @abstractmethod
    def _exchange(self, parameters: HostArray, payload: HostArray, base: HostArray) -> None:
        """Moves the parameters for one push, and leaves in it what the member must subtract."""

    @property
    def copies(self) -> bool:
        """Whether it just takes over what is pushed, so that there is nothing to pull."""
        return False

    def start(self, members: Iterable[int]) -> None:
        for member in members if self._keeps_bases else ():
            self._bases[member] = self._ops.zeros((self._split,))
            self._bases[member][...] = self.state[: self._split]

    def absorb_push(self, payload: HostArray, member: int = 0) -> bool:
        """Leaves the pull in `payload`, unless the centre `copies`. False if it was not finite."""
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


class AsyncMember(Member):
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


class Node:
    """A leader's part: a centre for its workers, which it pushes as a worker pushes its state."""

    def __init__(self, centre: AsyncCentre, codec: Float32Codec, outbox: HostArray) -> None:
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
class AsyncStrategy(Strategy):
    keeps_copies: ClassVar[bool] = False  # whether the server keeps each member's parameters

    alpha: float = 1.0

    @abstractmethod
    def centre(self, state: HostArray, codec: Float32Codec, members: int) -> AsyncCentre: ...

    def member(self, replica: Replica, codec: Float32Codec, outbox: HostArray) -> AsyncMember:
        member = AsyncMember(replica, codec, outbox)
        member.alpha = self.alpha
        return member

    @abstractmethod
    def node(self, workers: int, codec: Float32Codec, outbox: HostArray) -> Node:
        """`codec` is for the link to the server. Within a node nothing is compressed."""
