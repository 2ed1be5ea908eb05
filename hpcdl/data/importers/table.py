"""Reads delimited text as people and spreadsheets save it."""

import csv
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

from hpcdl.errors import UserError, suggest
from hpcdl.files import open_text

TABLES = {".csv", ".tsv", ".txt"}
DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # rows; a title and notes may come first
LONGEST_LINE = 1 << 22  # characters


def tidy(cell: str) -> str:
    """Runs of any kind of space become one, and an accent has one spelling."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.replace("\ufeff", "").replace("\u200b", ""))
    return " ".join(cell.split())


def column_key(name: str) -> str:
    return " ".join(tidy(name).casefold().replace("_", " ").replace("-", " ").split())


class Table:
    """A file's header and rows. The header is the first wide row that has the `required` names."""

    def __init__(self, path: Path, required: Sequence[str]) -> None:
        self.path = path
        with open_text(path) as file:
            starts = {each: self._start(file, each) for each in DELIMITERS}
        if not any(starts.values()):
            self.delimiter = DELIMITERS[0]
            next(self._records(), None)  # says why, if there is a row that cannot be read
            raise UserError(f"{path} is empty.")
        headers = {each: _header(rows, required) for each, rows in starts.items()}
        self.delimiter = max(DELIMITERS, key=lambda each: headers[each][0])
        _, self.header_line, cells = headers[self.delimiter]
        self.names = [tidy(cell) for cell in cells]
        for name in required:
            self.column(name)

    def column(self, name: str) -> int:
        """A column's place, whatever its letter case and spacing."""
        exact = [index for index, each in enumerate(self.names) if each == name]
        found = exact or [
            i for i, each in enumerate(self.names) if column_key(each) == column_key(name)
        ]
        if not found:
            raise UserError(
                f"{self.path}, line {self.header_line}: the header has no column {name!r}. "
                + suggest(name, filter(None, self.names))
            )
        if len(found) > 1:
            raise UserError(
                f"{self.path}, line {self.header_line}: the header has {len(found)} columns "
                f"named {name!r}. Rename some."
            )
        return found[0]

    def has(self, name: str) -> bool:
        return column_key(name) in map(column_key, self.names)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row below the header that is not empty, with its line number."""
        width, header = len(self.names), list(map(column_key, self.names))
        for line, cells in self._records():
            if line <= self.header_line:
                continue
            if any(map(tidy, cells[width:])) or any(self.names[len(cells) :]):
                raise UserError(
                    f"{self.path}, line {line}: the row has {len(cells)} cells, but the header "
                    f"has {width}. Mend or remove the row."
                )
            if column_key(cells[0]) == header[0] and list(map(column_key, cells)) == header:
                continue  # files that were joined repeat their header
            yield line, cells[:width] + [""] * (width - len(cells))

    def _start(self, file: TextIO, delimiter: str) -> list[tuple[int, list[str]]]:
        """The first rows, for as long as they can be read with this delimiter."""
        file.seek(0)
        reader = csv.reader(self._lines(file, []), delimiter=delimiter, skipinitialspace=True)
        rows: list[tuple[int, list[str]]] = []
        with suppress(csv.Error):
            for cells in islice(filter(_is_filled, reader), HEADER_WITHIN):
                rows.append((reader.line_num, cells))
        return rows

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        read = partial(csv.reader, delimiter=self.delimiter, skipinitialspace=True)
        line = 1
        taken: list[str] = []
        with open_text(self.path) as file:
            try:
                for cells in read(self._lines(file, taken)):
                    if len(taken) > 1:  # a stray quote would swallow the rows below it
                        next(read(taken, strict=True))
                    if _is_filled(cells):
                        yield line, cells
                    line += len(taken)
                    taken.clear()
            except csv.Error as error:
                raise UserError(
                    f"{self.path}, line {line}: {error}. Is a quote left open?"
                ) from error

    def _lines(self, file: TextIO, taken: list[str]) -> Iterator[str]:
        """Each line is also added to `taken`."""
        for number, text in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), 1):
            if len(text) > LONGEST_LINE:
                raise UserError(
                    f"{self.path}, line {number} is over the limit of {LONGEST_LINE:,} characters. "
                    "Save so wide a table as npz."
                )
            taken.append(text)
            yield text


def _is_filled(cells: list[str]) -> bool:
    return any(cell.strip("\x1a \t\xa0") for cell in cells)


def _header(
    rows: list[tuple[int, list[str]]], required: Sequence[str]
) -> tuple[tuple[int, ...], int, list[str]]:
    """How good the likeliest header is, its line and its cells."""
    if not rows:
        return (), 0, []
    filled = [sum(map(bool, map(tidy, cells))) for _, cells in rows]
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    wanted = set(map(column_key, required))

    def merit(index: int) -> tuple[int, int]:
        # pandas writes an index column with no name.
        has_index = filled[index] > 1 and not tidy(rows[index][1][0])
        is_wide = filled[index] + has_index >= usual
        return len(wanted & set(map(column_key, rows[index][1]))), is_wide

    best = max(range(len(rows)), key=merit)
    # Decimal commas split the rows too, but not the header.
    alike = sum(len(cells) == len(rows[best][1]) > 1 for _, cells in rows[best:])
    return (merit(best)[0], alike, filled[best]), *rows[best]
