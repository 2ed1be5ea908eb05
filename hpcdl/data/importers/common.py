"""What importers share: going through files, skipping bad ones on request, groups, trimming."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

import numpy as np

from hpcdl.data.account import Account
from hpcdl.data.alignment import same_unit
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, WriteError
from hpcdl.native.backends.base import HostArray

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
            writer.account.left_out("bad files", str(error).rstrip("."))
        writer.account.count("files")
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


def round_sleep(is_asleep: HostArray, margin: int | None, name: object, account: Account) -> slice:
    """The steps from `margin` before the first of sleep to `margin` after the last."""
    if margin is None:
        return slice(0, len(is_asleep))
    asleep = np.flatnonzero(is_asleep)
    if not len(asleep):
        raise UserError(f"{name} has no sleep to trim the wake to. Import it without --trim-wake.")
    start, stop = max(int(asleep[0]) - margin, 0), min(int(asleep[-1]) + margin + 1, len(is_asleep))
    account.left_out("steps outside the night, by --trim-wake", count=len(is_asleep) - stop + start)
    return slice(start, stop)


def common_units(earlier: tuple[str, ...], units: Sequence[str], name: object) -> tuple[str, ...]:
    """Of the files so far. One that is not known takes that of the others."""
    for before, unit in zip(earlier, units, strict=False):
        if not same_unit(before, unit):
            raise UserError(
                f"{name} has values in {unit!r}, but the files before it have {before!r}. Convert "
                "them, or if the unit is the same, give --unit."
            )
    known = tuple(before or unit for before, unit in zip_longest(earlier, units, fillvalue=""))
    return known if any(known) else ()
