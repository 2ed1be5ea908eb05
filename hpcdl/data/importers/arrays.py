"""Files of named arrays, npz and HDF5 alike: as samples, or as one recording each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from hpcdl.data.account import Account
from hpcdl.data.importers.common import Watcher, common_units, groups_of, import_each, round_sleep
from hpcdl.data.importers.streams import ArrayStream
from hpcdl.data.labels import class_column, finite_floats, guess_task, label_name
from hpcdl.data.manifest import TaskName, grid_of
from hpcdl.data.preprocessing import ArraySettings
from hpcdl.data.scaling import Moments
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, prefixed, some
from hpcdl.native.backends.base import HostArray

NOT_SLEEP = {"0", "w", "wake", "-1"}


class ArrayFile(Protocol):
    def names(self) -> list[str]: ...

    def has(self, key: str) -> bool: ...

    def stream(self, key: str, transpose: bool, account: Account | None = None) -> ArrayStream:
        """A single number comes as an array of one."""


Opener: TypeAlias = Callable[[Path], AbstractContextManager[ArrayFile]]


@dataclass(frozen=True)
class ArrayOptions:
    x: str = "x"
    y: str | Sequence[str] | None = "y"  # several are targets, and None is unlabelled data
    sequence: bool = False
    group: str | None = None
    task: TaskName | None = None
    trim_wake: int | None = None
    transpose: bool = False  # x has its axes the other way round, the samples last
    unit: str | None = None  # of x, in place of what the files say
    weight: str | None = None
    allow_missing: bool = False

    @property
    def label_keys(self) -> Sequence[str]:
        return [self.y] if isinstance(self.y, str) else self.y or ()


def import_arrays(
    paths: Sequence[Path],
    out: Path,
    opener: Opener,
    options: ArrayOptions,
    watcher: Watcher = Watcher(),
) -> None:
    if options.trim_wake is not None and not (options.sequence and options.y):
        raise UserError("--trim-wake needs --sequence, and labels.")
    groups, keys = groups_of(paths, options.group), options.label_keys
    if keys[1:] and (options.task in ("classify", "segment") or options.trim_wake is not None):
        raise UserError(
            "classes need a single --y. Several make a regression task, or --task multilabel."
        )
    if len(set(keys)) < len(keys):
        raise UserError("--y names one array twice.")
    task = options.task or ("regress" if keys[1:] else guess_task(_all_labels(paths, opener, keys)))
    with ShardWriter(out, task=task, allow_missing=options.allow_missing) as writer:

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
    account, keys = writer.account, [_key(path, file, each, "--y") for each in options.label_keys]
    x = file.stream(x_key := _key(path, file, options.x, "--x"), options.transpose, account)
    parts = [file.stream(key, False, account) for key in keys]
    grid = () if options.sequence else grid_of(x.shape[1:])
    are_fields = len(grid) > 1 and all(each.shape[1:] == grid for each in parts)
    join = ArrayStream.as_channels if are_fields else ArrayStream.side_by_side
    y = join(parts) if parts[1:] else next(iter(parts), None)
    weight_key = options.weight and _key(path, file, options.weight, "--weight")
    weights = file.stream(weight_key, False, account) if weight_key else None
    units = common_units(writer.units, [options.unit or x.unit], x.name)
    own = [each.unit for each in parts for _ in range(each.width if parts[1:] else 1)]
    if are_fields and parts[1:]:
        own = [each.unit for each in parts] * parts[0].width
    target_units = common_units(writer.target_units, () if options.unit else own, path)
    account.count("steps" if options.sequence else "samples", x.shape[0])
    used = {
        x_key,
        weight_key,
        *keys,
        *(key for key in file.names() if options.sequence and key.lower() == "fs"),
    }
    account.left_out("arrays", *(key for key in file.names() if key not in used))
    if parts[1:]:
        names = options.label_keys
        writer.name_targets(names if are_fields else _target_names(names, parts))
    for each in filter(None, [y, weights]):
        x.check_paired(each)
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
            round_sleep(is_asleep, options.trim_wake, path, account),
            ArrayStream.from_array(y.name, labels),
        )

    done, whole = 0, None
    for piece in x.pieces(y):
        part = slice(max(kept.start - done, 0), max(kept.stop - done, 0))
        targets = y.take(len(piece))[part] if y else None
        weight = weights.take(len(piece))[part] if weights else None
        if not options.sequence:
            writer.append(piece, targets, group=group, source=str(path), weight=weight)
        elif len(piece[part]):
            if piece.dtype.kind == "f":  # the writer's count knows neither trimming nor turned axes
                with prefixed(f"{path}: "):
                    finite_floats(piece[part], "input", done + part.start)
            steps = _as_signal(piece[part]) if rate else piece[part]
            later = done > kept.start
            writer.append_recording(
                steps, targets, group=group, source=str(path), continues=later, weight=weight
            )
        if kept != slice(0, x.shape[0]) and piece.dtype.kind in "biuf":
            steps = (
                _as_signal(piece) if rate else piece.reshape(len(piece), *piece.shape[1:] or [1])
            )
            whole = whole or Moments(steps.shape[-1])
            whole.add(steps[np.isfinite(steps).all(axis=tuple(range(1, steps.ndim)))])
        done += len(piece)
        yield done / x.shape[0]
    if whole:
        writer.was_trimmed_from(whole)
    if rate and len(x.shape) == 3 and x.shape[1] < x.shape[2]:
        account.changed("signals turned to have their shorter axis, the channels, last", path)
    writer.preprocessing, writer.units, writer.target_units = settings, units, target_units


def _target_names(keys: Sequence[str], parts: Sequence[ArrayStream]) -> list[str]:
    pairs = zip(keys, parts, strict=True)
    return [f"{k}[{at}]" if each.width > 1 else k for k, each in pairs for at in range(each.width)]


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
