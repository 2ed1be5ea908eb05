"""What every exchange strategy consists of.

A strategy has a half on the server, `Centre`, and a half on each worker, `Member`. They do the
arithmetic on payloads, which are vectors laid out as `StateLayout` describes. The engine decides
when, and carries the payloads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.equalising import Equalise
from hpcdl.native.backends.base import HostArray

DISTANCE_EVERY = 16  # exchanges; measuring it costs a pass over the parameters


class Replica(Protocol):
    """A worker's copy of the state. Host arrays are free again once a call returns."""

    inbox: HostArray  # a payload that is received here needs no copy
    is_on_gpu: bool
    equalise: Equalise  # on its own device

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


class Centre:
    """The server's half. A payload that is not finite never touches it."""

    velocity: HostArray | None = None  # any state beside the weights, which checkpoints keep

    def __init__(self, state: HostArray, codec: Float32Codec, members: int) -> None:
        self._ops, self._split, self._codec = codec.ops, codec.split, codec
        self.members = members  # the live ranks that exchange with it
        self.state: HostArray = self._ops.zeros(state.shape)
        self.state[...] = state

    def start(self, members: Iterable[int]) -> None:
        """Notes that these members are sent the state, to train from it."""

    def replace(self, state: HostArray) -> bool:
        """Returns False if that was not finite."""
        if is_finite := self._ops.all_finite(state):
            self.state[...] = state
        return is_finite


class Member(ABC):
    """A worker's half."""

    alpha = 1.0  # the share of its distance from the centre that an exchange takes away

    def __init__(self, replica: Replica, codec: Float32Codec, outbox: HostArray) -> None:
        self.replica, self.codec, self._outbox = replica, codec, outbox
        self.distance: float | None = None  # from the centre, when it was last measured
        self._moves = 0
        # In a group, `replica.load` is a collective, so its ranks must decide on it together.
        self.any_in_group: Callable[[bool], bool] = bool

    @abstractmethod
    def start(self, state: HostArray) -> None:
        """Takes the centre, to train from it."""

    def _note_distance(self, move: HostArray) -> None:
        if self._moves % DISTANCE_EVERY == 0:
            self.distance = float(np.linalg.norm(move[: self.codec.split])) / self.alpha
        self._moves += 1


@dataclass(frozen=True, kw_only=True)
class Strategy(ABC):
    """Makes the halves that belong together, each on the rank that runs it."""

    @abstractmethod
    def centre(self, state: HostArray, codec: Float32Codec, members: int) -> Centre: ...

    @abstractmethod
    def member(self, replica: Replica, codec: Float32Codec, outbox: HostArray) -> Member: ...

    @abstractmethod
    def describe(self, workers: int) -> str:
        """Its settings, for the run's first lines."""
