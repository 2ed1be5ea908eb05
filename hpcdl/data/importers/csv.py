"""Imports a table with one sample in each row, whose columns are chosen by name."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.import_report import ImportReport
from hpcdl.data.importers.cells import CellReader, ClassNames, Rows, is_missing
from hpcdl.data.importers.common import Watcher
from hpcdl.data.importers.identifiers import Identifiers
from hpcdl.data.importers.numbers import parse_number
from hpcdl.data.importers.table import Table
from hpcdl.data.labels import natural_order
from hpcdl.data.manifest import TaskName, indicator_name, mark_name
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError
from hpcdl.text import tidy

MOST_CATEGORIES = 10_000
# A list, tuple or set as Python or NumPy prints it, and a string within it.
_LIST = re.compile(r"\[(.*)\]|\((.*)\)|\{(.*)\}|set\(\)")
_QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1)[^\\])*)\1""")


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
    *,
    categorical: Sequence[str] = (),
    weight: str | None = None,
    separator: str | None = None,
    allow_missing: bool = False,
    keep: Sequence[str] = (),
    offsets: Mapping[str, float] | None = None,
) -> None:
    """Import a table of delimited text.

    Args:
        path: The table.
        out: The new dataset's folder.
        labels: The columns of labels or targets, or none for unlabelled data.
        drop: Columns to leave out.
        group: The column that names each row's subject.
        task: The task. By default it is guessed from the labels.
        decimal: The decimal mark, "." or ",". By default it is inferred from the cells.
        features: The input columns. By default, every named column that has no other use.
        watcher: Receives the progress.
        categorical: Input columns to one-hot encode, even if they hold numbers or many words.
        weight: The column of weights for the training loss.
        separator: The character between several labels in one cell.
        allow_missing: Whether a label may be missing.
        keep: Input columns to use, even if they look like IDs or row numbers.
        offsets: What to subtract from each feature, to match a model.

    Raises:
        UserError: If the options conflict, or a cell is invalid or ambiguous. The message gives the
            line and the column.
    """
    others = [*drop, *filter(None, [group, weight])]
    table = Table(path, [*labels, *others, *features, *categorical, *keep])
    label_columns = [table.column(name) for name in labels]
    taken = {*label_columns, *map(table.column, others)}
    rest = [index for index, name in enumerate(table.names) if name and index not in taken]
    inputs = [table.column(name) for name in features] or rest
    _check_features(table, inputs)
    if len(set(label_columns)) < len(label_columns):
        raise UserError("--label names one column twice.")
    if not (labels or others or features):
        _check_has_header(table)
    coded = {table.column(name) for name in categorical}
    if stray := coded - {*inputs}:
        raise UserError(f"--categorical names {table.names[min(stray)]!r}, which is not an input.")
    weights = [table.column(weight)] if weight else []
    if {*weights} & {*label_columns}:
        raise UserError("--weight and --label name the same column.")

    numeric = [*(each for each in inputs if each not in coded), *weights]
    vouched = {*coded, *map(table.column, [*keep, *features])}
    suspects = [each for each in inputs if each not in vouched and inputs[1:]]
    identifiers, report = Identifiers(table.names, suspects), ImportReport()
    reader = CellReader(table, numeric, label_columns, coded, decimal, allow_missing, identifiers)
    ids = identifiers.checked(path)
    report.left_out(
        "columns of IDs, unless you --keep them", *(table.names[e] for e in sorted(ids))
    )
    report.changed("columns that are inputs because of --keep", *keep)
    empty = [each for each in suspects if reader.gaps[each] == reader.row_count]
    report.left_out("empty columns, unless you --keep them", *(table.names[e] for e in empty))
    useless = ids | {*empty}
    _check_features(table, inputs := [each for each in inputs if each not in useless])
    if not features:
        coded.update(filter(reader.has_categories, inputs))
    group_column = table.column(group) if group else None
    report.count("rows", reader.row_count)
    table.report_unused_columns({*inputs, *useless, *label_columns, *weights, group_column}, report)
    x = _Features(table, reader, inputs, coded, report)
    if separator is None and task in (None, "multilabel") and _has_lists(reader, label_columns):
        separator = ","
    if task == "classify" and label_columns:
        reader.allow_class_words(label_columns[0])
    if separator is not None:
        targets, read_labels = _label_lists(reader, label_columns, task, separator)
        report.warn_of_letter_case("labels", targets)
        task = "multilabel"
    else:
        task = task or (reader.guess_task(label_columns) if label_columns else None)
        targets = [table.names[index] for index in label_columns]
        read_labels = _label_reader(reader, label_columns, task, report)
    with ShardWriter(
        out, task=task, features=x.names, targets=targets, allow_missing=allow_missing
    ) as writer:
        writer.import_report, writer.categories, writer.gaps = report, x.categories, x.gaps
        writer.offsets = tuple(offsets.get(each, 0.0) for each in x.names) if offsets else ()
        done = 0
        for rows in reader.pieces(report, len(x.names) + len(targets)):
            y = read_labels(rows)
            row_weights = _weights(reader, rows, weights) if weights else None
            groups = None if group_column is None else reader.texts(rows, group_column)
            writer.append(x.of(rows), y, group=groups, source=str(path), weight=row_weights)
            done += len(rows)
            watcher.progress(done / reader.row_count)


