"""Tables with one sample per row: numeric features, and label columns chosen by name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.account import Account
from hpcdl.data.importers.class_names import ClassNames
from hpcdl.data.importers.common import Watcher
from hpcdl.data.importers.numbers import (
    FLOAT32_MAX,
    decimal_mark,
    has_thousands_points,
    is_number,
    parse_number,
)
from hpcdl.data.importers.table import Table
from hpcdl.data.labels import MOST_CLASSES, guess_task
from hpcdl.data.manifest import TaskName
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError
from hpcdl.text import tidy

PIECE_CELLS = 1 << 18
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
MISSING |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # a formula that failed

Rows: TypeAlias = list[tuple[int, list[str]]]


def import_csv(
    path: Path,
    out: Path,
    labels: Sequence[str],
    drop: Sequence[str] = (),
    group: str | None = None,
    task: TaskName | None = None,
    decimal: str | None = None,
    features: Sequence[str] = (),
    watcher: Watcher = Watcher(),
) -> None:
    """Unless `features` are given, every named column that has no other use is one."""
    others = [*drop, *([group] if group else [])]
    table = Table(path, [*labels, *others, *features])
    label_columns = [table.column(name) for name in labels]
    taken = {*label_columns, *map(table.column, others)}
    rest = [index for index, name in enumerate(table.names) if name and index not in taken]
    inputs = [table.column(name) for name in features] or rest
    _check_features(table, inputs)
    if len(set(label_columns)) < len(label_columns):
        raise UserError("--label names one column twice.")
    if not (labels or others or features):
        _check_has_header(table)

    reader = _CellReader(table, inputs, label_columns, decimal)
    if label_columns and task is None:
        task = reader.guess_task(label_columns)
    if task == "classify" and len(label_columns) > 1:
        raise UserError("classes need a single --label. Several make a regression task.")
    names = [table.names[index] for index in inputs]
    targets = [table.names[index] for index in label_columns]
    with ShardWriter(out, task=task, features=names, targets=targets) as writer:
        done, account = 0, writer.account
        account.count("rows", reader.row_count)
        group_column = table.column(group) if group else None
        table.leave_out_all_but({*inputs, *label_columns, group_column}, account)
        is_classes = label_columns and task == "classify"
        classes = ClassNames(reader.label_cells if is_classes else (), reader.mark, account)
        for rows in reader.pieces(account):
            y: HostArray | None = None
            if is_classes:
                y = classes.labels(reader.texts(rows, label_columns[0]))
            elif label_columns:
                y = reader.numbers(rows, label_columns)
            groups = None if group_column is None else reader.texts(rows, group_column)
            writer.append(reader.numbers(rows, inputs), y, group=groups, source=str(path))
            done += len(rows)
            watcher.progress(done / reader.row_count)


def _check_features(table: Table, features: list[int]) -> None:
    if not features:
        raise UserError(f"{table.path} has no column left to serve as a feature.")
    for index in features:
        table.column(table.names[index])  # refuses a name that is there twice


def _check_has_header(table: Table) -> None:
    """Numbers can be names too, as pandas' 0, 1, 2 or wavelengths are, but those are in order."""
    names = [parse_number(name.replace(",", "."), ".") for name in table.names if name]
    numbers = [each for each in names if each is not None]
    in_order = len(numbers) > 2 and sorted(set(numbers)) in (numbers, numbers[::-1])
    if numbers == names and not in_order and numbers != list(range(len(numbers))):
        raise UserError(
            f"{table.path}, line {table.header_line} has numbers where the header should be. "
            "Add a row that names the columns."
        )


class _CellReader:
    def __init__(
        self, table: Table, inputs: list[int], labels: list[int], mark: str | None
    ) -> None:
        self._table, self._labels, numeric = table, labels, inputs + labels
        self.row_count, self.label_cells = 0, set[str]()
        unnamed = [index for index, name in enumerate(table.names) if not name]
        for line, cells in table.rows():
            self.row_count += 1
            if labels and len(self.label_cells) <= MOST_CLASSES:
                self.label_cells.add(cells[labels[0]])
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
        self.mark = mark
        if mark is None and table.delimiter == ";":  # semicolons usually go with decimal commas
            for line, cells in table.rows():
                if unclear := [index for index in numeric if has_thousands_points(cells[index])]:
                    raise self._error(line, unclear[0], tidy(cells[unclear[0]]))

    def pieces(self, account: Account | None = None) -> Iterator[Rows]:
        rows = self._table.rows(account)
        while piece := list(islice(rows, max(1, PIECE_CELLS // len(self._table.names)))):
            yield piece

    def guess_task(self, columns: list[int]) -> TaskName:
        if len(columns) > 1:
            return "regress"
        pieces = (Counter(self.texts(rows, columns[0])) for rows in self.pieces())
        words = sum(count for cells in pieces for cell, count in cells.items() if _is_word(cell))
        if words >= self.row_count / 2:
            return "classify"
        # A few words among measurements are faults, which reading them as numbers then locates.
        numeric = ([r for r in rows if not _is_word(r[1][columns[0]])] for rows in self.pieces())
        return guess_task(self.numbers(rows, columns) for rows in numeric if rows)

    def texts(self, rows: Rows, column: int) -> list[str]:
        texts = [tidy(cells[column]) for _, cells in rows]
        for (line, _), text in zip(rows, texts, strict=True):
            if text.lower() in MISSING:
                raise self._error(line, column, text)
        return texts

    def numbers(self, rows: Rows, columns: list[int]) -> HostArray:
        grid = [[cells[index] for index in columns] for _, cells in rows]
        if self.mark != "," and not any("_" in "".join(row) for row in grid):
            with suppress(ValueError):  # the usual file needs no more than this
                values = np.array(grid, np.float64)
                if (np.abs(values) <= FLOAT32_MAX).all():
                    return values
        values = np.empty((len(rows), len(columns)))
        for row, (line, cells) in enumerate(rows):
            for place, column in enumerate(columns):
                if (number := parse_number(cells[column], self.mark)) is None:
                    raise self._error(line, column, tidy(cells[column]))
                values[row, place] = number
        return values

    def _error(self, line: int, column: int, cell: str) -> UserError:
        name = self._table.names[column]
        if cell.lower() in MISSING:
            problem = f"the value is missing ({cell!r}). Fill it in or remove the row."
        elif is_number(cell):
            problem = (
                f"{cell!r} leaves it unclear which decimal mark the file uses. Write its numbers "
                "one way, or say which with --decimal."
            )
        else:
            is_label = column in self._labels
            cure = (
                "give --task classify" if is_label else f"leave the column out with --drop {name!r}"
            )
            problem = f"{cell[:40]!r} is not a finite number. Mend it, or {cure}."
        return UserError(f"{self._table.path}, line {line}, column {name!r}: {problem}")


def _is_word(cell: str) -> bool:
    return cell.strip().lower() in ("true", "false") or not is_number(cell)
