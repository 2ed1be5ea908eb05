"""Files of named arrays, npz and HDF5 alike: as samples, or as one recording each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.importers.common import Watcher, groups_of, import_each, round_sleep
from hpcdl.data.importers.streams import ArrayStream
from hpcdl.data.labels import class_column, finite_floats, guess_task, label_name
from hpcdl.data.manifest import TaskName
from hpcdl.data.preprocessing import ArraySettings
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, prefixed, some

NOT_SLEEP = {"0", "w", "wake", "-1"}


class ArrayFile(Protocol):
    def names(self) -> list[str]: ...

    def stream(self, key: str, transpose: bool) -> ArrayStream:
        """A single number comes as an array of one."""


Opener: TypeAlias = Callable[[Path], AbstractContextManager[ArrayFile]]


@dataclass(frozen=True)
class ArrayOptions:
    x: str = "x"
    y: str | None = "y"  # None for unlabelled data
    sequence: bool = False
    group: str | None = None
    task: TaskName | None = None
    trim_wake: int | None = None
    transpose: bool = False  # x has its axes the other way round, the samples last


def import_arrays(
    paths: Sequence[Path],
    out: Path,
    opener: Opener,
    options: ArrayOptions,
    watcher: Watcher = Watcher(),
) -> None:
    if options.trim_wake is not None and not (options.sequence and options.y):
        raise UserError("--trim-wake needs --sequence, and labels.")
    groups = groups_of(paths, options.group)
    task = options.task or guess_task(_all_labels(paths, opener, options.y))
    with ShardWriter(out, task=task) as writer:

        def add(path: Path) -> None:
            with opener(path) as file:
                shares = _append(writer, path, file, options, groups[path])
                for share in shares:
                    if len(paths) == 1:
                        watcher.progress(share)

        import_each(writer, paths, add, watcher)


def _append(
    writer: ShardWriter, path: Path, file: ArrayFile, options: ArrayOptions, group: str | None
) -> Iterator[float]:
    """Yields the share of the file that is done."""
    x = file.stream(_key(path, file, options.x, "--x"), options.transpose)
    y = file.stream(_key(path, file, options.y, "--y"), False) if options.y else None
    if y:
        x.check_paired(y)
    rate = _rate(file) if options.sequence else None
    settings = ArraySettings(options.x, rate, options.transpose)
    if isinstance(first := writer.preprocessing, ArraySettings) and first != settings:
        raise UserError(f"{path} has fs = {rate}, but the files before it have {first.rate}.")
    kept = slice(0, x.shape[0])
    if y and options.trim_wake is not None:
        labels = y.whole()
        with prefixed(f"{path}: "):
            labels = class_column(labels)
        is_asleep = np.array(
            [label_name(each).lower() not in NOT_SLEEP for each in labels.tolist()]
        )
        kept, y = (
            round_sleep(is_asleep, options.trim_wake, path),
            ArrayStream.from_array(y.name, labels),
        )

    done = 0
    for piece in x.pieces(y):
        part = slice(max(kept.start - done, 0), max(kept.stop - done, 0))
        targets = y.take(len(piece))[part] if y else None
        if not options.sequence:
            writer.append(piece, targets, group=group, source=str(path))
        elif len(piece[part]):
            if piece.dtype.kind == "f":  # the writer's count knows neither trimming nor turned axes
                with prefixed(f"{path}: "):
                    finite_floats(piece[part], "input", done + part.start)
            steps = _as_signal(piece[part]) if rate else piece[part]
            later = done > kept.start
            writer.append_recording(steps, targets, group=group, source=str(path), continues=later)
        done += len(piece)
        yield done / x.shape[0]
    writer.preprocessing = settings


def _rate(file: ArrayFile) -> float | None:
    """The usual per-night files hold raw signals, and give their sampling rate as `fs`."""
    key = next((key for key in file.names() if key.lower() == "fs"), None)
    if key and (rates := file.stream(key, False)).dtype.kind in "iuf":
        if not 0 < (rate := float(rates.take(1).flat[0])) < np.inf:
            raise UserError(f"{rates.name} is {rate}, which is no sampling rate.")
        return rate
    return None


def _as_signal(steps: HostArray) -> HostArray:
    """[step][sample][channel], from that, from [step][channel][sample] or from one channel."""
    if steps.ndim == 2:
        return steps[:, :, None]
    return steps.swapaxes(1, 2) if steps.ndim == 3 and steps.shape[1] < steps.shape[2] else steps


def _key(path: Path, file: ArrayFile, wanted: str, option: str) -> str:
    keys, wanted = file.names(), wanted.lstrip("/")
    matches = [wanted] if wanted in keys else [key for key in keys if key.lower() == wanted.lower()]
    if len(matches) != 1:
        raise UserError(
            f"{path} has no array {wanted!r}. It holds: {some(keys) or 'none'}. "
            f"Name one with {option}."
        )
    return matches[0]


def _all_labels(paths: Sequence[Path], opener: Opener, key: str | None) -> Iterator[HostArray]:
    for path in paths if key else ():
        with suppress(UserError), opener(path) as file:  # the import itself reports it
            yield from file.stream(_key(path, file, str(key), "--y"), False).pieces()
