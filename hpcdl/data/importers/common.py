"""What importers share: going through files, skipping bad ones on request, groups, trimming."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, WriteError

T = TypeVar("T")


def _ignore(share: float) -> None:
    pass


@dataclass(frozen=True)
class Watcher:
    progress: Callable[[float], None] = _ignore  # is told the share of the work that is done
    skipped: Callable[[str], None] | None = None  # is told why; without it, a bad file is an error


def import_each(
    writer: ShardWriter, items: Sequence[T], add: Callable[[T], None], watcher: Watcher
) -> None:
    for index, item in enumerate(items):
        try:
            with writer.all_or_nothing():
                add(item)
        except UserError as error:
            if watcher.skipped is None or isinstance(error, WriteError):
                raise
            watcher.skipped(str(error))
        watcher.progress((index + 1) / len(items))


def groups_of(paths: Sequence[Path], pattern: str | None) -> dict[Path, str | None]:
    """The subject or speaker in each file's name: the pattern's first group."""
    if pattern is None:
        return dict.fromkeys(paths)
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--group {pattern!r} is not a regular expression: {error}.") from error
    if not expression.groups:
        raise UserError(f"--group {pattern!r} needs parentheses round the subject's part.")
    groups: dict[Path, str | None] = {}
    for path in paths:
        match = expression.search(path.name)
        if not match or not match[1]:
            raise UserError(f"--group {pattern!r} finds no subject in the name {path.name}.")
        groups[path] = match[1]
    return groups


def round_sleep(is_asleep: HostArray, margin: int | None, name: object) -> slice:
    """The steps from `margin` before the first of sleep to `margin` after the last."""
    if margin is None:
        return slice(0, len(is_asleep))
    asleep = np.flatnonzero(is_asleep)
    if not len(asleep):
        raise UserError(f"{name} has no sleep to trim the wake to. Import it without --trim-wake.")
    return slice(max(int(asleep[0]) - margin, 0), min(int(asleep[-1]) + margin + 1, len(is_asleep)))
