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

    def exchange(self, centre: HostArray, pushed: HostArray, payload: HostArray) -> None:
        """For one push. Leaves in `payload` what the pusher must subtract."""

    def round(self, centre: HostArray, moves: HostArray) -> None:
        """For a synchronous round, given the sum of the moves that the workers made."""


class Elastic:
    """EASGD's own rule: the centre makes the opposite of each worker's move."""

    def __init__(self, codec: Float32Codec, alpha: float) -> None:
        self._codec, self._alpha = codec, alpha

    def exchange(self, centre: HostArray, pushed: HostArray, payload: HostArray) -> None:
        self._codec.elastic_move(centre, pushed, self._alpha, payload)

    def round(self, centre: HostArray, moves: HostArray) -> None:
        self._codec.ops.add(centre, moves, -1.0)


class Centre:
    """`state` is the parameters, then batchnorm's running statistics, which are only averaged.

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
        pushed, split = self._codec.unpack(payload), self._split
        if not self._ops.all_finite(pushed):
            return False
        self._pushes += 1
        if self.members == 1:  # averaging would throw away half of a lone worker's progress
            self.state[...] = pushed
        else:
            self._optimizer.exchange(self.state[:split], pushed[:split], payload)
            weight = 1 / min(self._pushes, self.members)
            self.state[split:] += weight * (pushed[split:] - self.state[split:])
        return True

    def absorb_round(self, total: HostArray, trained: int) -> bool:
        """`total` is the sum of the workers' moves, then of `trained` workers' statistics."""
        if not self._ops.all_finite(total):
            return False
        self._optimizer.round(self.state[: self._split], total[: self._split])
        self.state[self._split :] = total[self._split :] / trained
        return True
