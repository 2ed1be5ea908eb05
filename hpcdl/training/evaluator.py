"""Runs a model forward over a dataset, seeing every sample, step or utterance once.

Batch shapes are fixed, and not batch.size, so that metrics do not depend on that.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from hpcdl.backends.base import Backend, HostArray
from hpcdl.checkpoint.model import ModelSpec
from hpcdl.data.batchers import Batch, as_rows
from hpcdl.data.dataset import Dataset
from hpcdl.nn.layers.base import Capacity
from hpcdl.nn.network import Network
from hpcdl.training.native import architecture_of

MOST_ROWS, MOST_LAYER_FLOATS = 256, 1 << 22


class HostInputs:
    """For a batch whose inputs the host has made."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._inputs = network.ops.mirror(network.inputs)
        self._control = network.ops.mirror(network.control)

    def send(self, batch: Batch) -> int:
        """Queues the copies, and returns how many rows the network should take."""
        self._control.wait()  # it is uploaded last, so the inputs' memory is free as well
        self._inputs.host[: len(batch.x)] = batch.x
        self._inputs.upload(len(batch.x))
        batch.write_control(self._control.host)
        self._control.upload()
        return self._network.padded_rows(len(batch.x))


class Evaluator(ABC):
    """Fill `network.state` first. `longest` is the most rows that an item will have."""

    items_per_piece: ClassVar[int]  # the unit of a scoring lease

    def __init__(self, spec: ModelSpec, ops: Backend, longest: int) -> None:
        self.task, self._scaling = spec.task(), spec.input_scaling
        self._architecture = architecture_of(spec)
        lanes, steps = self._shape(spec, longest)
        self.network = Network(self._architecture, ops, Capacity(lanes, steps, trainable=False))
        self._inputs, self._outputs = HostInputs(self.network), ops.mirror(self.network.outputs)

    @abstractmethod
    def _shape(self, spec: ModelSpec, longest: int) -> tuple[int, int]: ...

    @abstractmethod
    def outputs(self, dataset: Dataset, start: int, stop: int) -> Any:
        """The last layer's outputs for a piece of the items, in their order."""

    def score(
        self, dataset: Dataset, start: int, stop: int
    ) -> tuple[HostArray, list[tuple[str, str]]]:
        """A piece's tally and, for the first piece, some examples."""
        labels = dataset.select(np.arange(start, stop)).all_labels()
        results = self.outputs(dataset, start, stop), labels
        return self.task.tally(*results), [] if start else self.task.examples(*results)

    def _run(self, batch: Batch) -> HostArray:
        rows = self._inputs.send(batch)
        result = self.network.forward(self.network.input_pass(rows, training=False))
        return self._outputs.read()[: result.rows]

    def _run_lanes(self, lanes: list[HostArray], reset: bool = True) -> list[HostArray]:
        """One normalised sequence for each leading lane, and the outputs of each."""
        width = self.network.capacity.lanes
        lengths = np.array([len(lane) for lane in lanes] + [0] * (width - len(lanes)))
        x = np.zeros((lengths.max(), width, *self._architecture.input_shape), np.float32)
        for index, lane in enumerate(lanes):
            x[: len(lane), index] = lane
        outputs = self._run(Batch(as_rows(x), lengths=lengths, reset=np.full(width, reset)))
        steps = self._architecture.chain.output_steps(lengths)
        return [outputs[index::width][: steps[index]].copy() for index in range(len(lanes))]


class SampleEvaluator(Evaluator):
    items_per_piece = 1024

    def _shape(self, spec: ModelSpec, longest: int) -> tuple[int, int]:
        widest = max(math.prod(layer.output_shape) for layer in self._architecture.chain.walk())
        return min(max(MOST_LAYER_FLOATS // widest, 1), MOST_ROWS), 1

    def outputs(self, dataset: Dataset, start: int, stop: int) -> HostArray:
        lanes = self.network.capacity.lanes
        batches = (
            np.arange(first, min(first + lanes, stop)) for first in range(start, stop, lanes)
        )
        inputs = (self._scaling.apply(dataset.inputs(rows)) for rows in batches)
        return np.concatenate([self._run(Batch(x)).copy() for x in inputs])


class RecordingEvaluator(Evaluator):
    """A recording to a lane, from its first step to its last, with the state carried along."""

    items_per_piece = 4

    def _shape(self, spec: ModelSpec, longest: int) -> tuple[int, int]:
        return self.items_per_piece, spec.window

    def outputs(self, dataset: Dataset, start: int, stop: int) -> HostArray:
        steps = self.network.capacity.steps
        windows = [
            self._run_lanes(
                [self._window(dataset, item, first, steps) for item in range(start, stop)],
                reset=first == 0,
            )
            for first in range(0, dataset.lengths[start:stop].max(), steps)
        ]
        return np.concatenate([part for lane in zip(*windows, strict=True) for part in lane])

    def _window(self, dataset: Dataset, item: int, first: int, steps: int) -> HostArray:
        rows = dataset.starts[item] + np.arange(first, min(first + steps, dataset.lengths[item]))
        if not len(rows):
            return np.empty((0, *self._architecture.input_shape))
        return self._scaling.for_recording(dataset.sequences[item]).apply(dataset.inputs(rows))


class UtteranceEvaluator(Evaluator):
    items_per_piece = 64

    def _shape(self, spec: ModelSpec, longest: int) -> tuple[int, int]:
        return 16, longest

    def outputs(self, dataset: Dataset, start: int, stop: int) -> list[HostArray]:
        lengths, lanes = dataset.lengths[start:stop], self.network.capacity.lanes
        stored = np.split(dataset.inputs(dataset.rows_of(start, stop)), np.cumsum(lengths)[:-1])
        inputs = [self._scaling.for_utterance(x).apply(x) for x in stored]
        order, outputs = np.argsort(lengths, kind="stable"), []
        for first in range(0, len(order), lanes):
            outputs += self._run_lanes([inputs[index] for index in order[first : first + lanes]])
        return [outputs[place] for place in np.argsort(order)]


EVALUATORS: dict[str, type[Evaluator]] = {
    "samples": SampleEvaluator,
    "recordings": RecordingEvaluator,
    "utterances": UtteranceEvaluator,
}
