"""Turns labels, as users have them, into what a shard stores."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.manifest import TaskName
from hpcdl.errors import UserError

MOST_CLASSES = 100_000


def label_name(label: object) -> str:
    """3, 3.0 and "3" are one class."""
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return str(label)


def natural_order(name: str) -> tuple[float, str]:
    """Sorts numbers by value, and words after them."""
    try:
        number = float(name)
    except ValueError:
        return math.inf, name
    return math.inf if math.isnan(number) else number, name


class Vocabulary:
    """Numbers names as they come. They can be sorted only once all have been seen."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.numbers = {name: number for number, name in enumerate(names)}

    def encode(self, labels: HostArray) -> HostArray:
        distinct, which = np.unique(labels, return_inverse=True)
        names = map(label_name, distinct.tolist())
        numbers = [self.numbers.setdefault(name, len(self.numbers)) for name in names]
        return np.array(numbers, np.int32)[which]

    def sorted(self) -> tuple[tuple[str, ...], HostArray]:
        """The names in order, and a table from the numbers given so far to places in that order."""
        names = tuple(sorted(self.numbers, key=natural_order))
        return names, np.argsort([self.numbers[name] for name in names]).astype(np.int32)


def is_one_hot(labels: HostArray) -> bool:
    if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def guess_task(pieces: Iterable[HostArray]) -> TaskName:
    """Text, one-hot rows, and whole numbers that repeat are classes. Other numbers are targets."""
    distinct: set[float] = set()
    count = 0
    for labels in pieces:
        if labels.dtype.kind in "SUb":
            return "classify"
        if labels.size > len(labels):
            if not is_one_hot(labels):
                return "regress"
            continue
        finite = labels[np.isfinite(labels)]  # the writer locates the others
        distinct.update(np.unique(finite).tolist())
        count += len(labels)
        if (finite != np.round(finite)).any() or len(distinct) > MOST_CLASSES:
            return "regress"
    if not distinct:
        return "classify"
    # Classes are numbered with few gaps, and each comes more than once. Prices are neither.
    dense = max(distinct) - min(distinct) < 2 * len(distinct) and min(distinct) <= 1
    most = max(count / 2, 10) if dense else min(count / 2, 20)
    return "classify" if len(distinct) <= most else "regress"


def class_column(labels: HostArray) -> HostArray:
    """One label per sample, from a vector, a single column or one-hot rows."""
    if labels.size == len(labels):
        return labels.reshape(-1)
    if is_one_hot(labels):
        return np.asarray(labels.argmax(axis=1))
    raise UserError(
        f"the labels have shape {labels.shape}, but classes need one label for each sample, "
        "or one-hot rows."
    )
