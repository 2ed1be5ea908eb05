"""Writes a dataset in bounded memory. It appears whole or not at all."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Self

import h5py
import numpy as np
from numpy.typing import ArrayLike

from hpcdl.backends.base import HostArray
from hpcdl.data.labels import MOST_CLASSES, Vocabulary, class_column
from hpcdl.data.manifest import (
    FORMAT,
    VERSION,
    Manifest,
    Schema,
    Shard,
    Source,
    TaskName,
    checksum,
    write_manifest,
)
from hpcdl.errors import UserError
from hpcdl.files import PathLike, explained, flush_to_disk, refuse_occupied, written_whole

SHARD_BYTES = 64 << 20


class ShardWriter:
    """Builds a dataset from arrays.

        with ShardWriter("train") as writer:
            for x, y in pieces:
                writer.append(x, y)

    Without a `task`, floating-point labels are regression targets and others are classes. With
    `classes`, labels are those names or their positions. `features` and `targets` name columns.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        task: TaskName | None = None,
        classes: Sequence[str] = (),
        features: Sequence[str] = (),
        targets: Sequence[str] = (),
        shard_bytes: int = SHARD_BYTES,
    ) -> None:
        if task not in ("classify", "regress", None) or (classes and task == "regress"):
            raise UserError('the task must be "classify", or "regress" with no classes.')
        if len(set(classes)) < len(classes):
            raise UserError("each class may be named only once.")
        self.path = Path(path).resolve()
        self._task: TaskName | None = "classify" if classes else task
        self._given_classes = tuple(map(str, classes))
        self._features, self._targets = tuple(features), tuple(targets)
        self._shard_bytes = shard_bytes
        self._classes, self._groups = Vocabulary(self._given_classes), Vocabulary()
        self._sources: list[Source] = []
        self._buffers: dict[str, HostArray] = {}  # the shard being filled
        self._filled = 0
        self._shard_sizes: list[int] = []
        self._closed = False

        refuse_occupied(self.path)
        self._publication = ExitStack()
        self._draft = self._publication.enter_context(written_whole(self.path))
        with explained("write", self.path):
            self._draft.mkdir()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self.discard()

    def append(
        self,
        x: ArrayLike,
        y: ArrayLike | None = None,
        *,
        group: ArrayLike | None = None,
        source: str = "arrays",
    ) -> None:
        """Adds samples, one for each index of the first axis. Unlabelled ones have no `y`.

        `group` is the subject or speaker: one for all these samples, or one for each.
        """
        if self._closed:
            raise UserError(f"the writer of {self.path} is closed.")
        known = self._sources and self._sources[-1].name == source
        current = self._sources[-1] if known else Source(source, 0)
        try:
            columns = self._columns(np.asarray(x), y, group, first=current.samples)
        except UserError as error:
            raise UserError(f"{source}: {error}") from error
        if not known:
            self._sources.append(current)
        current.samples += len(columns["x"])
        self._buffer(columns)

    def close(self) -> None:
        """Publishes the dataset."""
        if self._closed:
            return
        self._closed = True
        with self._publication:
            self._write_shard()
            if not self._shard_sizes:
                raise UserError(f"there are no samples to write to {self.path}.")
            write_manifest(self._draft, self._finish_shards())
            for path in self._draft.iterdir():
                flush_to_disk(path)

    def discard(self) -> None:
        """Removes what was written so far."""
        self._closed = True
        self._publication.__exit__(GeneratorExit, GeneratorExit(), None)

    def _columns(
        self, x: HostArray, y: ArrayLike | None, group: ArrayLike | None, first: int
    ) -> dict[str, HostArray]:
        if x.ndim == 0 or 0 in x.shape[1:]:
            raise UserError(f"the inputs have shape {x.shape}, which holds no features.")
        if x.ndim == 1:
            x = x[:, None]
        if self._features and x.shape[1:] != (len(self._features),):
            raise UserError(f"{len(self._features)} features are named, but x is {x.shape}.")
        as_bytes = x.dtype == np.uint8 and self._buffers.get("x", x).dtype == np.uint8
        columns = {"x": x if as_bytes else _finite_floats(x, "input", first)}
        if y is not None:
            columns["y"] = self._labels(_one_each(y, len(x), "labels"), first)
        if group is not None:
            groups = np.full(len(x), group) if np.ndim(group) == 0 else group
            columns["group"] = self._groups.encode(_one_each(groups, len(x), "groups").reshape(-1))
        if self._buffers and _layout(columns) != _layout(self._buffers):
            raise UserError(
                f"these samples have {_layout(columns)}, but those before them have "
                f"{_layout(self._buffers)}. Make them alike."
            )
        return columns

    def _labels(self, y: HostArray, first: int) -> HostArray:
        self._task = self._task or ("regress" if y.dtype.kind == "f" else "classify")
        if self._task == "regress":
            width = int(np.prod(y.shape[1:]))
            if self._targets and len(self._targets) != width:
                raise UserError(f"{len(self._targets)} targets are named, but y is {y.shape}.")
            return _finite_floats(y.reshape(len(y), width), "target", first)
        y = class_column(y)
        if y.dtype.kind not in "SU":
            _finite_floats(y, "label", first)
        if self._given_classes:
            is_text = y.dtype.kind in "SU"
            y = y.astype(str) if is_text else y
            allowed = self._given_classes if is_text else range(len(self._given_classes))
            if not (fits := np.isin(y, allowed)).all():
                row = int(fits.argmin())
                raise UserError(f"sample {first + row} has the label {y[row]}, which is no class.")
            if not is_text:
                return y.astype(np.int32)
        numbers = self._classes.encode(y)
        if len(self._classes.numbers) > MOST_CLASSES:
            raise UserError(f"there are over {MOST_CLASSES:,} classes. Is this a regression task?")
        return numbers

    def _buffer(self, columns: dict[str, HostArray]) -> None:
        if not self._buffers:
            row_bytes = sum(np.prod(v.shape[1:], dtype=int) * v.itemsize for v in columns.values())
            rows = max(1, self._shard_bytes // row_bytes)
            self._buffers = {k: np.empty((rows, *v.shape[1:]), v.dtype) for k, v in columns.items()}
        done, capacity = 0, len(self._buffers["x"])
        while count := min(len(columns["x"]) - done, capacity - self._filled):
            for name, values in columns.items():
                self._buffers[name][self._filled :][:count] = values[done : done + count]
            done += count
            self._filled += count
            if self._filled == capacity:
                self._write_shard()

    def _shard_path(self, index: int) -> Path:
        return self._draft / f"shard-{index:05d}.h5"

    def _write_shard(self) -> None:
        if not self._filled:
            return
        path = self._shard_path(len(self._shard_sizes))
        # Through a Python file, a full disk is an ordinary OSError and HDF5 asks for no lock.
        with explained("write", self.path), path.open("w+b") as raw, h5py.File(raw, "w") as file:
            file.attrs.update(format=FORMAT, version=VERSION)
            for name, values in self._buffers.items():
                file[name] = values[: self._filled]
        self._shard_sizes.append(self._filled)
        self._filled = 0

    def _finish_shards(self) -> Manifest:
        """Renumbers classes into sorted order, then takes each shard's checksum."""
        classes, renumbered = self._classes.sorted()
        if self._given_classes:
            classes, renumbered = self._given_classes, np.arange(len(classes), dtype=np.int32)
        task = self._task if "y" in self._buffers else None
        counts = np.zeros(len(classes), np.int64)
        shards = []
        for index, samples in enumerate(self._shard_sizes):
            path = self._shard_path(index)
            if task == "classify":
                with path.open("r+b") as raw, h5py.File(raw, "r+") as file:
                    file["y"][...] = labels = renumbered[file["y"][...]]
                counts += np.bincount(labels, minlength=len(classes))
            shards.append(Shard(path.name, samples, path.stat().st_size, checksum(path)))
        targets: tuple[str, ...] = ()
        if task == "regress":
            targets = self._targets or tuple(f"y{i}" for i in range(self._buffers["y"].shape[1]))
        x = self._buffers["x"]
        return Manifest(
            samples=sum(self._shard_sizes),
            dtype="uint8" if x.dtype == np.uint8 else "float32",
            schema=Schema(x.shape[1:], task, classes, targets, self._features),
            class_counts=tuple(counts.tolist()),
            groups=tuple(self._groups.numbers),
            sources=tuple(self._sources),
            shards=tuple(shards),
        )


def _one_each(values: ArrayLike, count: int, noun: str) -> HostArray:
    array = np.atleast_1d(values)
    if len(array) != count:
        raise UserError(f"there are {count} inputs but {len(array)} {noun}.")
    return array.astype(str) if array.dtype == object else array


def _finite_floats(values: HostArray, noun: str, first: int) -> HostArray:
    if values.dtype.kind not in "biuf":
        raise UserError(f"each {noun} must be a real number, but their type is {values.dtype}.")
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32, copy=False)
    if not (finite := np.isfinite(floats)).all():
        row, *place = (int(i) for i in np.unravel_index(finite.argmin(), finite.shape))
        raise UserError(
            f"sample {first + row} has the {noun} {values[row, *place]}"
            f"{f' at {place}' if place else ''}, which is not a finite float32. "
            "Fill it in or remove the sample."
        )
    return floats


def _layout(columns: dict[str, HostArray]) -> str:
    return ", ".join(f"{name} {list(v.shape[1:])} {v.dtype}" for name, v in columns.items())
