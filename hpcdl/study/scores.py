"""A run's tallies on its test side, group by group: all that a report needs of model and data."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from hpcdl.backends.base import HostArray
from hpcdl.data.dataset import Dataset
from hpcdl.data.fitting import fit_targets
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.study.folder import SCORES
from hpcdl.study.records import Record, read_record
from hpcdl.study.splits import Units
from hpcdl.study.trained import TrainedModel
from hpcdl.tasks import Classify, Regress, Task, Transcribe

# More units than this are dealt at random into so many bundles. Sums of independent units
# resample as the units themselves do, and the file stays small.
MOST_BUNDLES = 500
MOST_EXAMPLES = {"classify": 5000, "regress": 500, "transcribe": 8}


class Examples(Struct, frozen=True):
    """The longest recording's class numbers, or some texts or first targets."""

    source: str
    truths: list[Any]
    predictions: list[Any]


class Scores(Record, frozen=True, kw_only=True, tag="hpcdl-scores"):
    schema: Schema
    deviation: list[float]  # that regression targets were divided by
    unit: str  # "groups", or the kind of the items
    units: int
    bundled: bool
    total: list[float]
    tallies: dict[str, list[float]]  # brief ones, by unit or bundle
    examples: Examples | None

    def task(self) -> Task:
        if self.schema.task == "regress":
            return Regress(Scaling(np.zeros(len(self.deviation)), np.array(self.deviation)))
        return (Classify if self.schema.task == "classify" else Transcribe)(self.schema.classes)


def read_scores(run: Path) -> Scores:
    return read_record(Scores, run / SCORES, "Remove it, and run `hpcdl crossval` again.")


def score(
    model: TrainedModel,
    units: Units,
    items: HostArray,
    also: Callable[[Dataset, Any], None] = lambda piece, outputs: None,
) -> Scores:
    """Scores some items of the dataset behind `units`. `also` sees each piece and its outputs."""
    whole, is_regression = units.dataset.conformed(model.schema), model.schema.task == "regress"
    # Each fold standardises targets its own way, but tallies add up only in common units.
    common = fit_targets(whole)
    task = Regress(common) if is_regression else model.task
    bundled = len(units) > MOST_BUNDLES
    bundles = np.arange(len(units))
    if bundled:
        bundles = np.random.default_rng(0).permutation(bundles) % MOST_BUNDLES

    total: Any = 0
    tallies: dict[int, Any] = defaultdict(int)
    tested = whole.select(items)
    for piece, outputs in model.pieces(tested):
        also(piece, outputs)
        labels = piece.all_labels()
        if is_regression:
            outputs = common.apply(model.spec.target_scaling.undo(outputs))
        owners = piece.per_sample(bundles[units.of_items[piece.selection]])
        for owner in np.unique(owners).tolist():
            own = np.flatnonzero(owners == owner)
            tally = task.tally(_taken(outputs, own), _taken(labels, own))
            total += tally
            tallies[owner] += task.brief(tally)
    return Scores(
        schema=model.schema,
        deviation=common.deviation.tolist(),
        unit=units.noun,
        units=len(np.unique(units.of_items[items])),
        bundled=bundled,
        total=total.tolist(),
        tallies={str(k if bundled else units.names[k]): v.tolist() for k, v in tallies.items()},
        examples=_examples(model, tested),
    )


def _taken(values: HostArray | list[Any], places: HostArray) -> Any:
    return [values[place] for place in places] if isinstance(values, list) else values[places]


def _examples(model: TrainedModel, tested: Dataset) -> Examples | None:
    count = MOST_EXAMPLES[str(model.schema.task)]
    if model.schema.kind == "recordings":
        items = np.array([tested.lengths.argmax()])
    elif model.schema.task != "classify":  # from all over, as the items may be sorted
        items = np.unique(np.linspace(0, len(tested) - 1, count).astype(int))
    else:
        return None
    ((piece, outputs),) = model.pieces(tested.select(items))
    is_classes = model.schema.task == "classify"
    pair = piece.all_labels(), outputs.argmax(axis=1) if is_classes else model.task.decode(outputs)
    columns = (np.reshape(each, (len(each), -1))[:count, 0].tolist() for each in pair)
    return Examples(next(piece.origins())[0], *columns)
