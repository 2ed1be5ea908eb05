"""One class for each pixel. A sample's outputs have the classes last."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from hpcdl.native.backends.base import Array, Backend, HostArray, Shape
from hpcdl.native.layers.base import Capacity, Pass
from hpcdl.tasks.base import Metrics, Targets, ratio
from hpcdl.tasks.classify import Classify


class Segment(Classify):
    """Its metrics are computed over all pixels together."""

    criteria: ClassVar = "dice", "iou", "accuracy", "loss"
    detailed: ClassVar = "dice", "iou"

    def __init__(
        self, classes: Sequence[str], shape: Shape, class_weights: Sequence[float] = ()
    ) -> None:
        super().__init__(classes, class_weights)
        self._shape, self._pixels = shape, math.prod(shape)
        self.outputs, self.ranked_columns = self._pixels * len(classes), 0

    def new_targets(self, ops: Backend, capacity: Capacity) -> Targets:
        shape = capacity.rows, self._pixels
        self._losses, self._ones = ops.zeros(shape), ops.zeros((self._pixels, 1))
        ops.mirror(self._ones).write(np.ones(1))
        return ops.zeros(shape, np.int32), ops.zeros(shape)

    def loss(
        self, ops: Backend, outputs: Array, at: Pass, targets: Targets, losses: Array, delta: Array
    ) -> None:
        scores, delta = (each.reshape(-1, len(self.classes)) for each in (outputs, delta))
        labels, weights, own = (each[: at.rows].reshape(-1) for each in (*targets, self._losses))
        ops.cross_entropy(scores, labels, weights, own, delta, self.label_smoothing)
        ops.matmul(self._losses[: at.rows], self._ones, losses[: at.rows].reshape(-1, 1))

    def tally(self, outputs: HostArray, labels: HostArray) -> HostArray:
        """Returns the number of samples, followed by a classifier's tally of the pixels."""
        scores = outputs.reshape(-1, len(self.classes))
        return np.append(len(labels), super().tally(scores, labels.ravel()))

    def metrics(self, tally: HostArray, ranked: HostArray | None = None) -> Metrics:
        pixels = super().metrics(tally[1:])
        right, true, predicted = tally[2:].reshape(-1, len(self.classes))[:3]
        either = true + predicted
        by_class = {"dice": ratio(2 * right, either), "iou": ratio(right, either - right)}
        return (
            {"samples": int(tally[0]), "loss": pixels["loss"]}
            | self._means(by_class, self._positive)
            | {key: pixels[key] for key in ("accuracy", "classes", "f1", "confusion")}
            | self._details(by_class)
        )

    def brief(self, tally: HostArray) -> HostArray:
        return tally[: 2 + 3 * len(self.classes)]

    def class_numbers(self, outputs: HostArray) -> HostArray:
        return np.asarray(outputs.reshape(len(outputs), *self._shape, -1).argmax(axis=-1))

    def probabilities(self, outputs: HostArray) -> HostArray:
        probabilities = super().probabilities(outputs.reshape(-1, len(self.classes)))
        return probabilities.reshape(len(outputs), *self._shape, -1)
