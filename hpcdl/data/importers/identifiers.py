"""Finds the columns that number a table's rows or name its subjects, and so are no inputs.

In a sorted table such a column gives the label away, and a model learns nothing from it.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hpcdl.errors import UserError

MOST_COMPARED = 10_000  # values, in the search for one that repeats
FEWEST_NUMBERED = 50  # rows; fewer may count up by chance
_ID = re.compile(
    r"(?i:unnamed: 0(\.\d+)?|index|idx|level_0|uuid|#|row[ _-]?(no|num|number)?|(.*[ _.-])?id)"
    r"|.*[a-z]I[Dd]"
)
_COUNT = re.compile(r"\s*(\d{1,18})(?:[.,]0+)?\s*")


@dataclass
class _Column:
    values: set[str] = field(default_factory=set)
    lowest: int = 10**18
    highest: int = 0

    def is_new(self, cell: str) -> bool:
        is_new = cell not in self.values
        if len(self.values) < MOST_COMPARED:
            self.values.add(cell)
        return is_new

    def may_count(self, cell: str) -> bool:
        if not (found := _COUNT.fullmatch(cell)):
            return False
        number = int(found[1])
        self.lowest, self.highest = min(self.lowest, number), max(self.highest, number)
        return True


class Identifiers:
    """Watches some columns, each until it repeats a value."""

    def __init__(self, names: Sequence[str], columns: Iterable[int]) -> None:
        self._names, self._rows = names, 0
        self._distinct = {column: _Column() for column in columns}
        self._named = {column for column in self._distinct if _ID.fullmatch(names[column])}

    def add(self, cells: list[str]) -> None:
        self._rows += 1
        self._distinct = {
            at: column
            for at, column in self._distinct.items()
            if column.is_new(cells[at]) and (at in self._named or column.may_count(cells[at]))
        }

    def checked(self, path: object) -> set[int]:
        """Return the columns that are surely IDs, and refuse any that may be."""
        for at in sorted(self._named - self._distinct.keys()):
            name = self._names[at]
            raise UserError(
                f"{path}: the column {name!r} looks like an ID that several rows share, by which "
                f"a model could recognise them. Give --group {name!r} if it is the subject, or "
                f"--drop {name!r}, or --keep {name!r} if it is an input."
            )
        for at, column in self._distinct.items():
            counts_rows = column.lowest <= 1 and column.highest - column.lowest + 1 == self._rows
            if counts_rows and self._rows >= FEWEST_NUMBERED and at not in self._named:
                name = self._names[at]
                raise UserError(
                    f"{path}: the column {name!r} numbers the rows, which gives the labels of a "
                    f"sorted table away. Give --drop {name!r}, or --keep {name!r} if it is an "
                    "input."
                )
        return self._named
