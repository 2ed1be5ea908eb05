"""The predictions file."""

import csv
from pathlib import Path

from hpcdl.data.importers.numbers import is_number
from hpcdl.files import written_whole
from hpcdl.study.trained import TrainedModel


def write_predictions(model: TrainedModel, dataset: Path, path: Path) -> int:
    """Writes one row per sample, in the dataset's order, and returns how many."""
    further_targets = [f"prediction_{i + 1}" for i in range(1, len(model.schema.targets))]
    count = 0
    with written_whole(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["sample", "prediction", *further_targets])
        for predictions in model.predict_dataset(dataset):
            for row in predictions.reshape(len(predictions), -1):
                writer.writerow([count, *(as_text(str(value)) for value in row)])
                count += 1
    return count


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a label as a formula."""
    is_formula = len(cell) > 1 and cell[0] in "=+-@\t\r" and not is_number(cell)
    return f"'{cell}" if is_formula else cell