class _Features:
    """Makes the inputs. Each category, and each column's gaps, get an input of 0 or 1."""

    def __init__(
        self,
        table: Table,
        reader: CellReader,
        inputs: list[int],
        coded: set[int],
        report: ImportReport,
    ) -> None:
        self._reader, self.names = reader, list[str]()
        self.categories: dict[str, tuple[str, ...]] = {}
        self._numeric: dict[int, int] = {}  # the index of each column's feature
        self._coded: dict[int, dict[str, int]] = {}  # for each column, the index by cell
        for column in inputs:
            name, first = table.names[column], len(self.names)
            if column not in coded:
                self._numeric[column] = first
                self.names.append(name)
                continue
            if len(cells := reader.distinct[column]) > MOST_CATEGORIES:
                raise UserError(
                    f"{table.path}: the column {name!r} is over the limit of "
                    f"{MOST_CATEGORIES:,} categories. Leave it out with --drop."
                )
            spelling = ClassNames([*filter(tidy, cells)], reader.mark, report, "categories")
            spelt = {cell: spelling.name(tidy(cell)) for cell in cells}
            own = self.categories[name] = tuple(sorted({*spelt.values()}, key=natural_order))
            places = {category: first + place for place, category in enumerate(own)}
            self._coded[column] = {cell: places[category] for cell, category in spelt.items()}
            self.names += [indicator_name(name, each) for each in own]
            report.changed("columns of categories, made one-hot", f"{name} into {len(own)}")
        gaps = [column for column in self._numeric if reader.gaps[column]]
        reader.allow_gaps(gaps)
        self.gaps = tuple(table.names[column] for column in gaps)
        self._marked = [self._numeric[column] for column in gaps]
        self.names += map(mark_name, self.gaps)
        what = "missing inputs, which are marked, and get the training data's median"
        report.changed(what, *self.gaps, count=sum(reader.gaps[column] for column in gaps))
        repeated = [name for name, count in Counter(self.names).items() if count > 1]
        if repeated and (coded or gaps):
            raise UserError(
                f"{table.path}: {repeated[0]!r} names a column and a category. Rename it."
            )

    def of(self, rows: Rows) -> HostArray:
        numbers = self._reader.numbers(rows, [*self._numeric])
        if not (self._coded or self.gaps):
            return numbers
        x = np.zeros((len(rows), len(self.names)))
        x[:, [*self._numeric.values()]] = numbers
        for column, places in self._coded.items():
            x[range(len(rows)), [places[cells[column]] for _, cells in rows]] = 1
        x[:, len(self.names) - len(self.gaps) :] = np.isnan(x[:, self._marked])
        return x


