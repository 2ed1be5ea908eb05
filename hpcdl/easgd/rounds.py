"""Rounds: workers train apart, their changes are summed up a tree, and the centre takes one step.

That step goes down the tree, and every worker adds it to a copy of the centre. Synchronous EASGD
is the same exchange with another rule at each end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.equalising import Matrix
from hpcdl.easgd.strategy import Centre, Member, Replica, Strategy
from hpcdl.native.backends.base import HostArray

MOMENTUM, MOST_RATE = 0.5, 1.8


def outer_rate(workers: float) -> float:
    """The mean of more changes has less noise, and so bears a longer step."""
    return min(0.55 + 0.25 * math.log2(workers), MOST_RATE)


@dataclass(frozen=True, kw_only=True)
class Rounds(Strategy):
    """Without `matrices` to equalise, this is DiLoCo (Douillard et al., 2023)."""

    lr: float | None = None  # None follows the number of workers in each round
    momentum: float = MOMENTUM
    matrices: tuple[Matrix, ...] = ()
    is_paced: bool = True  # workers may take different numbers of steps, over the same rates

    def centre(self, state: HostArray, codec: Float32Codec, members: int) -> "RoundCentre":
        return RoundCentre(state, codec, members, self)

    def member(self, replica: Replica, codec: Float32Codec, outbox: HostArray) -> "RoundMember":
        return RoundMember(replica, codec, outbox)

    def describe(self, workers: int) -> str:
        return f"outer rate {self.lr or outer_rate(workers):.3g} and momentum {self.momentum:.3g}"


class RoundCentre(Centre):
    """Its state is exactly what the workers hold. A step's rounding error goes with the next."""

    def __init__(self, state: HostArray, codec: Float32Codec, members: int, rule: Rounds) -> None:
        super().__init__(state, codec, members)
        self._rule, self.matrices, self.is_paced = rule, rule.matrices, rule.is_paced
        self.total: HostArray = self._ops.zeros(state.shape)
        # A running mean of the changes, where SGD keeps a sum.
        self.velocity = self._ops.zeros((self._split,)) if rule.momentum else None

    def begin_sum(self) -> None:
        self.total[...] = 0

    def add(self, payload: HostArray) -> None:
        self._codec.add_sum(payload, self.total)

    def step(self, samples: Sequence[int]) -> HostArray | None:
        """Moves the centre, once the total is complete and its matrices are equalised.

        Args:
            samples: What each worker that had a lease has trained on.

        Returns:
            The payload for the workers, or None if the total was not finite and was left out.
        """
        total, split = self.total, self._split
        if not self._ops.all_finite(total):
            return None
        # Each sample counts the same, so a worker with few counts as part of one.
        workers = sum(samples) ** 2 / sum(each**2 for each in samples) if any(samples) else 1
        if any(samples) or total[:split].any():  # or the loops were left as the round began
            self._to_step(total[:split], workers)
        total[split : self._codec.averaged] /= len(samples)
        payload = self._codec.pack_sum(total)
        self.state[split:] = 0
        self._codec.add_sum(payload, self.state)
        return payload

    def _to_step(self, total: HostArray, workers: float) -> None:
        """Nesterov's step for the mean change."""
        rate, momentum = self._rule.lr or outer_rate(workers), self._rule.momentum
        # What is not equalised would overshoot at a higher rate.
        if self.matrices and rate > 1:
            stops = [*(each.start for each in self.matrices), len(total)]
            for start, stop in zip([0, *(e.stop for e in self.matrices)], stops, strict=True):
                total[start:stop] /= rate
        if self.velocity is not None:
            self.velocity *= momentum
            self._ops.add(self.velocity, total, (1 - momentum) / workers)
        total *= rate / workers
        if self.velocity is not None:
            self._ops.add(total, self.velocity, rate * momentum / (1 - momentum))


class RoundMember(Member):
    def __init__(self, replica: Replica, codec: Float32Codec, outbox: HostArray) -> None:
        super().__init__(replica, codec, outbox)
        self._centre, self.total = (codec.ops.zeros((codec.size,)) for _ in range(2))

    def share_memory(self, centre: RoundCentre) -> None:
        """With a centre on the same rank, whose total it then writes."""
        self._centre, self.total = centre.state, centre.total

    def start(self, state: HostArray) -> None:
        self._centre[...] = state
        self.replica.load(state)

    def centre(self) -> HostArray:
        centre: HostArray = self._centre
        return centre

    def begin_sum(self, has_trained: bool) -> bool:
        """Makes this worker's own share the total. Returns whether that is finite."""
        self._write_share()
        self._note_distance(self.total)
        if not has_trained:
            self.total[self.codec.split :] = 0
        return self.codec.ops.all_finite(self.total)

    def drop_exact(self) -> None:
        """Tensors that have no average come from one worker only."""
        self.total[self.codec.averaged :] = 0

    def add(self, payload: HostArray) -> None:
        self.codec.add_sum(payload, self.total)

    def packed_total(self) -> HostArray:
        return self.codec.pack_sum(self.total)

    def follow(self, payload: HostArray) -> None:
        """Takes the centre's step."""
        self._centre[self.codec.split :] = 0
        self.codec.add_sum(payload, self._centre)

    def begin_round(self) -> None:
        self.replica.load(self._centre)

    def _write_share(self) -> None:
        split = self.codec.split
        self.replica.download()
        self.total[...] = self.replica.downloaded()
        self.codec.ops.add(self.total[:split], self._centre[:split], -1.0)


@dataclass(frozen=True, kw_only=True)
class ElasticRounds(Rounds):
    """Synchronous EASGD."""

    alpha: float
    momentum: float = 0.0
    is_paced: bool = False

    def centre(self, state: HostArray, codec: Float32Codec, members: int) -> RoundCentre:
        return _ElasticCentre(state, codec, members, self)

    def member(self, replica: Replica, codec: Float32Codec, outbox: HostArray) -> RoundMember:
        member = _ElasticMember(replica, codec, outbox)
        member.alpha = self.alpha
        return member

    def describe(self, workers: int) -> str:
        return f"alpha {self.alpha:.3g}"


class _ElasticCentre(RoundCentre):
    def _to_step(self, total: HostArray, workers: float) -> None:
        total *= -1


class _ElasticMember(RoundMember):
    def begin_round(self) -> None:
        """It keeps its own weights."""

    def _write_share(self) -> None:
        self.total[...] = self.replica.move_towards(self._centre, self.alpha)
