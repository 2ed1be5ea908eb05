"""One or more real numbers per sample, or a field of them."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from hpcdl.data.scaling import Scaling
from hpcdl.native.backends.base import HostArray
from hpcdl.tasks.base import Metrics, ratio
from hpcdl.tasks.pointwise import Pointwise

SUMS = 5  # for each output, in a tally


class Regress(Pointwise):
    """The network learns standardised targets, so the learning rate does not depend on units.

    `loss` is the mean squared error of those, and `mse` that in the user's units.
    """

    criteria: ClassVar = "mse", "mae", "r2", "loss"
    detailed: ClassVar = "mse", "mae", "r2"
    losses = "mse", "mae", "huber"

    def __init__(self, scaling: Scaling, names: Sequence[str] = ()) -> None:
        self._scaling, self.outputs = scaling, len(scaling.mean)
        self.names = names or [f"y{index}" for index in range(self.outputs)]

    def write_targets(self, y: HostArray, out: HostArray) -> None:
        self._scaling.apply(y, out)

    def tally(self, outputs: HostArray, labels: HostArray) -> HostArray:
        """Returns the number of samples, and five sums for each output.

        They are of the squared error, the target, its square, the absolute error, and the count.
        """
        known = ~np.isnan(labels)
        targets = np.where(known, self._scaling.apply(labels, np.empty(labels.shape)), 0)
        errors = np.where(known, outputs - targets, 0)
        sums = [each.sum(axis=0) for each in (errors**2, targets, targets**2, abs(errors), known)]
        return np.concatenate(([known.any(axis=1).sum()], *sums))

    def metrics(self, tally: HostArray, ranked: HostArray | None = None) -> Metrics:
        squared, total, square, absolute, count = tally[1:].reshape(SUMS, -1)
        deviation = self._scaling.deviation[: len(count)].astype(np.float64)
        counts = self._by_name(count)
        by_target = {
            "mse": ratio(self._by_name(squared * deviation**2), counts),
            "mae": ratio(self._by_name(absolute * deviation), counts),
        }
        if len(count) == self.outputs:
            r2 = _r2(*(each / np.maximum(count, 1) for each in (squared, total, square)))
            by_target["r2"] = ratio(self._by_name(r2 * (count > 0)), self._by_name(count > 0))
        means = self._means({"loss": ratio(self._by_name(squared), counts)} | by_target)
        return {"samples": int(tally[0])} | means | self._details(by_target)

    def brief(self, tally: HostArray) -> HostArray:
        """Sums a field's tally over its pixels, which must share one scale. R2 is then lost."""
        if len(self.names) == self.outputs:
            return tally
        return np.append(tally[0], tally[1:].reshape(SUMS, -1, len(self.names)).sum(axis=1))

    def decode(self, outputs: HostArray) -> HostArray:
        values = self._scaling.undo(outputs)
        return values[:, 0] if self.outputs == 1 else values


def _r2(error: HostArray, mean: HostArray, square: HostArray) -> HostArray:
    """As in scikit-learn, a constant target scores 1 if predicted exactly, and otherwise 0."""
    variance = square - mean**2
    varies = variance > 1e-12 * square
    return np.where(varies, 1 - error / np.where(varies, variance, 1), error == 0)
