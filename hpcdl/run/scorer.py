"""Runs a model forward over data."""

from collections.abc import Iterator

import numpy as np

from hpcdl.backends.base import Backend, HostArray
from hpcdl.data.dataset import Dataset
from hpcdl.nn.network import Network
from hpcdl.run.model import Design

ROWS = 256  # not batch.size, so that metrics do not depend on that


class Scorer:
    """Fill `network.state` first."""

    def __init__(self, design: Design, ops: Backend) -> None:
        self.task, self._scaling = design.task(), design.input_scaling
        self.network = Network(design.architecture(), ops, ROWS, trainable=False)
        self._inputs = ops.mirror(self.network.inputs)
        self._outputs = ops.mirror(self.network.outputs)

    def outputs(self, x: HostArray) -> HostArray:
        """The last layer's outputs for inputs as they were imported."""
        result = np.empty((len(x), self.task.outputs), np.float32)
        for start in range(0, len(x), ROWS):
            rows = min(ROWS, len(x) - start)
            self._scaling.apply(x[start : start + rows], self._inputs.host[:rows])
            self._inputs.upload()
            self.network.forward(rows, training=False)
            result[start : start + rows] = self._outputs.read()[:rows]
        return result

    def outputs_over(self, dataset: Dataset, start: int, stop: int) -> Iterator[HostArray]:
        for first in range(start, stop, ROWS):
            yield self.outputs(dataset.inputs(np.arange(first, min(first + ROWS, stop))))

    def tally(self, dataset: Dataset, start: int, stop: int) -> HostArray:
        outputs = np.concatenate(list(self.outputs_over(dataset, start, stop)))
        return self.task.tally(outputs, dataset.labels(np.arange(start, stop)))
