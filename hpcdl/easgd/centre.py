"""The centre, and the elastic rules that move it."""

from hpcdl.backends.base import HostArray
from hpcdl.config import EasgdSettings, SettingError
from hpcdl.easgd.compression import Full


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


class Centre:
    """`state` is the parameters, then batchnorm's running statistics, which are only averaged.

    What is not finite never touches it: both `absorb` methods then return False.
    """

    def __init__(self, state: HostArray, wire: Full, members: int, alpha: float) -> None:
        self._ops, self._split, self._wire, self._alpha = wire.ops, wire.split, wire, alpha
        self.members = members  # the live workers and leaders that push to it
        self.state: HostArray = self._ops.zeros(state.shape)
        self.state[...] = state
        self._pushes = 0

    def absorb_push(self, payload: HostArray) -> bool:
        """Leaves in `payload` what the pusher must subtract, unless that is the only member."""
        pushed, split = self._wire.unpack(payload), self._split
        if not self._ops.all_finite(pushed):
            return False
        self._pushes += 1
        if self.members == 1:  # averaging would throw away half of a lone worker's progress
            self.state[...] = pushed
        else:
            self._wire.elastic_move(self.state, pushed, self._alpha, payload)
            weight = 1 / min(self._pushes, self.members)
            self.state[split:] += weight * (pushed[split:] - self.state[split:])
        return True

    def absorb_round(self, total: HostArray, trained: int) -> bool:
        """`total` is the sum of the workers' moves, then of `trained` workers' statistics."""
        if not self._ops.all_finite(total):
            return False
        self._ops.add(self.state[: self._split], total[: self._split], -1.0)
        self.state[self._split :] = total[self._split :] / trained
        return True
