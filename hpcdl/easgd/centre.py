"""The centre, and the elastic rules that move it."""

from typing import Protocol

from hpcdl.backends.base import HostArray
from hpcdl.config import EasgdSettings, SettingError
from hpcdl.easgd.compression import Float32Codec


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

    def exchange(self, centre: HostArray, payload: HostArray) -> None:
        """For one push. Leaves in `payload` what the pusher must subtract."""

    def round(self, centre: HostArray, moves: HostArray) -> None:
        """For a synchronous round, given the sum of the moves that the workers made."""


class Elastic:
    """EASGD's own rule: the centre makes the opposite of each worker's move."""

    def __init__(self, codec: Float32Codec, alpha: float) -> None:
        self._codec, self._alpha = codec, alpha

    def exchange(self, centre: HostArray, payload: HostArray) -> None:
        self._codec.elastic_move(centre, payload, self._alpha)

    def round(self, centre: HostArray, moves: HostArray) -> None:
        self._codec.ops.add(centre, moves, -1.0)


class Centre:
    """`state` is as `StateLayout` describes it.

    What is not finite never touches it: both `absorb` methods then return False.
    """

    def __init__(
        self, state: HostArray, codec: Float32Codec, members: int, optimizer: OuterOptimizer
    ) -> None:
        self._ops, self._split, self._codec = codec.ops, codec.split, codec
        self._optimizer = optimizer
        self.members = members  # the live workers and leaders that push to it
        self.state: HostArray = self._ops.zeros(state.shape)
        self.state[...] = state
        self._pushes = 0

    def absorb_push(self, payload: HostArray) -> bool:
        """Leaves in `payload` what the pusher must subtract, unless that is the only member."""
        codec, state = self._codec, self.state
        if not codec.is_finite(payload):
            return False
        self._pushes += 1
        if self.members == 1:  # averaging would throw away half of a lone worker's progress
            state[...] = codec.unpack(payload, state)
            return True
        self._optimizer.exchange(state[: self._split], payload)
        statistics, rest = state[self._split : codec.averaged], codec.rest(payload)
        statistics += 1 / min(self._pushes, self.members) * (rest[: len(statistics)] - statistics)
        state[codec.averaged :] = rest[len(statistics) :]
        return True

    def absorb_round(self, total: HostArray, trained: int) -> bool:
        """`total` sums all moves, `trained` workers' statistics, and one worker's exact tensors."""
        if not self._ops.all_finite(total):
            return False
        self._optimizer.round(self.state[: self._split], total[: self._split])
        self.state[self._split :] = total[self._split :]
        self.state[self._split : self._codec.averaged] /= trained
        return True
