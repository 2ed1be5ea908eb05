"""Turns labels, as users have them, into what a shard stores."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from hpcdl.backends.base import HostArray
from hpcdl.data.manifest import LabelType, Source, TaskName
from hpcdl.errors import UserError
from hpcdl.text import storable

MOST_CLASSES = 100_000
LABEL_TYPES: dict[str, LabelType] = {"i": "int", "u": "int", "f": "float", "b": "bool"}


def label_name(label: object) -> str:
    """3, 3.0 and "3" are one class."""
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    if isinstance(label, float | np.floating) and label.is_integer():
        return str(int(label))
    return storable(str(label))


def typed(names: Sequence[str], kind: LabelType) -> HostArray:
    """The labels that have these names."""
    if kind == "bool":
        return np.array([name == "True" for name in names])
    return np.array(names if kind == "str" else [*map(int if kind == "int" else float, names)])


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

    def forget_after(self, count: int) -> None:
        while len(self.numbers) > count:
            self.numbers.popitem()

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


def alphabet(utterances: Iterable[Source]) -> tuple[str, ...]:
    return tuple(sorted({character for each in utterances for character in each.text or ""}))


def one_each(values: ArrayLike, count: int, noun: str) -> HostArray:
    array = np.atleast_1d(values)
    if len(array) != count:
        raise UserError(f"there are {count} inputs but {len(array)} {noun}.")
    return array.astype(str) if array.dtype == object else array


def finite_floats(values: HostArray, noun: str, first: int) -> HostArray:
    """`first` is the first row's number in its source, for the message."""
    if values.dtype.kind not in "biuf":
        raise UserError(f"each {noun} must be a real number, but their type is {values.dtype}.")
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32, copy=False)
    if not (finite := np.isfinite(floats)).all():
        row, *place = (int(i) for i in np.unravel_index(finite.argmin(), finite.shape))
        value = values[row, *place]
        fault = "not a finite float32"
        if np.isnan(value):
            fault = "missing: NaN, or the file's fill value, or outside its valid range"
        raise UserError(
            f"sample {first + row} has the {noun} {value}{f' at {place}' if place else ''}, "
            f"which is {fault}. Fill it in or remove the sample."
        )
    return floats


class LabelEncoder:
    def __init__(
        self, task: TaskName | None, classes: Sequence[str], targets: Sequence[str]
    ) -> None:
        if task not in ("classify", "regress", None) or (classes and task == "regress"):
            raise UserError('the task must be "classify", or "regress" with no classes.')
        if len(set(classes)) < len(classes):
            raise UserError("each class may be named only once.")
        self.task: TaskName | None = "classify" if classes else task
        self._given, self.targets = tuple(map(str, classes)), tuple(targets)
        self.classes = Vocabulary(self._given)
        self._types: set[LabelType] = set()

    @property
    def label_type(self) -> LabelType:
        """The one that all labels came in. Named classes are text."""
        if self._types == {"int", "float"}:
            return "float"
        return next(iter(self._types)) if len(self._types) == 1 and not self._given else "str"

    def encode(self, y: HostArray, first: int, may_mask: bool) -> HostArray:
        """Float32 targets, or provisional class numbers. If it `may_mask`, -1 stays -1."""
        self.task = self.task or ("regress" if y.dtype.kind == "f" else "classify")
        if self.task == "regress":
            width = math.prod(y.shape[1:])
            if self.targets and len(self.targets) != width:
                raise UserError(f"{len(self.targets)} targets are named, but y is {y.shape}.")
            return finite_floats(y.reshape(len(y), width), "target", first)
        y = class_column(y)
        is_text = y.dtype.kind in "SU"
        self._types.add(LABEL_TYPES.get(y.dtype.kind, "str"))
        if not is_text:
            finite_floats(y, "label", first)
        scored = y != -1 if may_mask and not is_text else np.full(len(y), True)
        if self._given:
            y = y.astype(str) if is_text else y
            allowed = self._given if is_text else range(len(self._given))
            if not (fits := np.isin(y, allowed) | ~scored).all():
                row = int(fits.argmin())
                raise UserError(f"sample {first + row} has the label {y[row]}, which is no class.")
            if not is_text:
                return y.astype(np.int32)
        numbers = np.full(len(y), -1, np.int32)
        numbers[scored] = self.classes.encode(y[scored])
        if len(self.classes.numbers) > MOST_CLASSES:
            raise UserError(f"there are over {MOST_CLASSES:,} classes. Is this a regression task?")
        return numbers

    def final_classes(self) -> tuple[tuple[str, ...], HostArray]:
        """The names, and a table from provisional numbers to their places."""
        return (self._given, np.arange(len(self._given))) if self._given else self.classes.sorted()

    def target_names(self, width: int) -> tuple[str, ...]:
        return self.targets or tuple(f"y{index}" for index in range(width))
