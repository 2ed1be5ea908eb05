"""Imports files of named arrays, such as npz and HDF5, as samples or as one recording each."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from hpcdl.data import HostArray, Shape
from hpcdl.data.import_report import ImportReport
from hpcdl.data.importers.common import Watcher, common_units, groups_of, import_each, trim_to_sleep
from hpcdl.data.importers.streams import ArrayStream
from hpcdl.data.labels import class_column, finite_floats, guess_task, label_name
from hpcdl.data.manifest import CLASS_TASKS, TaskName, grid_of
from hpcdl.data.preprocessing import ArraySettings
from hpcdl.data.scaling import Moments, quiet_moments
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, prefixed, some

NOT_SLEEP = {"0", "w", "wake", "-1"}
MOST_QUIET_VALUES = 1 << 23  # of a recording, which is searched in memory for its quietest stretch


class ArrayFile(Protocol):
    """An open file of named arrays."""

    def names(self) -> list[str]: ...

    def has(self, key: str) -> bool: ...

    def stream(self, key: str, transpose: bool, report: ImportReport | None = None) -> ArrayStream:
        """Return an array for reading in pieces. A scalar becomes an array of length 1."""


Opener: TypeAlias = Callable[[Path], AbstractContextManager[ArrayFile]]


@dataclass(frozen=True)
class ArrayOptions:
    """The options of `hpcdl import npz` and `hpcdl import hdf5`."""

    x: str = "x"
    y: str | Sequence[str] | None = "y"  # several keys are targets; None means no labels
    sequence: bool = False
    group: str | None = None
    task: TaskName | None = None
    trim_wake: int | None = None
    transpose: bool = False  # the axes of x are reversed, so that the samples come last
    unit: str | None = None  # the unit of x, which overrides any in the files
    weight: str | None = None
    allow_missing: bool = False

    @property
    def label_keys(self) -> Sequence[str]:
        return [self.y] if isinstance(self.y, str) else self.y or ()


class Arrays(NamedTuple):
    """The arrays of one file, which all have the same number of rows."""

    x: ArrayStream
    y: ArrayStream | None
    weights: ArrayStream | None = None

    def pieces(
        self, progress: Callable[[float], None]
    ) -> Iterator[tuple[HostArray, HostArray | None, HostArray | None]]:
        """Yield matching pieces of the inputs, the labels and the weights."""
        done = 0
        for x in self.x.pieces(self.y):
            y, weights = (each.take(len(x)) if each else None for each in (self.y, self.weights))
            yield x, y, weights
            done += len(x)
            progress(done / self.x.shape[0])


def import_arrays(
    paths: Sequence[Path],
    out: Path,
    opener: Opener,
    options: ArrayOptions,
    watcher: Watcher = Watcher(),
) -> None:
    """Import files of named arrays.

    Args:
        paths: The files.
        out: The new dataset's folder.
        opener: `open_npz` or `open_hdf5`.
        options: Which arrays to read, and how.
        watcher: Receives the progress, and decides whether bad files are skipped.

    Raises:
        UserError: If the options conflict, or a file is unreadable or unlike the ones before it.
    """
    if options.trim_wake is not None and not (options.sequence and options.y):
        raise UserError("--trim-wake needs --sequence, and labels.")
    groups, keys = groups_of(paths, options.group), options.label_keys
    if len(keys) > 1 and (options.task in CLASS_TASKS or options.trim_wake is not None):
        raise UserError(
            "classes need a single --y. Several make a regression task, or --task multilabel."
        )
    if len(set(keys)) < len(keys):
        raise UserError("--y names one array twice.")
    task = options.task or ("regress" if keys[1:] else guess_task(_all_labels(paths, opener, keys)))
    progress = (watcher if len(paths) == 1 else Watcher()).progress  # within a file
    with ShardWriter(out, task=task, allow_missing=options.allow_missing) as writer:

        def add(path: Path) -> None:
            with opener(path) as file:
                _append_file(writer, path, file, options, groups[path], progress)

        import_each(writer, paths, add, watcher)


def _append_file(
    writer: ShardWriter,
    path: Path,
    file: ArrayFile,
    options: ArrayOptions,
    group: str | None,
    progress: Callable[[float], None],
) -> None:
    report = writer.import_report
    y_keys = [_key(path, file, each, "--y") for each in options.label_keys]
    x_key = _key(path, file, options.x, "--x")
    weight_key = options.weight and _key(path, file, options.weight, "--weight")
    rate_keys = [key for key in file.names() if options.sequence and key.lower() == "fs"]

    x = file.stream(x_key, options.transpose, report)
    labels = [file.stream(key, False, report) for key in y_keys]
    y, names, label_units = _join_labels(labels, options, grid_of(x.shape[1:]))
    weights = file.stream(weight_key, False, report) if weight_key else None
    for each in filter(None, [y, weights]):
        x.check_paired(each)
    report.count("steps" if options.sequence else "samples", x.shape[0])
    used = {x_key, weight_key, *y_keys, *rate_keys}
    report.left_out("arrays", *(key for key in file.names() if key not in used))

    units = common_units(writer.units, [options.unit or x.unit], x.name)
    target_units = common_units(writer.target_units, () if options.unit else label_units, path)
    rate = _rate(file.stream(rate_keys[0], False)) if rate_keys else None
    settings = ArraySettings(options.x, rate, options.transpose)
    if isinstance(first := writer.preprocessing, ArraySettings) and first != settings:
        raise UserError(f"{path} has fs = {rate}, but the files before it have {first.rate}.")

    if names:
        writer.set_target_names(names)
    arrays = Arrays(x, y, weights)
    if options.sequence:
        _append_recording(writer, path, arrays, group, bool(rate), options.trim_wake, progress)
    else:
        for inputs, targets, weight in arrays.pieces(progress):
            writer.append(inputs, targets, group=group, source=str(path), weight=weight)
    writer.preprocessing, writer.units, writer.target_units = settings, units, target_units


def _join_labels(
    parts: Sequence[ArrayStream], options: ArrayOptions, grid: Shape
) -> tuple[ArrayStream | None, Sequence[str], list[str]]:
    """Return the label arrays as one, with its targets' names if there are several, and units."""
    keys, units = options.label_keys, [each.unit for each in parts]
    if len(parts) < 2:
        return next(iter(parts), None), (), units
    if not options.sequence and len(grid) > 1 and all(each.shape[1:] == grid for each in parts):
        return ArrayStream.as_channels(parts), keys, units * parts[0].width
    names, units = [], []
    for key, each in zip(keys, parts, strict=True):
        names += [f"{key}[{at}]" for at in range(each.width)] if each.width > 1 else [key]
        units += [each.unit] * each.width
    return ArrayStream.side_by_side(parts), names, units


