"""The centre, and the two rules that can move it: the elastic, and an optimiser of its own."""

from collections.abc import Iterable
from typing import Protocol

from hpcdl.config import EasgdSettings, SettingError
from hpcdl.easgd.compression import NO_BASE, Float32Codec
from hpcdl.native.backends.base import HostArray
from hpcdl.native.backends.reference.exchanges import OuterStep

# The share of the centre's move during a lease that the lease is taken to repeat.
REPEATED = 1 / 3


def elastic_strength(settings: EasgdSettings, workers: int) -> float:
    """The alpha to use: the config's, if it is stable, or the mode's default."""
    if settings.mode != "sync":
        return settings.alpha or 0.5
    alpha = settings.alpha or 0.9 / workers
    # A round multiplies the centre's distance from the workers' mean by 1 - (workers + 1) alpha.
    if workers > 1 and (workers + 1) * alpha >= 2:
        raise SettingError(
            "easgd.alpha",
            f"is {alpha}, at which synchronous rounds of {workers} workers diverge. Keep it below "
            f"{2 / (workers + 1):.3g}, or leave it unset for {0.9 / workers:.3g}.",
        )
    return alpha


class OuterOptimizer(Protocol):
    """How the centre's parameters move."""

    velocity: HostArray | None  # all its state, if it has any
    restarts: bool  # whether members start each lease from the centre, or are only pulled to it

    def exchange(
        self, centre: HostArray, payload: HostArray, base: HostArray, members: int
    ) -> None:
        """For one push. Leaves in `payload` what the pusher must subtract."""

    def round(self, centre: HostArray, moves: HostArray, members: int) -> None:
        """For a synchronous round, given the sum of the workers' moves towards the centre."""


class Elastic:
    """EASGD's own rule: the centre makes the opposite of each worker's move."""

    velocity: HostArray | None = None
    restarts = False

    def __init__(self, codec: Float32Codec, alpha: float) -> None:
        self._codec, self._alpha = codec, alpha

    def exchange(
        self, centre: HostArray, payload: HostArray, base: HostArray, members: int
    ) -> None:
        self._codec.elastic_move(centre, payload, self._alpha, base)

    def round(self, centre: HostArray, moves: HostArray, members: int) -> None:
        self._codec.ops.add(centre, moves, -1.0)


class Nesterov:
    """The centre takes the members' mean change as a gradient, and they restart from it.

    In rounds that is DiLoCo. Otherwise each push makes its share of a round's step at once, so no
    one waits. A push is then a round old, which would make the momentum overshoot. So it is
    lessened by some of what the centre has done meanwhile. And as the others are in mid-lease, the
    member restarts ahead of the centre, by half of its own change.
    """

    restarts = True

    def __init__(self, codec: Float32Codec, rate: float = 1.0, momentum: float = 0.0) -> None:
        self._codec, self._rate, self._momentum = codec, rate, momentum
        # A running mean of the steps, where SGD keeps a sum.
        self.velocity: HostArray | None = codec.ops.zeros((codec.split,)) if momentum else None
        self._velocity_rate = rate * momentum / (1 - momentum)

    def exchange(
        self, centre: HostArray, payload: HostArray, base: HostArray, members: int
    ) -> None:
        share = 1 / members
        rates = share * self._rate, share * self._velocity_rate
        how = OuterStep(*rates, 1 - self._momentum**share, REPEATED, kept=(1 - share) / 2)
        self._codec.outer_step(centre, self.velocity, payload, base, how)

    def round(self, centre: HostArray, moves: HostArray, members: int) -> None:
        ops = self._codec.ops
        ops.add(centre, moves, -self._rate / members)
        if self.velocity is not None:
            self.velocity *= self._momentum
            ops.add(self.velocity, moves, (self._momentum - 1) / members)
            ops.add(centre, self.velocity, self._velocity_rate)


class Centre:
    """`state` is as `StateLayout` describes it. Its members are the ranks that push to it.

    What is not finite never touches it: both `absorb` methods then return False.
    """

    def __init__(
        self, state: HostArray, codec: Float32Codec, members: int, optimizer: OuterOptimizer
    ) -> None:
        self._ops, self._split, self._codec = codec.ops, codec.split, codec
        self.optimizer = optimizer
        self.members = members  # that are live
        self.state: HostArray = self._ops.zeros(state.shape)
        self.state[...] = state
        self._bases: dict[int, HostArray] = {}  # each member's parameters after its last pull
        self._outbox: HostArray | None = None
        self._pushes = 0

    @property
    def copies(self) -> bool:
        """The elastic would throw away half of a lone member's progress, so it is copied."""
        return self.members == 1 and not self.optimizer.restarts

    def start(self, members: Iterable[int]) -> None:
        """For those that are sent the state, to go on from it."""
        for member in members if self._codec.sends_changes or self.optimizer.restarts else ():
            self._bases[member] = self._ops.zeros((self._split,))
            self._bases[member][...] = self.state[: self._split]

    def start_rounds(self) -> None:
        if self._codec.sends_changes:
            self._codec.start(self.state)
            self._outbox = self._ops.zeros((self._codec.payload_size,))

    def round_payload(self) -> HostArray:
        return self.state if self._outbox is None else self._codec.pack(self.state, self._outbox)

    def absorb_push(self, payload: HostArray, member: int = 0) -> bool:
        """Leaves in `payload` what the member must subtract, unless the centre `copies` it."""
        codec, state = self._codec, self.state
        if not codec.is_finite(payload):
            return False
        self._pushes += 1
        base = self._bases.get(member, NO_BASE)
        if self.copies:
            self._read(payload, base, into=state)
            self.pass_over(payload, member)
            state[self._split :] = codec.rest(payload)
            return True
        self.optimizer.exchange(state[: self._split], payload, base, self.members)
        statistics, rest = state[self._split : codec.averaged], codec.rest(payload)
        statistics += 1 / min(self._pushes, self.members) * (rest[: len(statistics)] - statistics)
        state[codec.averaged :] = rest[len(statistics) :]
        return True

    def pass_over(self, payload: HostArray, member: int) -> None:
        """For a push that gets no pull. The member's next one may be a change from it."""
        if (base := self._bases.get(member)) is not None:
            self._read(payload, base, into=base)

    def _read(self, payload: HostArray, base: HostArray, into: HostArray) -> None:
        for part, pushed in self._codec.pushed(payload, base):
            into[part] = pushed

    def absorb_round(self, total: HostArray, trained: int) -> bool:
        """`total` sums all moves, `trained` workers' statistics, and one worker's exact tensors."""
        if not self._ops.all_finite(total):
            return False
        self.optimizer.round(self.state[: self._split], total[: self._split], self.members)
        self.state[self._split :] = total[self._split :]
        self.state[self._split : self._codec.averaged] /= trained
        return True
