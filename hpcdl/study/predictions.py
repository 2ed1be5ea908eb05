"""The predictions file. docs/formats.md describes it."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.data.importers.numbers import is_number
from hpcdl.data.manifest import Schema
from hpcdl.files import written_whole
from hpcdl.study.trained import TrainedModel


def write_predictions(
    model: TrainedModel, inputs: Sequence[Path], path: Path, channels: Sequence[str] = ()
) -> int:
    """Writes one row per sample, in the inputs' order, and returns how many."""
    count = 0
    with predictions_file(model, path) as write:
        for each in inputs:
            with model.opened(each, channels) as dataset:
                for piece, outputs in model.pieces(dataset):
                    write(piece, outputs)
                count += dataset.samples
    return count


@contextmanager
def predictions_file(
    model: TrainedModel, path: Path, **constants: int
) -> Iterator[Callable[[Dataset, Any], None]]:
    """Yields a function that adds a piece's rows. Each of `constants` is a further column."""

    def write(piece: Dataset, outputs: Any) -> None:
        guesses, chances = model.task.decode(outputs), model.task.probabilities(outputs).tolist()
        truths = np.full(guesses.shape, "") if (known := piece.truths()) is None else known
        labels = np.column_stack([truths, guesses]).astype(str).tolist()
        rows = zip(piece.origins(), _groups(piece), labels, chances, strict=True)
        for (source, position), group, texts, numbers in rows:
            cells = *map(as_text, texts), *(f"{each:.6g}" for each in numbers)
            writer.writerow([as_text(source), as_text(group), position, *cells, *tail])

    tail = constants.values()
    with (
        written_whole(path) as draft,
        draft.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*_header(model.schema), *constants])
        yield write


def _header(schema: Schema) -> list[str]:
    further = [f"_{index + 1}" for index in range(1, len(schema.targets))]
    header = ["source", "group", "position"]
    header += [name + end for name in ("truth", "prediction") for end in ("", *further)]
    if schema.task == "classify":
        return header + [as_text(f"probability_{name}") for name in schema.classes]
    return header + ["probability"] * (schema.task == "transcribe")


def _groups(piece: Dataset) -> list[str]:
    if not piece.manifest.groups:
        return [""] * piece.samples
    return [piece.manifest.groups[each] for each in piece.per_sample(piece.groups()).tolist()]


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a label as a formula, or from ending the row inside it.

    One that expects semicolons or tabs cuts a cell at those, whatever its quotes.
    """

    def guarded(part: re.Match[str]) -> str:
        start = part[0].lstrip().lstrip('"').lstrip()
        is_formula = len(start) > 1 and start[0] in "=+-@" and not is_number(start)
        return "'" * is_formula + part[0]

    text = re.sub(r"[^;\t\r\n]+", guarded, cell)
    return ("'" * (len(cell) > 1 and cell[0] in "\t\r") + text).replace("\r", "\n")
