"""Averages a native model's gradients among the workers. On a GPU they go through the host."""

import numpy as np

from hpcdl.easgd.gradients import GradientMember
from hpcdl.native.network import Network


class NativeAverager:
    """Each batch of a step starts from the same batchnorm statistics, and their changes are
    averaged like the gradients. So nothing depends on which worker had which batch.

    Without a `member` it does only that, for a lone worker with `batch.total`.
    """

    def __init__(self, network: Network, member: GradientMember | None) -> None:
        ops, statistics = network.ops, network.state[network.parameters.size :]
        self._member, self._gradients = member, ops.mirror(network.gradients)
        self._statistics = ops.mirror(statistics) if statistics.size else None
        self._before, self._change = np.zeros((2, statistics.size), np.float32)
        self._steps = 0

    def regroup(self) -> None:
        pass

    def begin_step(self) -> None:
        self._change[...] = 0
        if self._statistics:
            self._before[...] = self._statistics.read()

    def end_batch(self, share: float) -> None:
        if self._statistics:
            self._change += share * (self._statistics.read() - self._before)
            self._statistics.write(self._before)

    def average(self) -> None:
        self._steps += 1
        if self._member:
            self._member.begin_average()
            self.stand_in()
            self._gradients.upload()
        if self._statistics:
            self._statistics.write(self._before + self._change)

    def stand_in(self) -> None:
        assert self._member
        self._member.average(self._gradients.read())
        self._member.average_exactly(self._change)

    def end_step(self) -> tuple[int, int]:
        steps, self._steps = self._steps, 0
        return steps, steps
