"""Interprets a table's cells as numbers, classes or text, and explains any that are invalid."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeAlias

import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.import_report import ImportReport
from hpcdl.data.importers.identifiers import Identifiers
from hpcdl.data.importers.numbers import (
    FLOAT32_MAX,
    decimal_mark,
    has_thousands_points,
    is_number,
    parse_number,
)
from hpcdl.data.importers.table import Table
from hpcdl.data.labels import ALLOW_MISSING, MOST_CLASSES, guess_task
from hpcdl.data.manifest import TaskName
from hpcdl.errors import UserError
from hpcdl.text import tidy

PIECE_CELLS = 1 << 18
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
MISSING |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # a formula that failed
CLASS_WORDS = {"na", "n/a", "null"}  # which may also be the names of classes
ANSWERS = {"yes": "1", "y": "1", "no": "0", "n": "0"}
MOST_GUESSED_CATEGORIES = 100  # a column with more words probably holds names or notes
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_QUANTITY = re.compile(r"\W*\d")  # such as a date, a price or a percentage

Rows: TypeAlias = list[tuple[int, list[str]]]
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+")


class CellReader:
    """Reads a table's cells, after one pass to find the decimal mark and the distinct words."""

    def __init__(
        self,
        table: Table,
        numeric: list[int],
        labels: list[int],
        categorical: Collection[int],
        mark: str | None,
        allow_missing: bool,
        identifiers: Identifiers,
    ) -> None:
        self._table, self._labels, numeric = table, labels, numeric + labels
        self._optional = set(labels if allow_missing else ())
        self._class_words: set[int] = set()
        self.gaps = Counter[int]()  # the missing cells of each column
        self.row_count = 0
        self.distinct = {column: set[str]() for column in (*labels[:1], *categorical)}
        unnamed = [index for index, name in enumerate(table.names) if not name]
        for line, cells in table.rows():
            if not self.row_count:
                self.distinct |= {i: set() for i in numeric if not is_number(cells[i])}
            self.row_count += 1
            identifiers.add(cells)
            if not MISSING.isdisjoint(map(str.lower, map(str.strip, cells))):
                self.gaps.update(at for at in numeric if is_missing(cells[at]))
            for column, seen in self.distinct.items():
                if len(seen) <= MOST_CLASSES:
                    seen.add(cells[column])
            if mark is None:
                mark = decimal_mark(c for i in numeric if "," in (c := cells[i]) or "." in c)
            # An unnamed first column is the row index that pandas and R write.
            if stray := [index for index in unnamed if index and tidy(cells[index])]:
                raise UserError(
                    f"{table.path}, line {line}: column {stray[0] + 1} has a value but no name "
                    "in the header. Name the column, or remove it."
                )
        if not self.row_count:
            raise UserError(f"{table.path} has a header but no rows.")
        if _TOTAL.fullmatch(tidy(cells[0])) and any(not tidy(cells[each]) for each in labels):
            raise UserError(f"{table.path}, line {line} holds totals, not a sample. Remove it.")
        self.mark = mark
        if mark is None and table.delimiter == ";":  # semicolons usually go with decimal commas
            for line, cells in table.rows():
                if unclear := [index for index in numeric if has_thousands_points(cells[index])]:
                    raise self._error(line, unclear[0], tidy(cells[unclear[0]]))

    def allow_gaps(self, columns: list[int]) -> None:
        """Let `numbers` read the missing cells of these columns as NaN."""
        self._optional.update(columns)

    def allow_class_words(self, column: int) -> None:
        """Take "N/A" for a class, if the other classes are words too."""
        if any(_is_word(each) for each in self.distinct[column] if not is_missing(each)):
            self._class_words.add(column)

    def has_categories(self, column: int) -> bool:
        """Return whether a column holds a few repeating words, and nothing like a number."""
        words = {tidy(each) for each in self.distinct.get(column, ()) if not is_missing(each)}
        is_few = 0 < len(words) <= min(MOST_GUESSED_CATEGORIES, self.row_count / 2)
        return is_few and not (any(map(is_number, words)) or all(map(_QUANTITY.match, words)))

    def given(self, column: int) -> set[str]:
        """Return a column's distinct cells, without those that mark a missing label."""
        cells = self.distinct[column]
        return {each for each in cells if column not in self._optional or not is_missing(each)}

    def pieces(self, report: ImportReport | None = None, width: int = 0) -> Iterator[Rows]:
        """Yield the rows in pieces. `width` is the number of values that a row expands to."""
        rows, width = self._table.rows(report), max(width, len(self._table.names))
        while piece := list(islice(rows, max(1, PIECE_CELLS // width))):
            yield piece

    def guess_task(self, columns: list[int]) -> TaskName:
        if len(columns) > 1:
            return "regress"
        texts = (text for rows in self.pieces() for text in self.labels(rows, columns[0]) if text)
        kinds = Counter(map(_is_word, texts))
        if kinds[True] >= kinds[False]:
            return "classify"
        # A few words among measurements are mistakes, which reading them as numbers will report.
        numeric = (
            [row for row in rows if not (_is_word(cell := row[1][columns[0]]) or is_missing(cell))]
            for rows in self.pieces()
        )
        return guess_task(self.numbers(rows, columns) for rows in numeric if rows)

    def labels(self, rows: Rows, column: int) -> list[str | None]:
        """Return a column's labels, with None for a missing one if that is allowed."""
        if column not in self._optional:
            return [*self.texts(rows, column)]
        return [None if is_missing(cells[column]) else tidy(cells[column]) for _, cells in rows]

    def texts(self, rows: Rows, column: int) -> list[str]:
        texts = [tidy(cells[column]) for _, cells in rows]
        missing = MISSING - CLASS_WORDS if column in self._class_words else MISSING
        for (line, _), text in zip(rows, texts, strict=True):
            if text.lower() in missing:
                raise self._error(line, column, text)
        return texts

    def answers(self, rows: Rows, columns: list[int]) -> HostArray:
        """Read columns of yes or no as 1 or 0."""
        for _, cells in rows:
            for column in columns:
                cells[column] = ANSWERS.get(cells[column].strip().lower(), cells[column])
        values = self.numbers(rows, columns)
        if (invalid := ~(np.isin(values, (0, 1)) | np.isnan(values))).any():
            row, place = np.argwhere(invalid)[0]
            problem = f"{values[row, place]:g} is neither 0 nor 1."
            raise UserError(f"{self.place(rows[row][0], columns[place])}: {problem}")
        return values

    def numbers(self, rows: Rows, columns: list[int]) -> HostArray:
        grid = [[cells[index] for index in columns] for _, cells in rows]
        if self.mark != "," and not any("_" in "".join(row) for row in grid):
            with suppress(ValueError):  # the fast path, which suits most files
                values = np.array(grid, np.float64)
                if (np.abs(values) <= FLOAT32_MAX).all():
                    return values
        values = np.empty((len(rows), len(columns)))
        for row, (line, cells) in enumerate(rows):
            for place, column in enumerate(columns):
                number = parse_number(cells[column], self.mark)
                if number is None and not (column in self._optional and is_missing(cells[column])):
                    raise self._error(line, column, tidy(cells[column]))
                values[row, place] = np.nan if number is None else number
        return values

    def place(self, line: int, column: int) -> str:
        return f"{self._table.path}, line {line}, column {self._table.names[column]!r}"

    def _error(self, line: int, column: int, cell: str) -> UserError:
        name = self._table.names[column]
        if cell.lower() in MISSING:
            problem = f"the value is missing ({cell!r}). Fill it in or remove the row."
            if column in self._labels:
                problem += f" {ALLOW_MISSING}"
                if cell.lower() in CLASS_WORDS:
                    problem += " If it is a class among other words, give --task classify."
        elif is_number(cell):
            problem = (
                f"{cell!r} leaves it unclear which decimal mark the file uses. Write its numbers "
                "one way, or say which with --decimal."
            )
        else:
            cure = f"leave the column out with --drop {name!r}, or give --categorical {name!r}"
            cure = "or give --task classify" if column in self._labels else cure
            problem = f"{cell[:40]!r} is not a finite number. Correct it, {cure}."
        return UserError(f"{self.place(line, column)}: {problem}")


def is_missing(cell: str) -> bool:
    return tidy(cell).lower() in MISSING


def _is_word(cell: str) -> bool:
    return cell.strip().lower() in ("true", "false") or not is_number(cell)


class ClassNames:
    """The names of the classes in a column, which keep their spelling: 345.1 is not 345.10.

    Only the changes that a spreadsheet makes to a whole column are undone: 3 to 3.0, and 0.5 to
    0,5.
    """

    def __init__(
        self, cells: Collection[str], mark: str | None, report: ImportReport, noun: str = "classes"
    ) -> None:
        names = {
            text: text.replace(",", ".") if mark == "," and _DECIMAL_COMMA.fullmatch(text) else text
            for text in map(tidy, cells)
        }
        wholes = {text: found for text, name in names.items() if (found := _WHOLE.fullmatch(name))}
        endings = {found[2] for found in wholes.values() if found[2]}
        self._are_numbers = (
            len(wholes) == len(names) and len(cells) <= MOST_CLASSES and len(endings) < 2
        )
        self._names = {k: found[1] for k, found in wholes.items()} if self._are_numbers else names

        spellings = defaultdict(set)
        for cell in cells:
            spellings[self._names[tidy(cell)]].add(cell.strip())
        for name, written in sorted(spellings.items()):
            if written != {name}:
                place = f"{' and '.join(map(repr, sorted(written)))} as {name!r}"
                report.changed(f"{noun} {'merged' if len(written) > 1 else 'respelt'}", place)
        report.warn_of_letter_case(noun, spellings)

    def name(self, text: str) -> str:
        return self._names.get(text, text)

    def labels(self, texts: list[str | None]) -> HostArray:
        """Return the labels as an array, masked where a text is None."""
        names = np.array(["0" if text is None else self.name(text) for text in texts])
        labels = names.astype(np.int64) if self._are_numbers else names
        return np.ma.masked_array(labels, [text is None for text in texts])
