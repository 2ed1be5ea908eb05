"""The base of tasks with a target for each output. A target of NaN is ignored."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from hpcdl.data.batchers import Batch
from hpcdl.native.backends.base import Array, Backend, HostArray
from hpcdl.native.layers.base import Capacity, Pass
from hpcdl.tasks.base import Targets, Task, row_weights


class Pointwise(Task):
    """`names` has one name per target, or one per channel if the targets are a field."""

    @abstractmethod
    def write_targets(self, y: HostArray, out: HostArray) -> None:
        """Converts labels to the form that the loss needs."""

    def new_targets(self, ops: Backend, capacity: Capacity) -> Targets:
        return ops.zeros((capacity.rows, self.outputs)), ops.zeros((capacity.rows,))

    def encode(self, batch: Batch, targets: Sequence[HostArray]) -> None:
        assert batch.y is not None
        values, weights = (each[: len(batch.y)] for each in targets)
        self.write_targets(batch.y, values)
        own, missing = row_weights(batch), np.isnan(batch.y)
        total = own @ (1 - missing.mean(axis=1)) if missing.any() else own.sum()
        weights[...] = own / (total or 1)

    def loss(
        self, ops: Backend, outputs: Array, at: Pass, targets: Targets, losses: Array, delta: Array
    ) -> None:
        values, weights, losses = (each[: at.rows] for each in (*targets, losses))
        kind = self.loss_name or self.losses[0]
        ops.pointwise_loss(outputs, values, weights, losses, delta, kind, self.huber_width)

    def _by_name(self, values: HostArray) -> HostArray:
        """Sums the values of each name over all samples or pixels."""
        return np.asarray(values.reshape(-1, len(self.names)).sum(axis=0, dtype=np.float64))
