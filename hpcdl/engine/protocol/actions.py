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
    order: Order | Reply
    payload: HostArray | None = None


@dataclass(frozen=True)
class Broadcast:
    """Down the tree, to every worker."""

    order: Order
    payload: HostArray


class Committed(NamedTuple):
    push: Push
    epochs: float  # the run's totals, with this push
    samples: int
    seconds: float
    steps: int


@dataclass(frozen=True)
class Lost:
    rank: int
    how: str


@dataclass(frozen=True)
class Returned:
    rank: int


@dataclass(frozen=True)
class Late:
    rank: int


Report: TypeAlias = Committed | Evaluated | Lost | Returned | Late
Action: TypeAlias = Send | Broadcast | Report
