"""A run's test tallies, group by group. With them, a report needs neither model nor data."""

import math
from collections import defaultdict
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from hpcdl.data.dataset import Dataset
from hpcdl.data.fitting import fit_targets
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.native.backends.base import HostArray
from hpcdl.study.folder import SCORES
from hpcdl.study.records import Record, read_record
from hpcdl.study.splits import Units
from hpcdl.study.trained import TrainedModel
from hpcdl.tasks import Classify, Task, task_of
from hpcdl.tasks.ranking import is_ranked, merged

# If there are more units than this, they are grouped at random into this many bundles. Sums of
# independent units can be resampled like the units themselves, and the file stays small.
MOST_BUNDLES = 500
MOST_SIDE = 64  # of a mask or a field that is shown
MOST_EXAMPLES = {"classify": 5000, "regress": 500, "transcribe": 8}


class Examples(Struct, frozen=True):
    """The longest recording's class numbers, some texts or first targets, or one mask or field."""

    source: str
    truths: list[Any]
    predictions: list[Any]


class Scores(Record, frozen=True, kw_only=True, tag="hpcdl-scores"):
    version: int = 3
    schema: Schema
    deviation: list[float]  # that regression targets were divided by
    unit: str  # "groups", or the kind of the items
    units: int
    bundled: bool
    total: list[float]
    tallies: dict[str, list[float]]  # brief ones, by unit or bundle
    examples: Examples | None
    rankings: dict[str, bytes] = {}  # noqa: RUF012
    own_metrics: tuple[str, ...] = ()  # the registered ones, which have no tallies

    def task(self) -> Task:
        return task_of(
            self.schema, Scaling(np.zeros(len(self.deviation)), np.array(self.deviation))
        )

    def ranking(self, unit: str) -> HostArray:
        return np.frombuffer(self.rankings[unit], np.int64).reshape(-1, 2)


def shows_ranking(classes: Sized, criterion: str | None) -> bool:
    """Returns whether to show AUROC, which papers rarely report for more than two classes."""
    return len(classes) <= 2 or is_ranked(criterion)


def read_scores(run: Path) -> Scores:
    scores = read_record(Scores, run / SCORES, "Remove it, and run `hpcdl crossval` again.")
    if scores.version > 1 or scores.schema.task != "regress":
        return scores

    def upgraded(tally: list[float]) -> list[float]:
        """Version 1 has no absolute errors, and no missing targets."""
        return tally + [math.nan] * len(scores.deviation) + tally[:1] * len(scores.deviation)

    tallies = {name: upgraded(each) for name, each in scores.tallies.items()}
    return replace(scores, total=upgraded(scores.total), tallies=tallies)


def score(
    model: TrainedModel,
    units: Units,
    items: HostArray,
    on_piece: Callable[[Dataset, Any], None] = lambda piece, outputs: None,
    criterion: str | None = None,
) -> Scores:
    """Scores some items of the dataset behind `units`, and passes each piece to `on_piece`."""
    whole, is_regression = units.dataset.conformed(model.schema), model.schema.task == "regress"
    # Each fold standardises targets its own way, but tallies add up only in common units.
    common = fit_targets(whole, by_channel=True)
    task = task_of(model.schema, common) if is_regression else model.task
    ranks = task.ranked_columns and shows_ranking(model.classes, criterion)
    bundled = len(units) > MOST_BUNDLES
    bundles = np.arange(len(units))
    if bundled:
        bundles = np.random.default_rng(0).permutation(bundles) % MOST_BUNDLES

    total: Any = 0
    tallies: dict[int, Any] = defaultdict(int)
    rankings: dict[int, list[HostArray]] = defaultdict(list)
    tested = whole.select(items)
    for piece, outputs in model.pieces(tested):
        on_piece(piece, outputs)
        labels = piece.all_labels()
        if is_regression:
            outputs = common.apply(model.spec.target_scaling.undo(outputs))
        owners = piece.per_sample(bundles[units.of_items[piece.selection]])
        for owner in np.unique(owners).tolist():
            own = np.flatnonzero(owners == owner)
            tally = task.tally(_taken(outputs, own), _taken(labels, own))
            total += tally
            tallies[owner] += task.brief(tally)
            if ranks:
                rankings[owner].append(task.ranking(outputs[own], _taken(labels, own)))
    names = {key: str(key if bundled else units.names[key]) for key in tallies}
    return Scores(
        schema=model.schema,
        deviation=common.deviation.tolist(),
        unit=units.noun,
        units=len(np.unique(units.of_items[items])),
        bundled=bundled,
        total=total.tolist(),
        tallies={names[key]: each.tolist() for key, each in tallies.items()},
        rankings={names[key]: merged(each).tobytes() for key, each in rankings.items()},
        own_metrics=tuple(model.own_metrics()),
        examples=_examples(model, tested),
    )


def _taken(values: HostArray | list[Any], places: HostArray) -> Any:
    return [values[place] for place in places] if isinstance(values, list) else values[places]


def _examples(model: TrainedModel, tested: Dataset) -> Examples | None:
    if model.schema.target_shape:
        return _picture(model, tested)
    if not (count := MOST_EXAMPLES.get(str(model.schema.task))):
        return None
    if model.schema.kind == "recordings":
        items = np.array([tested.lengths.argmax()])
    elif model.schema.task != "classify":  # evenly spaced, as the items may be sorted
        items = np.unique(np.linspace(0, len(tested) - 1, count).astype(int))
    else:
        return None
    ((piece, outputs),) = model.pieces(tested.select(items))
    is_classes = model.schema.task == "classify"
    pair = piece.all_labels(), outputs.argmax(axis=1) if is_classes else model.task.decode(outputs)
    columns = (np.reshape(each, (len(each), -1))[:count, 0].tolist() for each in pair)
    return Examples(next(piece.origins())[0], *columns)


def _picture(model: TrainedModel, tested: Dataset) -> Examples | None:
    """Returns the first sample's mask, or its field's first channel, as rows of pixels."""
    shape = model.schema.target_shape
    if len(shape) != 2 + model.schema.has_targets:
        return None
    ((piece, outputs),) = model.pieces(tested.select(np.array([0])))
    task, step = model.task, -(-max(shape[:2]) // MOST_SIDE)
    predicted = task.class_numbers(outputs) if isinstance(task, Classify) else task.decode(outputs)
    pair = (
        np.reshape(e, (*shape[:2], -1))[::step, ::step, 0] for e in (piece.all_labels(), predicted)
    )
    return Examples(next(piece.origins())[0], *(each.tolist() for each in pair))
