"""The centre, and the elastic rules that move it."""

from hpcdl.backends.base import HostArray
from hpcdl.backends.reference import ReferenceBackend
from hpcdl.config import EasgdSettings, SettingError


def elastic_strength(settings: EasgdSettings, workers: int) -> float:
    """The alpha to use: the config's, if it is stable, or the mode's default."""
    if settings.mode == "async":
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

    def __init__(
        self,
        ops: ReferenceBackend,
        state: HostArray,
        parameter_size: int,
        workers: int,
        alpha: float,
    ) -> None:
        self._ops, self._split, self._alpha = ops, parameter_size, alpha
        self.workers = workers  # that are alive
        self.state: HostArray = ops.zeros(state.shape)
        self.state[...] = state
        self.inbox: HostArray = ops.zeros(state.shape)
        self._pushes = 0

    def renew_inbox(self) -> None:
        self.inbox = self._ops.zeros(self.state.shape)

    def absorb_push(self) -> bool:
        """Takes a worker's state from `inbox`, and leaves there what the worker must subtract."""
        if not self._ops.all_finite(self.inbox):
            return False
        self._pushes += 1
        split = self._split
        if self.workers == 1:  # averaging would throw away half of a lone worker's progress
            self.state[...] = self.inbox
        else:
            self._ops.elastic_move(self.state[:split], self.inbox[:split], self._alpha)
            weight = 1 / min(self._pushes, self.workers)
            self.state[split:] += weight * (self.inbox[split:] - self.state[split:])
        return True

    def absorb_round(self, trained: int) -> bool:
        """`inbox` holds the sum of the workers' moves, then of `trained` workers' statistics."""
        if not self._ops.all_finite(self.inbox):
            return False
        self._ops.add(self.state[: self._split], self.inbox[: self._split], -1.0)
        self.state[self._split :] = self.inbox[self._split :] / trained
        return True
