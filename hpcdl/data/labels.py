"""Converts the labels that users supply into the numbers that a shard stores."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hpcdl.data import HostArray, Shape
from hpcdl.data.manifest import CLASS_TASKS, TARGET_TASKS, Kind, LabelType, Source, TaskName
from hpcdl.errors import UserError
from hpcdl.text import storable

MOST_CLASSES = 100_000
ALLOW_MISSING = "Or give --allow-missing, so that no loss or metric counts it."
BLANKS: dict[str, list[object]] = {"S": [b""], "U": [""], "O": ["", None]}  # by a dtype's kind
LABEL_TYPES: dict[str, LabelType] = {"i": "int", "u": "int", "f": "float", "b": "bool"}


def label_name(label: object) -> str:
    """Return a label's class name, which is the same for 3, 3.0 and "3"."""
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    if isinstance(label, float | np.floating) and label.is_integer():
        return str(int(label))
    return storable(str(label))


def typed(names: Sequence[str], kind: LabelType) -> HostArray:
    """Convert class names back to labels of the type that they were imported as."""
    if kind == "bool":
        return np.array([name == "True" for name in names])
    return np.array(names if kind == "str" else [*map(int if kind == "int" else float, names)])


def natural_order(name: str) -> tuple[float, str]:
    """A sort key that orders numbers by value, and puts words after them."""
    try:
        number = float(name)
    except ValueError:
        return math.inf, name
    return math.inf if math.isnan(number) else number, name


class Vocabulary:
    """Numbers names in order of appearance, since they can be sorted only at the end."""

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
        """Return the sorted names, and a table from provisional numbers to sorted positions."""
        names = tuple(sorted(self.numbers, key=natural_order))
        return names, np.argsort([self.numbers[name] for name in names]).astype(np.int32)


def is_one_hot(labels: HostArray) -> bool:
    if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def guess_task(pieces: Iterable[HostArray]) -> TaskName:
    """Treat text, one-hot rows and repeating whole numbers as classes, and the rest as targets."""
    distinct: set[float] = set()
    count = 0
    for labels in pieces:
        if labels.dtype.kind in "SUb":
            return _default_task(labels)
        if labels.size > len(labels):
            if not is_one_hot(labels):
                return "regress"
            continue
        finite = labels[np.isfinite(labels)]  # the writer reports the others
        distinct.update(np.unique(finite).tolist())
        count += len(labels)
        if (finite != np.round(finite)).any() or len(distinct) > MOST_CLASSES:
            return "regress"
    if not distinct:
        return "classify"
    # Class numbers have few gaps and occur more than once, unlike prices for example.
    dense = max(distinct) - min(distinct) < 2 * len(distinct) and min(distinct) <= 1
    most = max(count / 2, 10) if dense else min(count / 2, 20)
    return "classify" if len(distinct) <= most else "regress"


def _default_task(labels: HostArray) -> TaskName:
    """Choose a task from the labels' type and shape alone, as ShardWriter does."""
    if labels.dtype.kind == "f":
        return "regress"
    if labels.size == len(labels) or is_one_hot(labels):
        return "classify"
    if labels.ndim > 2:
        return "segment"
    return "multilabel" if np.isin(labels, (0, 1)).all() else "classify"


def class_column(labels: HostArray) -> HostArray:
    """Return one label per sample, from a vector, a single column or one-hot rows."""
    if labels.size == len(labels):
        return labels.reshape(-1)
    if is_one_hot(labels):
        return np.asarray(labels.argmax(axis=1))
    raise UserError(
        f"the labels have shape {labels.shape}, but classes need one label for each sample, "
        'or one-hot rows. Use the task "multilabel" for several labels, or "segment" for masks.'
    )


def alphabet(utterances: Iterable[Source]) -> tuple[str, ...]:
    return tuple(sorted({character for each in utterances for character in each.text or ""}))


def one_per_sample(values: ArrayLike, count: int, noun: str) -> HostArray:
    array = np.atleast_1d(values)
    if len(array) != count:
        raise UserError(f"there are {count} inputs but {len(array)} {noun}.")
    return array.astype(str) if array.dtype == object else array


def missing_in(labels: Any) -> HostArray:
    """Return where the labels are masked, NaN, None or empty text."""
    values = np.atleast_1d(np.ma.getdata(labels))
    missing = np.ma.getmaskarray(labels) | (values != values)
    for blank in BLANKS.get(values.dtype.kind, []):
        missing |= values == blank
    return np.asarray(missing)


def finite_floats(values: HostArray, noun: str, first: int) -> HostArray:
    """Convert to float32, or name the first value that is not finite. Rows count from `first`."""
    if values.dtype.kind not in "biuf":
        raise UserError(f"each {noun} must be a real number, but their type is {values.dtype}.")
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32, copy=False)
    if not (finite := np.isfinite(floats)).all():
        row, *place = (int(i) for i in np.unravel_index(finite.argmin(), finite.shape))
        value = values[row, *place]
        fault, advice = "not a finite float32", "Fill it in or remove the sample."
        if np.isnan(value):
            fault = "missing: NaN, or the file's fill value, or outside its valid range"
            if noun in ("target", "label"):
                advice += f" {ALLOW_MISSING}"
        raise UserError(
            f"sample {first + row} has the {noun} {value}{f' at {place}' if place else ''}, "
            f"which is {fault}. {advice}"
        )
    return floats


