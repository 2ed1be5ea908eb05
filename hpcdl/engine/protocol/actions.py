"""What server, leaders and workers tell their callers to do, and to report."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from hpcdl.engine.protocol.messages import Order, Push, Relayed, Reply
from hpcdl.engine.protocol.scoring import Evaluated
from hpcdl.native.backends.base import HostArray


class Answer(NamedTuple):
    """To the rank that gave the order."""

    reply: Reply | Relayed
    payload: HostArray | None = None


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
class LeaveTree:
    """It has a gap, so these workers must give up any broadcast."""

    ranks: list[int]


@dataclass(frozen=True)
class Committed:
    push: Push
    epochs: float  # the run's totals, with this push
    samples: int
    seconds: float


@dataclass(frozen=True)
class Lost:
    rank: int
    how: str


@dataclass(frozen=True)
class Returned:
    rank: int


Report: TypeAlias = Committed | Evaluated | Lost | Returned
Action: TypeAlias = Send | Broadcast | LeaveTree | Report
