"""One class per sample or step. The class -1 is ignored by the loss and the metrics."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from hpcdl.data.batchers import Batch
from hpcdl.native.backends.base import Array, Backend, HostArray
from hpcdl.native.backends.reference.functions import log_softmax
from hpcdl.native.layers.base import Capacity, Pass
from hpcdl.tasks.base import MOST_RANKED_COLUMNS, Metrics, Targets, Task, ratio, row_weights
from hpcdl.tasks.ranking import RANKED, areas, ranking

MOST_CONFUSION_CLASSES = 1000  # above this, the matrix would be larger than the model


class Classify(Task):
    """With two classes, the second is the positive one and the loss is binary cross-entropy."""

    criteria: ClassVar[tuple[str, ...]] = "accuracy", "macro_f1", "kappa", *RANKED, "loss"
    detailed: ClassVar[tuple[str, ...]] = "f1", *RANKED

    def __init__(self, classes: Sequence[str], class_weights: Sequence[float] = ()) -> None:
        self.names = self.classes = classes
        self.outputs, self._positive = len(classes), 1 if len(classes) == 2 else None
        self.losses = ("cross_entropy", "binary") if self._positive else ("cross_entropy",)
        self.ranked_columns = len(classes) if len(classes) <= MOST_RANKED_COLUMNS else 0
        # class -1 has weight 0
        self._weights = np.append(class_weights or np.ones(len(classes)), 0)

    def new_targets(self, ops: Backend, capacity: Capacity) -> Targets:
        return ops.zeros((capacity.rows,), np.int32), ops.zeros((capacity.rows,))

    def encode(self, batch: Batch, targets: Sequence[HostArray]) -> None:
        assert batch.y is not None
        labels, weights = (each[: len(batch.y)] for each in targets)
        labels[...] = batch.y.reshape(labels.shape)
        weights[...] = (self._weights[labels].T * row_weights(batch)).T
        weights /= weights.sum() or 1

    def loss(
        self, ops: Backend, outputs: Array, at: Pass, targets: Targets, losses: Array, delta: Array
    ) -> None:
        labels, weights, losses = (each[: at.rows] for each in (*targets, losses))
        ops.cross_entropy(outputs, labels, weights, losses, delta, self.label_smoothing)

    def tally(self, outputs: HostArray, labels: HostArray) -> HostArray:
        """Returns the loss, each class's correct, true and predicted counts, and confusions."""
        outputs, labels = outputs[labels >= 0], labels[labels >= 0]
        loss = -log_softmax(outputs.astype(np.float64))[np.arange(len(labels)), labels].sum()
        width, predictions = len(self.classes), outputs.argmax(axis=1)
        counted = labels[labels == predictions], labels, predictions
        counts = [np.bincount(each, minlength=width) for each in counted]
        if width <= MOST_CONFUSION_CLASSES:
            counts.append(np.bincount(labels * width + predictions, minlength=width**2))
        return np.concatenate(([loss], *counts))

    def ranking(self, outputs: HostArray, labels: HostArray) -> HostArray:
        """Ranks each class against the rest."""
        log_probabilities = log_softmax(outputs[labels >= 0].astype(np.float64))
        top = log_probabilities.argmax(axis=1)[:, None] == np.arange(self.outputs)
        # For the top class, sum the other classes, since 1 minus its probability may round to 0.
        others = np.logaddexp.reduce(
            np.where(top, -np.inf, log_probabilities), axis=1, keepdims=True
        )
        rest = np.where(top, others, np.log1p(-np.exp(np.where(top, -1, log_probabilities))))
        return ranking(
            log_probabilities - rest, labels[labels >= 0, None] == np.arange(self.outputs)
        )

    def metrics(self, tally: HostArray, ranked: HostArray | None = None) -> Metrics:
        counts = tally[1:].reshape(-1, len(self.classes))
        (right, true, predicted), confusion = counts[:3], counts[3:]
        samples = max(true.sum(), 1)
        accuracy = right.sum() / samples
        by_chance = true @ predicted / samples**2
        f1 = ratio(2 * right, true + predicted)
        by_class = {} if ranked is None else areas(ranked, self.outputs)
        return {
            "samples": int(true.sum()),
            "loss": float(tally[0] / samples),
            "accuracy": float(accuracy),
            # As in scikit-learn, a class that is neither present nor predicted does not count.
            **self._means({"macro_f1": f1, "kappa": ratio(accuracy - by_chance, 1 - by_chance)}),
            **self._means(by_class, self._positive),
            "classes": list(self.classes),
            "f1": [None if np.isnan(each) else each for each in f1.tolist()],
            "confusion": confusion.astype(int).tolist(),
        } | self._details({"f1": f1} | by_class)

    def brief(self, tally: HostArray) -> HostArray:
        return tally[: 1 + 3 * len(self.classes)]

    def probabilities(self, outputs: HostArray) -> HostArray:
        return np.asarray(np.exp(log_softmax(outputs.astype(np.float64))))

    def decode(self, outputs: HostArray) -> HostArray:
        return np.asarray(np.array(self.classes)[self.class_numbers(outputs)])

    def class_numbers(self, outputs: HostArray) -> HostArray:
        return np.asarray(outputs.argmax(axis=1))
