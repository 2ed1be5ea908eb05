"""One or more real numbers per sample."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from hpcdl.backends.base import Array, Backend, HostArray
from hpcdl.data.batchers import Batch
from hpcdl.data.scaling import Scaling
from hpcdl.nn.layers.base import Capacity, Pass
from hpcdl.tasks.base import Metrics, Task, real_rows


class Regress(Task):
    """The network learns standardised targets, so one rate suits any units.

    `loss` is the mean squared error of those, and `mse` that in the user's units.
    """

    criteria: ClassVar = {"mse": -1, "r2": +1, "loss": -1}
    loss_name = "mse"

    def __init__(self, scaling: Scaling) -> None:
        self._scaling = scaling
        self.outputs = len(scaling.mean)

    def new_targets(self, ops: Backend, capacity: Capacity) -> tuple[Array, ...]:
        return ops.zeros((capacity.rows, self.outputs)), ops.zeros((capacity.rows,))

    def encode(self, batch: Batch, targets: Sequence[HostArray]) -> None:
        assert batch.y is not None
        values, weights = (each[: len(batch.y)] for each in targets)
        self._scaling.apply(batch.y, values)
        weights[...] = real_rows(batch) / batch.samples

    def loss(
        self,
        ops: Backend,
        outputs: Array,
        at: Pass,
        targets: Sequence[Array],
        losses: Array,
        delta: Array,
    ) -> None:
        values, weights = targets
        ops.squared_error(outputs, values[: at.rows], weights[: at.rows], losses[: at.rows], delta)

    def tally(self, outputs: HostArray, labels: HostArray) -> HostArray:
        """The count, then for each output the sums of error squared, target and target squared."""
        targets = self._scaling.apply(labels, np.empty(labels.shape))
        sums = [part.sum(axis=0) for part in ((outputs - targets) ** 2, targets, targets**2)]
        return np.concatenate(([len(labels)], *sums))

    def metrics(self, tally: HostArray) -> Metrics:
        error, mean, square = tally[1:].reshape(3, self.outputs) / tally[0]
        variance = square - mean**2
        varies = variance > 1e-12 * square
        r2 = np.where(varies, 1 - error / np.where(varies, variance, 1), error == 0)
        return {
            "samples": int(tally[0]),
            "loss": float(error.mean()),
            "mse": float((error * self._scaling.deviation.astype(np.float64) ** 2).mean()),
            "r2": float(r2.mean()),
        }

    def decode(self, outputs: HostArray) -> HostArray:
        values = self._scaling.undo(outputs)
        return values[:, 0] if self.outputs == 1 else values