def _append_recording(
    writer: ShardWriter,
    path: Path,
    arrays: Arrays,
    group: str | None,
    is_signal: bool,
    trim_wake: int | None,
    progress: Callable[[float], None],
) -> None:
    shape = arrays.x.shape
    kept = everything = slice(0, shape[0])
    if arrays.y and trim_wake is not None:
        labels = arrays.y.whole()
        with prefixed(f"{path}: "):
            labels = class_column(labels)
        is_asleep = [label_name(each).lower() not in NOT_SLEEP for each in labels.tolist()]
        kept = trim_to_sleep(np.array(is_asleep), trim_wake, path, writer.import_report)
        arrays = arrays._replace(y=ArrayStream.from_array(arrays.y.name, labels))

    done, untrimmed, features = 0, None, []
    has_features = len(shape) <= 2 and not is_signal and math.prod(shape) <= MOST_QUIET_VALUES
    for x, y, weights in arrays.pieces(progress):
        steps = _as_signal(x) if is_signal else x
        part = slice(max(kept.start - done, 0), max(kept.stop - done, 0))
        if len(x[part]):
            if x.dtype.kind == "f":  # here, so that a NaN is reported at its place in the file
                with prefixed(f"{path}: "):
                    finite_floats(x[part], "input", done + part.start)
            writer.append_recording(
                steps[part],
                None if y is None else y[part],
                group=group,
                source=str(path),
                continues=done > kept.start,
                weight=None if weights is None else weights[part],
            )
        if kept != everything and x.dtype.kind in "biuf":
            untrimmed = untrimmed or Moments(steps.shape[-1] if steps.ndim > 1 else 1)
            untrimmed.add(finite := steps[np.isfinite(steps).reshape(len(x), -1).all(axis=1)])
            features += [finite.reshape(-1, math.prod(shape[1:]))] if has_features else []
        done += len(x)
    if untrimmed:
        quiet = quiet_moments(np.concatenate(features)) if features else None
        writer.set_untrimmed_moments(untrimmed, quiet)
    if is_signal and len(shape) == 3 and shape[1] < shape[2]:
        what = "signals turned to have their shorter axis, the channels, last"
        writer.import_report.changed(what, path)


def _rate(array: ArrayStream) -> float | None:
    """Read `fs`, the array in which files of raw signals usually give their sampling rate."""
    if array.dtype.kind not in "iuf":
        return None
    if not 0 < (rate := float(array.take(1).flat[0])) < np.inf:
        raise UserError(f"{array.name} is {rate}, which is not a sampling rate.")
    return rate


def _as_signal(steps: HostArray) -> HostArray:
    """Reshape to [step][sample][channel], taking the shorter axis to be the channels."""
    if steps.ndim == 2:
        return steps[:, :, None]
    return steps.swapaxes(1, 2) if steps.ndim == 3 and steps.shape[1] < steps.shape[2] else steps


def _key(path: Path, file: ArrayFile, wanted: str, option: str) -> str:
    """Find an array's name in any letter case."""
    keys, wanted = file.names(), wanted.lstrip("/")
    matches = (
        [wanted] if file.has(wanted) else [key for key in keys if key.lower() == wanted.lower()]
    )
    if len(matches) != 1:
        raise UserError(
            f"{path} has no array {wanted!r}. It holds: {some(keys) or 'none'}. "
            f"Name one with {option}."
        )
    return matches[0]


def _all_labels(paths: Sequence[Path], opener: Opener, keys: Sequence[str]) -> Iterator[HostArray]:
    for path in paths if keys else ():
        with suppress(UserError), opener(path) as file:  # the import itself reports it
            yield from file.stream(_key(path, file, keys[0], "--y"), False).pieces()
