"""What importers share: the loop over files, groups from file names, trimming and units."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.alignment import same_unit
from hpcdl.data.import_report import ImportReport
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, WriteError

T = TypeVar("T")


def _ignore(share: float) -> None:
    pass


@dataclass(frozen=True)
class Watcher:
    """Callbacks through which an import reports to its caller."""

    progress: Callable[[float], None] = _ignore  # receives the fraction that is done
    skipped: Callable[[str], None] | None = None  # if set, bad files are skipped and passed to it


def import_each(
    writer: ShardWriter, items: Sequence[T], add: Callable[[T], None], watcher: Watcher
) -> None:
    """Call `add` for each file, and undo whatever a bad file added before it failed."""
    for index, item in enumerate(items):
        try:
            with writer.transaction():
                add(item)
        except UserError as error:
            if watcher.skipped is None or isinstance(error, WriteError):
                raise
            watcher.skipped(str(error))
            writer.import_report.left_out("bad files", str(error).rstrip("."))
        writer.import_report.count("files")
        watcher.progress((index + 1) / len(items))
    writer.import_report.warn_of_letter_case("classes", writer.class_names)


def groups_of(paths: Sequence[Path], pattern: str | None) -> dict[Path, str | None]:
    """Return the subject of each file: what the pattern's first group matches in its name."""
    if pattern is None:
        return dict.fromkeys(paths)
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--group {pattern!r} is not a regular expression: {error}.") from error
    if not expression.groups:
        raise UserError(f"--group {pattern!r} needs parentheses around the subject's part.")
    groups: dict[Path, str | None] = {}
    for path in paths:
        match = expression.search(path.name)
        if not match or not match[1]:
            raise UserError(f"--group {pattern!r} finds no subject in the name {path.name}.")
        groups[path] = match[1]
    return groups


def trim_to_sleep(
    is_asleep: HostArray, margin: int | None, name: object, report: ImportReport
) -> slice:
    """Return the steps from `margin` before the first sleep to `margin` after the last."""
    if margin is None:
        return slice(0, len(is_asleep))
    asleep = np.flatnonzero(is_asleep)
    if not len(asleep):
        raise UserError(f"{name} has no sleep to trim the wake to. Import it without --trim-wake.")
    start, stop = max(int(asleep[0]) - margin, 0), min(int(asleep[-1]) + margin + 1, len(is_asleep))
    report.left_out("steps outside the night, by --trim-wake", count=len(is_asleep) - stop + start)
    return slice(start, stop)


def common_units(earlier: tuple[str, ...], units: Sequence[str], name: object) -> tuple[str, ...]:
    """Merge a file's units with those of earlier files, and refuse any that disagree."""
    for before, unit in zip(earlier, units, strict=False):
        if not same_unit(before, unit):
            raise UserError(
                f"{name} has values in {unit!r}, but the files before it have {before!r}. Convert "
                "them, or if the unit is the same, give --unit."
            )
    known = tuple(before or unit for before, unit in zip_longest(earlier, units, fillvalue=""))
    return known if any(known) else ()