def _label_reader(
    reader: CellReader, columns: list[int], task: TaskName | None, report: ImportReport
) -> Callable[[Rows], HostArray | None]:
    if not columns:
        return lambda rows: None
    if task != "classify":
        read = reader.answers if task == "multilabel" else reader.numbers
        return lambda rows: read(rows, columns)
    if columns[1:]:
        raise UserError(
            "classes need a single --label. Several make a regression task, or --task multilabel."
        )
    classes = ClassNames(reader.given(columns[0]), reader.mark, report)
    return lambda rows: classes.labels(reader.labels(rows, columns[0]))


def _has_lists(reader: CellReader, columns: list[int]) -> bool:
    """Return whether the labels are lists, as pandas writes them."""
    if len(columns) != 1:
        return False
    cells = [tidy(each) for each in reader.distinct[columns[0]] if not is_missing(each)]
    return all(map(_LIST.fullmatch, cells)) and any(map(_QUOTED.search, cells))


def _label_lists(
    reader: CellReader, columns: list[int], task: TaskName | None, separator: str
) -> tuple[list[str], Callable[[Rows], HostArray | None]]:
    """Return the labels in a column of lists, and a function that reads them as 0 or 1."""
    if len(columns) != 1 or task not in (None, "multilabel") or not separator:
        raise UserError("--separator needs a character, one --label, and no other --task.")

    def listed(cell: str) -> set[str]:
        parts = cell.split(separator)
        if found := _LIST.fullmatch(text := tidy(cell)):
            inner = "".join(found.groups(""))
            if quoted := [re.sub(r"\\(['\"\\])", r"\1", each) for _, each in _QUOTED.findall(text)]:
                parts = quoted
            elif not {*inner} & {*"[](){}"}:
                parts = inner.split(separator)
        return set(filter(None, map(tidy, parts)))

    names = sorted(set().union(*map(listed, reader.given(columns[0]))), key=natural_order)
    if not 0 < len(names) <= MOST_CATEGORIES:
        raise UserError(f"--separator finds {len(names):,} labels, not 1 to {MOST_CATEGORIES:,}.")
    places = {name: place for place, name in enumerate(names)}

    def read(rows: Rows) -> HostArray:
        y = np.zeros((len(rows), len(names)))
        for row, (line, cells) in zip(y, rows, strict=True):
            cell = cells[columns[0]]
            # An empty cell is an empty list, and only a mark such as "NA" means missing.
            if tidy(cell) and not reader.labels([(line, cells)], columns[0])[0]:
                row[...] = np.nan
            elif listed(cell) <= places.keys():
                row[[places[name] for name in listed(cell)]] = 1
            else:
                raise UserError(f"{reader.place(line, columns[0])}: there are too many labels.")
        return y

    return names, read


def _weights(reader: CellReader, rows: Rows, columns: list[int]) -> HostArray:
    weights = reader.numbers(rows, columns)[:, 0]
    if (negative := weights < 0).any():
        line = rows[negative.argmax()][0]
        raise UserError(f"{reader.place(line, columns[0])}: the weight is below 0.")
    return weights


def _check_features(table: Table, features: list[int]) -> None:
    if not features:
        raise UserError(f"{table.path} has no column left to serve as a feature.")
    for index in features:
        table.column(table.names[index])  # refuses a name that is there twice


def _check_has_header(table: Table) -> None:
    """Refuse a header of numbers, unless they are in order like 0, 1, 2 or wavelengths."""
    names = [parse_number(name.replace(",", "."), ".") for name in table.names if name]
    numbers = [each for each in names if each is not None]
    in_order = len(numbers) > 2 and sorted(set(numbers)) in (numbers, numbers[::-1])
    if numbers == names and not in_order and numbers != list(range(len(numbers))):
        raise UserError(
            f"{table.path}, line {table.header_line} has numbers where the header should be. "
            "Add a row that names the columns."
        )
