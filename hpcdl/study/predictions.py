"""The predictions file."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hpcdl.data.importers.numbers import is_number
from hpcdl.files import written_whole
from hpcdl.study.trained import TrainedModel


def write_predictions(
    model: TrainedModel, inputs: Sequence[Path], path: Path, channels: Sequence[str] = ()
) -> int:
    """Writes one row per sample, in the inputs' order, and returns how many."""
    further_targets = [f"prediction_{i + 1}" for i in range(1, len(model.schema.targets))]
    count = 0
    with (
        written_whole(path) as draft,
        draft.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["source", "position", "prediction", *further_targets])
        for each in inputs:
            for source, position, prediction in model.predictions(each, channels):
                cells = (as_text(str(value)) for value in np.atleast_1d(prediction))
                writer.writerow([as_text(source), position, *cells])
                count += 1
    return count


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a label as a formula."""
    is_formula = len(cell) > 1 and cell[0] in "=+-@\t\r" and not is_number(cell)
    return f"'{cell}" if is_formula else cell