class LabelEncoder:
    """Encodes the labels of one dataset piece by piece, and collects its classes."""

    def __init__(
        self, task: TaskName | None, classes: Sequence[str], targets: Sequence[str]
    ) -> None:
        if task not in (None, *CLASS_TASKS, *(() if classes else TARGET_TASKS)):
            raise UserError(
                'the task must be "classify" or "segment", or with no classes "regress" or '
                '"multilabel".'
            )
        if len(set(classes)) < len(classes):
            raise UserError("each class may be named only once.")
        self.task = task
        self.shape: Shape = ()  # of a mask or a field
        self._given, self.targets = tuple(map(str, classes)), tuple(targets)
        self.classes = Vocabulary(self._given)
        self._types: set[LabelType] = set()

    @property
    def label_type(self) -> LabelType:
        """The type that all the labels had. Classes that were named in advance count as text."""
        if self._types == {"int", "float"}:
            return "float"
        return next(iter(self._types)) if len(self._types) == 1 and not self._given else "str"

    def encode(
        self, y: HostArray, missing: HostArray, first: int, kind: Kind, grid: Shape
    ) -> HostArray:
        """Return float32 targets or provisional class numbers, with NaN or -1 where missing.

        `grid` is the shape of one input without its channels. Targets of that shape form a field.
        """
        if not self.task:
            self.task = _default_task(y)
            if self._given and self.task != "segment":
                self.task = "segment" if y.ndim > 2 and y.size > len(y) else "classify"
        if self.task in TARGET_TASKS:
            is_field = kind == "samples" and grid[1:] and grid in (y.shape[1:], y.shape[1:-1])
            self.shape = (*grid, math.prod(y.shape[1 + len(grid) :])) if is_field else ()
            width = math.prod(y.shape[1:])
            return self._encode_targets(
                y.reshape(len(y), width), missing.reshape(len(y), width), first
            )
        if self.task == "classify":
            y, missing = class_column(y), np.asarray(missing.any(tuple(range(1, missing.ndim))))
        elif kind != "samples" or y.ndim < 2:
            raise UserError(f"masks need an array for each sample, but the labels are {y.shape}.")
        self.shape = y.shape[1 : -1 if y.shape[2:][-1:] == (1,) else None]
        y, missing = (each.reshape(len(y), *self.shape) for each in (y, missing))
        return self._encode_classes(y, missing, first, may_mask=kind == "recordings" or y.ndim > 1)

    def _encode_targets(self, y: HostArray, missing: HostArray, first: int) -> HostArray:
        if len(self.targets) not in (0, y.shape[1], *self.shape[-1:]):
            raise UserError(f"{len(self.targets)} targets are named, but y is {y.shape}.")
        has_gaps = missing.any() and y.dtype.kind in "biuf"
        values = finite_floats(np.where(missing, 0, y) if has_gaps else y, "target", first)
        if self.task == "multilabel" and not (fits := np.isin(values, (0, 1))).all():
            row, column = np.argwhere(~fits)[0]
            raise UserError(
                f"sample {first + row} has {values[row, column]:g} for a label, which must be 0 "
                "or 1."
            )
        return np.where(missing, np.float32("nan"), values) if has_gaps else values

    def _encode_classes(
        self, y: HostArray, missing: HostArray, first: int, may_mask: bool
    ) -> HostArray:
        """With `may_mask`, the label -1 marks a step or pixel that is not scored, and stays -1."""
        is_text = y.dtype.kind in "SU"
        self._types.add(LABEL_TYPES.get(y.dtype.kind, "str"))
        if not is_text:
            finite_floats(np.where(missing, 0, y), "label", first)
        scored = ~missing & (y != -1 if may_mask and not is_text else True)
        if self._given:
            y = y.astype(str) if is_text else y
            allowed = self._given if is_text else range(len(self._given))
            if not (fits := np.isin(y, allowed) | ~scored).all():
                at = tuple(np.argwhere(~fits)[0])
                raise UserError(
                    f"sample {first + at[0]} has the label {y[at]}, which is not a class."
                )
            if not is_text:
                return np.where(scored, y, np.int32(-1)).astype(np.int32)
        numbers = np.full(y.shape, -1, np.int32)
        numbers[scored] = self.classes.encode(y[scored])
        if len(self.classes.numbers) > MOST_CLASSES:
            raise UserError(f"there are over {MOST_CLASSES:,} classes. Is this a regression task?")
        return numbers

    def final_classes(self) -> tuple[tuple[str, ...], HostArray]:
        """Return the class names, and a table from provisional numbers to final ones."""
        return (self._given, np.arange(len(self._given))) if self._given else self.classes.sorted()

    def target_names(self, width: int) -> tuple[str, ...]:
        if self.shape and 0 < (channels := len(self.targets)) < width:
            return tuple(f"{self.targets[at % channels]}[{at // channels}]" for at in range(width))
        return self.targets or tuple(f"y{index}" for index in range(width))
