"""An optimiser for the centre, in place of the elastic.

The centre takes its members' mean change as a gradient for Nesterov's SGD, and they restart from
it. This is the form in which no worker waits for another.
"""

from dataclasses import dataclass
from typing import ClassVar

from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.pushes import AsyncCentre, AsyncStrategy, Node
from hpcdl.native.backends.base import HostArray
from hpcdl.native.backends.reference.exchanges import OuterStep

# The share of the centre's move during a lease that the lease is taken to repeat.
REPEATED = 1 / 3


@dataclass(frozen=True, kw_only=True)
class Outer(AsyncStrategy):
    keeps_copies: ClassVar[bool] = True

    lr: float = 1.0
    momentum: float = 0.0

    def centre(self, state: HostArray, codec: Float32Codec, members: int) -> AsyncCentre:
        return NesterovCentre(state, codec, members, self.lr, self.momentum)

    def node(self, workers: int, codec: Float32Codec, outbox: HostArray) -> Node:
        """Only the server has momentum. A node's centre adds up its workers' mean change."""
        return Node(NesterovCentre(outbox, codec.uncompressed(), workers), codec, outbox)

    def describe(self, workers: int) -> str:
        return f"outer rate {self.lr:.3g} and momentum {self.momentum:.3g}"


class NesterovCentre(AsyncCentre):
    def __init__(
        self,
        state: HostArray,
        codec: Float32Codec,
        members: int,
        rate: float = 1.0,
        momentum: float = 0.0,
    ) -> None:
        super().__init__(state, codec, members)
        self._rate, self._momentum, self._keeps_bases = rate, momentum, True
        # A running mean of the steps, where SGD keeps a sum.
        self.velocity = codec.ops.zeros((codec.split,)) if momentum else None
        self._velocity_rate = rate * momentum / (1 - momentum)

    def _exchange(self, parameters: HostArray, payload: HostArray, base: HostArray) -> None:
        """Each push makes its share of a round's step at once, so that no worker waits.

        A push is then a round old, which would make the momentum overshoot. So it is reduced by
        some of what the centre has done meanwhile. And since the others are in mid-lease, the
        member restarts ahead of the centre, by half of its own change.
        """
        share = 1 / self.members
        rates = share * self._rate, share * self._velocity_rate
        step = OuterStep(*rates, 1 - self._momentum**share, REPEATED, kept=(1 - share) / 2)
        self._codec.outer_step(parameters, self.velocity, payload, base, step)
