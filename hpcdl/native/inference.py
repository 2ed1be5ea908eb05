"""hpcdl's own layers, run forward for an `Evaluator`."""

import math

import numpy as np

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.data.batchers import Batch, as_rows
from hpcdl.native.backends.base import Backend, HostArray
from hpcdl.native.layers.base import Capacity
from hpcdl.native.network import Network
from hpcdl.native.stored import architecture_of
from hpcdl.training.evaluator import ITEMS_PER_PIECE, side_by_side

MOST_ROWS, MOST_LAYER_FLOATS, UTTERANCE_LANES = 256, 1 << 22, 16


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


class NativeInference:
    """Fill `network.state` first. `longest` is the most rows that an item will have."""

    def __init__(self, spec: ModelSpec, ops: Backend, longest: int) -> None:
        self._architecture = architecture = architecture_of(spec)
        widest = max(math.prod(layer.output_shape) for layer in architecture.chain.walk())
        self.lanes, steps = {
            "samples": (min(max(MOST_LAYER_FLOATS // widest, 1), MOST_ROWS), 1),
            "recordings": (ITEMS_PER_PIECE["recordings"], spec.window),
            "utterances": (UTTERANCE_LANES, longest),
        }[spec.schema.kind]
        self.network = Network(architecture, ops, Capacity(self.lanes, steps, trainable=False))
        self._inputs, self._outputs = HostInputs(self.network), ops.mirror(self.network.outputs)
        self.notices = ops.notices if ops.device == "cuda" else []

    def samples(self, x: HostArray) -> HostArray:
        return self._run(Batch(x)).copy()

    def sequences(self, lanes: list[HostArray], reset: bool) -> list[HostArray]:
        x, lengths = side_by_side(lanes, self.lanes)
        outputs = self._run(Batch(as_rows(x), lengths=lengths, reset=np.full(self.lanes, reset)))
        steps = self._architecture.chain.output_steps(lengths)
        return [outputs[index :: self.lanes][: steps[index]].copy() for index in range(len(lanes))]

    def _run(self, batch: Batch) -> HostArray:
        rows = self._inputs.send(batch)
        result = self.network.forward(self.network.input_pass(rows, training=False))
        return self._outputs.read()[: result.rows]
