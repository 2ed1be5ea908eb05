"""Reads delimited text in the forms in which people and spreadsheets save it."""

import csv
import re
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator, MutableSequence, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from hpcdl.data.import_report import ImportReport
from hpcdl.errors import UserError, suggest
from hpcdl.files import NOT_TEXT, first_line_with, open_text, text_encoding
from hpcdl.text import column_key, tidy

TABLES = {".csv", ".tsv", ".txt"}
DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # rows; a title and notes may come first
LONGEST_LINE = 1 << 25  # characters
MOST_COLUMNS = 1_000_000
# Text in Windows-1252 does not contain the UTF-8 bytes of these characters by chance.
_SURELY_UTF_8 = re.compile("[\xa0-\xff\u2010-\u203a\ufeff]")


class Table:
    """A file's header and rows. The header is the first wide row with the `required` names."""

    def __init__(self, path: Path, required: Sequence[str]) -> None:
        self.path, self.names, self._has_quoting = path, list[str](), True
        with open_text(path) as file:
            if file.encoding == "cp1252" and not text_encoding.get():
                _refuse_mixed_encodings(path)
            starts = {each: self._start(file, each) for each in DELIMITERS}
        if not any(starts.values()):
            self.delimiter = DELIMITERS[0]
            next(self._records(ImportReport()), None)  # raises if a row cannot be read
            raise UserError(f"{path} is empty.")
        headers = {each: _header(rows, required) for each, rows in starts.items()}
        self.delimiter = max(DELIMITERS, key=lambda each: headers[each][0])
        _, self.header_line, cells = headers[self.delimiter]
        self.names = [tidy(cell) for cell in cells]
        self._places: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._places.setdefault(column_key(name), []).append(index)
        self._has_quoting = self.delimiter != "\t" or not self._has_quotes_as_text()
        for name in required:
            self.column(name)

    def column(self, name: str) -> int:
        """Return a column's index, ignoring the letter case and spacing of its name."""
        near = self._places.get(column_key(name), [])
        found = [index for index in near if self.names[index] == name] or near
        if not found:
            raise UserError(
                f"{self.path}, line {self.header_line}: the header has no column {name!r}. "
                + suggest(name, filter(None, self.names))
            )
        if len(found) > 1:
            raise UserError(
                f"{self.path}, line {self.header_line}: the header has {len(found)} columns "
                f"named {name!r}. Rename all but one."
            )
        return found[0]

    def has(self, name: str) -> bool:
        return column_key(name) in self._places

    def report_unused_columns(self, used: Container[int | None], report: ImportReport) -> None:
        unused = [index for index in range(len(self.names)) if index not in used]
        report.left_out("columns", *filter(None, (self.names[index] for index in unused)))
        if 0 in unused and not self.names[0]:
            report.left_out("unnamed first columns, taken for a row index", self.path)

    def rows(self, report: ImportReport | None = None) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of each non-empty row below the header."""
        width, header = len(self.names), list(map(column_key, self.names))
        report, above = report or ImportReport(), None
        for line, cells in self._records(report):
            if line <= self.header_line:
                report.left_out("rows above the header", *filter(None, [above]))
                above = self._at(line)
                continue
            if any(map(tidy, cells[width:])) or any(self.names[len(cells) :]):
                raise UserError(
                    f"{self.path}, line {line}: the row has {len(cells)} cells, but the header "
                    f"has {width}. Correct or remove the row."
                )
            if column_key(cells[0]) == header[0] and list(map(column_key, cells)) == header:
                report.left_out("rows that repeat the header", self._at(line))  # joined files
                continue
            yield line, cells[:width] + [""] * (width - len(cells))

    def _start(self, file: TextIO, delimiter: str) -> list[tuple[int, list[str]]]:
        """Return the first rows, as far as they can be read with this delimiter."""
        file.seek(0)
        reader = csv.reader(self._lines(file, []), delimiter=delimiter, skipinitialspace=True)
        rows: list[tuple[int, list[str]]] = []
        with suppress(csv.Error):
            for cells in islice(filter(_is_filled, reader), HEADER_WITHIN):
                rows.append((reader.line_num, cells))
        return rows

    def _at(self, line: int) -> str:
        return f"{self.path}:{line}"

    def _has_quotes_as_text(self) -> bool:
        """Detect tab-separated files, common for speech, in which quotes are ordinary text."""
        found = False
        with open_text(self.path) as file:
            lines = islice(self._lines(file, deque(maxlen=0)), self.header_line - 1, None)
            if '"' in next(lines):
                return False
            for text in filter(str.strip, lines):
                if text.count("\t") != len(self.names) - 1:
                    return False
                found = found or not self._is_well_quoted([text])
        return found

    def _is_well_quoted(self, lines: list[str]) -> bool:
        try:
            if '"' in lines[0]:
                next(self._reader(lines, strict=True))
        except csv.Error:
            return False
        return True

    def _reader(self, lines: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        quoting: Any = csv.QUOTE_MINIMAL if self._has_quoting else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=True, quoting=quoting, strict=strict
        )

    def _check_quotes(self, line: int, taken: list[str], report: ImportReport) -> None:
        """Refuse a stray quote, which would swallow the rows below it."""
        if len(taken) > 1:
            next(self._reader(taken, strict=True))
            if all(each.count(self.delimiter) >= len(self.names) - 1 > 0 for each in taken):
                raise csv.Error(f"a cell runs on over {len(taken)} lines that each look like a row")
        elif not self._is_well_quoted(taken):
            report.changed("rows that lose quotes which enclose no whole cell", self._at(line))

    def _records(self, report: ImportReport) -> Iterator[tuple[int, list[str]]]:
        line = 1
        taken: list[str] = []
        with open_text(self.path) as file:
            if not file.encoding.startswith("utf-8"):
                report.changed(f"files decoded as {file.encoding}", self.path)
            try:
                for cells in self._reader(self._lines(file, taken)):
                    self._check_quotes(line, taken, report)
                    if _is_filled(cells):
                        yield line, cells
                    else:
                        report.left_out("empty rows", self._at(line))
                    line += len(taken)
                    taken.clear()
            except csv.Error as error:
                raise UserError(
                    f"{self.path}, line {line}: {error}. Is a quote left open?"
                ) from error

    def _lines(self, file: TextIO, taken: MutableSequence[str]) -> Iterator[str]:
        """Yield the file's lines, checking their size, and append each one to `taken`."""
        for number, text in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), 1):
            is_too_long = len(text) > LONGEST_LINE
            if is_too_long or (
                len(text) > MOST_COLUMNS and max(map(text.count, DELIMITERS)) >= MOST_COLUMNS
            ):
                limit = (
                    f"{LONGEST_LINE:,} characters" if is_too_long else f"{MOST_COLUMNS:,} columns"
                )
                raise UserError(
                    f"{self.path}, line {number} is over the limit of {limit}. "
                    "Save such a wide table as npz."
                )
            taken.append(text)
            yield text


