"""Reads delimited text as people and spreadsheets save it."""

import csv
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from hpcdl.errors import UserError, suggest
from hpcdl.files import open_text

DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # rows; a title and notes may come first


def tidy(cell: str) -> str:
    cell = cell.strip()
    return cell if cell.isascii() else unicodedata.normalize("NFC", cell.strip("\ufeff\u200b"))


def _key(name: str) -> str:
    return " ".join(tidy(name).casefold().replace("_", " ").replace("-", " ").split())


class Table:
    """A file's header and rows. The header is the first wide row that has the `required` names."""

    def __init__(self, path: Path, required: Sequence[str]) -> None:
        self.path = path
        starts = {each: list(islice(self._lines(each), HEADER_WITHIN)) for each in DELIMITERS}
        if not starts[","]:
            raise UserError(f"{path} is empty.")
        headers = {each: _header(rows, required) for each, rows in starts.items()}
        self.delimiter = max(DELIMITERS, key=lambda each: headers[each][0])
        _, self._header_line, cells = headers[self.delimiter]
        self.names = [tidy(cell) for cell in cells]
        for name in required:
            self.column(name)

    def column(self, name: str) -> int:
        """A column's place, whatever its letter case and spacing."""
        exact = [index for index, each in enumerate(self.names) if each == name]
        found = exact or [i for i, each in enumerate(self.names) if _key(each) == _key(name)]
        if not found:
            raise UserError(
                f"{self.path}, line {self._header_line}: the header has no column {name!r}. "
                + suggest(name, filter(None, self.names))
            )
        if len(found) > 1:
            raise UserError(f"{self.path} has {len(found)} columns named {name!r}. Rename some.")
        return found[0]

    def has(self, name: str) -> bool:
        return _key(name) in map(_key, self.names)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row below the header that is not empty, with its line number."""
        width, header = len(self.names), list(map(_key, self.names))
        for line, cells in self._lines(self.delimiter):
            if line <= self._header_line:
                continue
            if any(map(tidy, cells[width:])) or any(self.names[len(cells) :]):
                raise UserError(
                    f"{self.path}, line {line}: the row has {len(cells)} cells, but the header "
                    f"has {width}. Mend or remove the row."
                )
            if _key(cells[0]) == header[0] and list(map(_key, cells)) == header:
                continue  # files that were joined repeat their header
            yield line, cells[:width] + [""] * (width - len(cells))

    def _lines(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        with open_text(self.path) as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            try:
                for cells in reader:
                    if any(cell.strip("\x1a \t\xa0") for cell in cells):
                        yield reader.line_num, cells
            except csv.Error as error:
                raise UserError(
                    f"{self.path}, line {reader.line_num}: {error}. Is a quote left open?"
                ) from error


def _header(
    rows: list[tuple[int, list[str]]], required: Sequence[str]
) -> tuple[tuple[int, int], int, list[str]]:
    """How good the likeliest header is, its line and its cells."""
    if not rows:
        return (0, 0), 0, []
    filled = [sum(map(bool, map(tidy, cells))) for _, cells in rows]
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    wanted = set(map(_key, required))

    def merit(index: int) -> tuple[int, int]:
        # One short of the usual width allows for the unnamed index column that pandas writes.
        is_wide = filled[index] >= max(usual - 1, min(usual, 2))
        return len(wanted & set(map(_key, rows[index][1]))), is_wide

    best = max(range(len(rows)), key=merit)
    return (merit(best)[0], filled[best]), *rows[best]
