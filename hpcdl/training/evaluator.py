"""Runs a model forward over a dataset, seeing every sample, step or utterance once.

Batch shapes are fixed, and not batch.size, so that metrics do not depend on that.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.data.dataset import Dataset
from hpcdl.engine.protocol.messages import Examples
from hpcdl.engine.protocol.scoring import Total
from hpcdl.engine.protocol.worker import Tally
from hpcdl.native.backends.base import HostArray

ITEMS_PER_PIECE = {"samples": 1024, "recordings": 4, "utterances": 64}
MOST_OUTPUTS = 1 << 24  # in a piece
USUALLY_RANKED = 1 << 22  # scores; the server must hold and sort them all


def items_per_piece(spec: ModelSpec) -> int:
    kind = spec.schema.kind
    fitting = MOST_OUTPUTS // spec.task().outputs if spec.schema.target_shape else MOST_OUTPUTS
    return min(ITEMS_PER_PIECE[kind], max(fitting, 1))


class Inference(Protocol):
    """A model's forward pass, from normalised inputs to a row of outputs for each step."""

    lanes: int  # the most samples or sequences in a batch
    notices: list[str]

    def samples(self, x: HostArray) -> HostArray: ...

    def sequences(self, lanes: list[HostArray], reset: bool) -> list[HostArray]:
        """Unless it is to `reset`, each lane goes on from the call before."""


class OwnMetric(NamedTuple):
    name: str
    function: Callable[[Any, Any], HostArray]  # of outputs and labels, as a task's tally takes them
    is_per_sample: bool  # or else it gives one number, and so must see all outputs at once


def side_by_side(
    lanes: list[HostArray], width: int, steps: int | None = None
) -> tuple[HostArray, HostArray]:
    """Sequences as [step][lane][...], padded with 0, and each lane's length."""
    lengths = np.array([len(lane) for lane in lanes] + [0] * (width - len(lanes)))
    x = np.zeros((steps or lengths.max(), width, *lanes[0].shape[1:]), np.float32)
    for index, lane in enumerate(lanes):
        x[: len(lane), index] = lane
    return x, lengths


class Evaluator:
    def __init__(
        self, spec: ModelSpec, inference: Inference, metrics: Sequence[OwnMetric] = ()
    ) -> None:
        self._spec, self._task, self._scaling = spec, spec.task(), spec.input_scaling
        self.inference, self.own_metrics, self._piece = inference, metrics, items_per_piece(spec)

    def pieces(self, dataset: Dataset, start: int, stop: int) -> Iterator[tuple[Dataset, Any]]:
        """A few of these items at a time, with the last layer's outputs in their order."""
        kind = self._spec.schema.kind
        walk = {"samples": self._samples, "recordings": self._recordings}.get(
            kind, self._utterances
        )
        for first in range(start, stop, self._piece):
            last = min(first + self._piece, stop)
            yield dataset.select(np.arange(first, last)), walk(dataset, first, last)

    def score(self, dataset: Dataset, start: int, stop: int, must_rank: bool = False) -> Tally:
        """It has examples if these are the first items, and a ranking unless that is too dear."""
        columns = self._task.ranked_columns
        ranks = columns and (must_rank or dataset.samples * columns <= USUALLY_RANKED)
        total, held = Total(), []
        examples: Examples = []
        whole = [each for each in self.own_metrics if not each.is_per_sample]
        for piece, outputs in self.pieces(dataset, start, stop):
            results = outputs, piece.all_labels()
            values = {m.name: m.function(*results) for m in self.own_metrics if m.is_per_sample}
            sums = {name: (float(each.sum()), float(each.size)) for name, each in values.items()}
            ranking = self._task.ranking(*results).tobytes() if ranks else b""
            total.add(self._task.tally(*results), sums, ranking)
            examples = examples or ([] if start else self._task.examples(*results))
            held += [results] if whole else []
        joined = [*map(_joined, zip(*held, strict=True))]
        total.add(0, {each.name: (float(each.function(*joined)), 1.0) for each in whole})
        return Tally(total.counts, examples, total.sums, b"".join(total.rankings))

    def _samples(self, dataset: Dataset, start: int, stop: int) -> HostArray:
        lanes = self.inference.lanes
        batches = (np.arange(at, min(at + lanes, stop)) for at in range(start, stop, lanes))
        inputs = (self._scaling.apply(dataset.inputs(rows)) for rows in batches)
        return np.concatenate([self.inference.samples(x) for x in inputs])

    def _recordings(self, dataset: Dataset, start: int, stop: int) -> HostArray:
        """A recording to a lane, from its first step to its last, with the state carried along."""
        windows = [
            self.inference.sequences(
                [self._window(dataset, item, first) for item in range(start, stop)], first == 0
            )
            for first in range(0, dataset.lengths[start:stop].max(), self._spec.window)
        ]
        return np.concatenate([part for lane in zip(*windows, strict=True) for part in lane])

    def _window(self, dataset: Dataset, item: int, first: int) -> HostArray:
        stop = min(first + self._spec.window, dataset.lengths[item])
        if not len(rows := dataset.starts[item] + np.arange(first, stop)):
            return np.empty((0, *self._spec.schema.shape))
        return dataset.scaling_of(item, self._scaling).apply(dataset.inputs(rows))

    def _utterances(self, dataset: Dataset, start: int, stop: int) -> list[HostArray]:
        lengths, lanes = dataset.lengths[start:stop], self.inference.lanes
        stored = np.split(dataset.inputs(dataset.rows_of(start, stop)), np.cumsum(lengths)[:-1])
        inputs = [self._scaling.for_utterance(x).apply(x) for x in stored]
        order, outputs = np.argsort(lengths, kind="stable"), []
        for first in range(0, len(order), lanes):
            outputs += self.inference.sequences([inputs[i] for i in order[first:][:lanes]], True)
        return [outputs[place] for place in np.argsort(order)]


def _joined(parts: Sequence[Any]) -> Any:
    is_lists = isinstance(parts[0], list)
    return [each for part in parts for each in part] if is_lists else np.concatenate(parts)
