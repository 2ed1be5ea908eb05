"""One class per sample or step. The class -1 counts in neither loss nor metrics."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from hpcdl.backends.base import Array, Backend, HostArray
from hpcdl.backends.reference.functions import log_softmax
from hpcdl.data.batchers import Batch
from hpcdl.nn.layers.base import Capacity, Pass
from hpcdl.tasks.base import Metrics, Task, real_rows

MOST_CONFUSION_CLASSES = 1000  # beyond this the matrix would outweigh the model


class Classify(Task):
    criteria: ClassVar = {"accuracy": +1, "macro_f1": +1, "kappa": +1, "loss": -1}
    loss_name = "cross_entropy"

    def __init__(self, classes: Sequence[str], class_weights: Sequence[float] = ()) -> None:
        self.classes = classes
        self.outputs = len(classes)
        self._weights = np.append(class_weights or np.ones(len(classes)), 0)  # -1 weighs nothing

    def new_targets(self, ops: Backend, capacity: Capacity) -> tuple[Array, ...]:
        return ops.zeros((capacity.rows,), np.int32), ops.zeros((capacity.rows,))

    def encode(self, batch: Batch, targets: Sequence[HostArray]) -> None:
        assert batch.y is not None
        labels, weights = (each[: len(batch.y)] for each in targets)
        labels[...] = np.where(real_rows(batch), batch.y, -1)
        weights[...] = self._weights[labels]
        weights /= weights.sum() or 1

    def loss(
        self,
        ops: Backend,
        outputs: Array,
        at: Pass,
        targets: Sequence[Array],
        losses: Array,
        delta: Array,
    ) -> None:
        labels, weights, losses = (each[: at.rows] for each in (*targets, losses))
        ops.cross_entropy(outputs, labels, weights, losses, delta, self.label_smoothing)

    def tally(self, outputs: HostArray, labels: HostArray) -> HostArray:
        """The summed loss; each class's right, true and predicted counts; the confusion matrix."""
        outputs, labels = outputs[labels >= 0], labels[labels >= 0]
        loss = -log_softmax(outputs.astype(np.float64))[np.arange(len(labels)), labels].sum()
        width, guesses = self.outputs, outputs.argmax(axis=1)
        counted = labels[labels == guesses], labels, guesses
        counts = [np.bincount(each, minlength=width) for each in counted]
        if width <= MOST_CONFUSION_CLASSES:
            counts.append(np.bincount(labels * width + guesses, minlength=width**2))
        return np.concatenate(([loss], *counts))

    def metrics(self, tally: HostArray) -> Metrics:
        counts = tally[1:].reshape(-1, self.outputs)
        (right, true, predicted), confusion = counts[:3], counts[3:]
        samples = max(true.sum(), 1)
        accuracy = right.sum() / samples
        by_chance = true @ predicted / samples**2
        f1 = 2 * right / np.maximum(true + predicted, 1)
        return {
            "samples": int(true.sum()),
            "loss": float(tally[0] / samples),
            "accuracy": float(accuracy),
            # As in scikit-learn, a class that is neither present nor predicted does not count.
            "macro_f1": float(f1.sum() / max(np.count_nonzero(true + predicted), 1)),
            "kappa": float((accuracy - by_chance) / (1 - by_chance)) if by_chance < 1 else 0.0,
            "classes": list(self.classes),
            "f1": f1.tolist(),
            "confusion": confusion.astype(int).tolist(),
        }

    def brief(self, tally: HostArray) -> HostArray:
        return tally[: 1 + 3 * self.outputs]

    def probabilities(self, outputs: HostArray) -> HostArray:
        return np.asarray(np.exp(log_softmax(outputs.astype(np.float64))))

    def decode(self, outputs: HostArray) -> HostArray:
        return np.asarray(np.array(self.classes)[outputs.argmax(axis=1)])