def _refuse_mixed_encodings(path: Path) -> None:
    """Refuse a table that was joined from two files, in which one label could become two."""
    if line := first_line_with(_SURELY_UTF_8, path, "utf-8"):
        raise UserError(
            f"{path} mixes encodings: line {line} has UTF-8, and line "
            f"{first_line_with(NOT_TEXT, path, 'utf-8')} has another. Correct the accented "
            "letters and save it as UTF-8, or give its --encoding."
        )


def _is_filled(cells: list[str]) -> bool:
    return any(cell.strip("\x1a \t\xa0") for cell in cells)


def _header(
    rows: list[tuple[int, list[str]]], required: Sequence[str]
) -> tuple[tuple[int, ...], int, list[str]]:
    """Return the score, the line number and the cells of the row most likely to be the header."""
    if not rows:
        return (), 0, []
    filled = [sum(map(bool, map(tidy, cells))) for _, cells in rows]
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    wanted = set(map(column_key, required))

    def score(index: int) -> tuple[int, int]:
        # pandas writes an index column with no name.
        has_index = filled[index] > 1 and not tidy(rows[index][1][0])
        is_wide = filled[index] + has_index >= usual
        return len(wanted & set(map(column_key, rows[index][1]))), is_wide

    best = max(range(len(rows)), key=score)
    # Decimal commas split the rows too, but not the header.
    alike = sum(len(cells) == len(rows[best][1]) > 1 for _, cells in rows[best:])
    return (score(best)[0], alike, filled[best]), *rows[best]
