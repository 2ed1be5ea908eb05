"""An architecture with memory on a back end, able to run forward and backward."""

from hpcdl.backends.base import Array, Backend, Padding
from hpcdl.nn.architecture import Architecture
from hpcdl.nn.layers.base import Capacity, Pass


class Network:
    """All its memory is allocated here. Fill `inputs` and `control`, then call `forward`."""

    def __init__(self, architecture: Architecture, ops: Backend, capacity: Capacity) -> None:
        self.ops, self._chain = ops, architecture.new_chain()
        self.least_steps = architecture.least_steps()
        self.capacity = capacity = capacity._replace(steps=max(capacity.steps, self.least_steps))
        self.state = ops.zeros((architecture.state_size,))
        self.parameters = self.state[: architecture.parameter_size]
        self.gradients = ops.zeros(self.parameters.shape) if capacity.trainable else None
        for name, tensor in self._chain.tensors.items():
            tensor.value = architecture.view(self.state, name)
            if capacity.trainable and tensor.trainable:
                tensor.gradient = architecture.view(self.gradients, name)
        self._chain.ops = ops
        self._chain.allocate(capacity)
        self.carried = [array for layer in self._chain.walk() for array in layer.carried]

        self.output_capacity = capacity._replace(steps=self._chain.output_steps(capacity.steps))
        self.inputs = ops.zeros((capacity.rows, *architecture.input_shape))
        self.outputs = ops.zeros((self.output_capacity.rows, architecture.outputs))
        self.output_delta: Array = ops.zeros(self.outputs.shape) if capacity.trainable else None
        # The dropout key, then each lane's length, then each lane's reset flag: one upload.
        self.is_sequences = architecture.kind != "samples"
        self.control = ops.zeros((1 + 2 * capacity.lanes * self.is_sequences,), "int32")

    def input_pass(self, rows: int, training: bool, delta_limit: float = 0.0) -> Pass:
        """For the first `rows` of `inputs`. A `delta_limit` clamps the deltas on the way back."""
        batch, lanes = (
            Pass(training, rows, self.control[:1], delta_limit=delta_limit),
            self.capacity.lanes,
        )
        if not self.is_sequences:
            return batch
        padding = Padding(self.control[1 : 1 + lanes], rows // lanes)
        return batch._replace(padding=padding, reset=self.control[1 + lanes :])

    def forward(self, batch: Pass) -> Pass:
        """Returns the pass at `outputs`."""
        result, x = self._chain.output_pass(batch), self.inputs[: batch.rows]
        if batch.padding:
            self.ops.clear_padding(x, batch.padding)
        self._chain.forward(x, self.outputs[: result.rows], batch)
        return result

    def backward(self, batch: Pass) -> None:
        """From `output_delta` to `gradients`."""
        rows = self._chain.output_pass(batch).rows
        x, y, dy = self.inputs[: batch.rows], self.outputs[:rows], self.output_delta[:rows]
        self._chain.backward(x, y, dy, None, batch)
