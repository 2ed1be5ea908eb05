"""The predictions file. docs/formats.md describes it."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.data.importers.numbers import is_number
from hpcdl.data.manifest import Schema
from hpcdl.files import written_whole
from hpcdl.native.backends.base import HostArray
from hpcdl.study.trained import TrainedModel


def write_predictions(
    model: TrainedModel, inputs: Sequence[Path], path: Path, channels: Sequence[str] = ()
) -> int:
    """Writes one row per sample, in the inputs' order, and returns how many."""
    count = 0
    open_file = _arrays_file if path.suffix.lower() == ".npz" else predictions_file
    with open_file(model, path) as write:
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
    """Yields a function that writes a piece's rows. Each of `constants` adds a column."""

    def write(piece: Dataset, outputs: Any) -> None:
        labels, probabilities = _cells(model, piece, outputs)
        rows = zip(piece.origins(), _groups(piece), labels, probabilities, strict=True)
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


@contextmanager
def _arrays_file(model: TrainedModel, path: Path) -> Iterator[Callable[[Dataset, Any], None]]:
    """Writes an npz file, in which masks and fields keep their shape. It holds all in memory."""
    parts: dict[str, list[Any]] = defaultdict(list)

    def write(piece: Dataset, outputs: Any) -> None:
        sources, positions = zip(*piece.origins(), strict=True)
        predicted, shape = model.decoded(outputs), model.schema.target_shape
        predicted = predicted.astype(str) if predicted.dtype == object else predicted
        own: dict[str, Any] = {"source": sources, "position": positions, "prediction": predicted}
        if shape:
            own["prediction"] = predicted.reshape(-1, *shape)
        elif model.schema.task != "regress":
            own["probabilities"] = model.task.probabilities(outputs)
        for name, values in own.items():
            parts[name].append(values)

    with written_whole(path) as draft, draft.open("wb") as file:
        yield write
        np.savez_compressed(file, **{k: np.concatenate(v) for k, v in parts.items()})  # type: ignore[arg-type]


def _cells(model: TrainedModel, piece: Dataset, outputs: Any) -> tuple[Any, Any]:
    """Returns each row's true and predicted values as text, and its probabilities."""
    predicted, truths = model.task.decode(outputs), piece.truths()
    if model.schema.task == "segment":
        predicted, truths = (_pixels(each, model.classes) for each in (predicted, truths))
        probabilities = np.empty((len(outputs), 0))
    else:
        probabilities = model.task.probabilities(outputs)
    if truths is None:
        truths = np.full(predicted.shape, "")
    elif truths.dtype.kind == "f":
        given = np.nan_to_num(truths).astype(np.result_type(predicted))
        truths = np.where(np.isnan(truths), "", given.astype(str))
    return np.column_stack([truths, predicted.astype(str)]).astype(
        str
    ).tolist(), probabilities.tolist()


def _pixels(masks: HostArray | None, classes: Sequence[str]) -> Any:
    """Counts each mask's pixels of each class."""
    if masks is None:
        return None
    return np.column_stack([(masks == each).reshape(len(masks), -1).sum(1) for each in classes])


def _header(schema: Schema) -> list[str]:
    further = [f"_{index + 1}" for index in range(1, len(schema.targets))]
    header = ["source", "group", "position"]
    if schema.task == "segment":
        sides = "true", "predicted"
        return header + [as_text(f"{side}_pixels_{c}") for side in sides for c in schema.classes]
    header += [name + end for name in ("truth", "prediction") for end in ("", *further)]
    if schema.task in ("classify", "multilabel"):
        return header + [as_text(f"probability_{e}") for e in schema.classes or schema.targets]
    return [*header, "probability"] if schema.task == "transcribe" else header


def _groups(piece: Dataset) -> list[str]:
    if not piece.manifest.groups:
        return [""] * piece.samples
    return [piece.manifest.groups[each] for each in piece.per_sample(piece.groups()).tolist()]


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a label as a formula, or from ending the row inside it.

    A spreadsheet that expects semicolons or tabs splits a cell at them, even inside quotes.
    """

    def escaped(part: re.Match[str]) -> str:
        start = part[0].lstrip().lstrip('"').lstrip()
        is_formula = len(start) > 1 and start[0] in "=+-@" and not is_number(start)
        return f"'{part[0]}" if is_formula else part[0]

    text = re.sub(r"[^;\t\r\n]+", escaped, cell)
    if len(cell) > 1 and cell[0] in "\t\r":
        text = f"'{text}"
    return text.replace("\r", "\n")
