"""One class per sample."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from hpcdl.backends.base import Array, Backend, HostArray
from hpcdl.backends.reference import log_softmax
from hpcdl.tasks.base import Metrics, Task

MOST_CONFUSION_CLASSES = 1000  # beyond this the matrix would outweigh the model


class Classify(Task):
    criteria: ClassVar = {"accuracy": +1, "macro_f1": +1, "kappa": +1, "loss": -1}

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.outputs = len(classes)

    def new_targets(self, ops: Backend, rows: int) -> Array:
        return ops.zeros((rows,), np.int32)

    def encode(self, labels: HostArray, out: HostArray) -> None:
        out[...] = labels

    def loss(
        self, ops: Backend, outputs: Array, targets: Array, losses: Array, delta: Array
    ) -> None:
        ops.cross_entropy(outputs, targets, losses, delta)

    def tally(self, outputs: HostArray, labels: HostArray) -> HostArray:
        """The summed loss; each class's right, true and predicted counts; the confusion matrix."""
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
        samples = true.sum()
        accuracy = right.sum() / samples
        by_chance = true @ predicted / samples**2
        f1 = 2 * right / np.maximum(true + predicted, 1)
        return {
            "samples": int(samples),
            "loss": float(tally[0] / samples),
            "accuracy": float(accuracy),
            # As in scikit-learn, a class that is neither present nor predicted does not count.
            "macro_f1": float(f1[true + predicted > 0].mean()),
            "kappa": float((accuracy - by_chance) / (1 - by_chance)) if by_chance < 1 else 0.0,
            "classes": list(self.classes),
            "f1": f1.tolist(),
            "confusion": confusion.astype(int).tolist(),
        }

    def decode(self, outputs: HostArray) -> HostArray:
        return np.asarray(np.array(self.classes)[outputs.argmax(axis=1)])
