"""An architecture with memory on a back end, able to run forward and backward."""

from hpcdl.config import Precision
from hpcdl.native.architecture import Architecture
from hpcdl.native.backends.base import BFLOAT16, Array, Backend, Padding
from hpcdl.native.layers.base import Capacity, Pass


class Network:
    """Allocates all its memory up front. Fill `inputs` and `control`, then call `forward`.

    `inputs` has room for several `batches` of equal size, end to end. In bfloat16 the layers read a
    copy of the parameters, so call `round_parameters` after writing to `state`.
    """

    def __init__(
        self,
        architecture: Architecture,
        ops: Backend,
        capacity: Capacity,
        precision: Precision = "float32",
        batches: int = 1,
        frozen: frozenset[int] = frozenset(),
    ) -> None:
        self.ops, self._chain = ops, architecture.new_chain()
        dtype = BFLOAT16 if precision == "bfloat16" else None
        self.least_steps = architecture.least_steps()
        self.capacity = capacity = capacity._replace(steps=max(capacity.steps, self.least_steps))
        self.state = ops.zeros((architecture.layout.size,))
        self.parameters = self.state[: architecture.layout.parameter_size]
        self.gradients = ops.zeros(self.parameters.shape) if capacity.trainable else None
        self.rounded = None if dtype is None else ops.zeros(self.parameters.shape, dtype)
        for name, tensor in self._chain.tensors.items():
            tensor.value = architecture.layout.view(self.state, name)
            if capacity.trainable and tensor.trainable:
                tensor.gradient = architecture.layout.view(self.gradients, name)
                if int(name.partition(".")[0]) in frozen:  # keeps it out of the gradients' norm
                    tensor.gradient = ops.zeros(tensor.shape)
            if dtype is not None and tensor.trainable:
                tensor.rounded = architecture.layout.view(self.rounded, name)
        self._chain.ops, self._chain.activation_dtype = ops, dtype
        self._chain.allocate(capacity)
        self._chain.freeze(frozen)
        self.carried = [array for layer in self._chain.walk() for array in layer.carried]

        self.output_capacity = capacity._replace(steps=self._chain.output_steps(capacity.steps))
        self.inputs = ops.zeros((batches * capacity.rows, *architecture.input_shape), dtype)
        shape = self.output_capacity.rows, architecture.outputs
        self.outputs = self._y = ops.zeros(shape)
        self.output_delta: Array = ops.zeros(shape) if capacity.trainable else None
        self._dy: Array = self.output_delta
        if dtype is not None:  # losses are float32
            self._y, self._dy = ops.zeros(shape, dtype), ops.zeros(shape, dtype)
        # The dropout key, then each lane's length, then each lane's reset flag: one upload.
        self.is_sequences = architecture.kind != "samples"
        self.control = ops.zeros((1 + 2 * capacity.lanes if self.is_sequences else 1,), "int32")

    def round_parameters(self) -> None:
        if self.rounded is not None:
            self.ops.copy(self.rounded, self.parameters)

    def padded_rows(self, rows: int) -> int:
        """Returns the number of rows that a batch of `rows` takes, including its padding."""
        if not self.is_sequences:
            return rows
        lanes, most_steps, _ = self.capacity
        return lanes * min(self.ops.padded_steps(max(rows // lanes, self.least_steps)), most_steps)

    def input_pass(
        self, rows: int, training: bool, delta_limit: float = 0.0, control: Array | None = None
    ) -> Pass:
        """Describes a batch of `rows`. A `delta_limit` clamps the gradients between layers."""
        control, lanes = self.control if control is None else control, self.capacity.lanes
        batch = Pass(training, rows, control[:1], delta_limit=delta_limit)
        if not self.is_sequences:
            return batch
        padding = Padding(control[1 : 1 + lanes], rows // lanes)
        return batch._replace(padding=padding, reset=control[1 + lanes :])

    def forward(self, batch: Pass, index: int = 0) -> Pass:
        """Runs one of the batches in `inputs`, and returns the pass at `outputs`."""
        result, x = self._chain.output_pass(batch), self._batch_of_inputs(batch, index)
        if batch.padding:
            self.ops.clear_padding(x, batch.padding)
        self._chain.forward(x, self._y[: result.rows], batch)
        if self._y is not self.outputs:
            self.ops.copy(self.outputs[: result.rows], self._y[: result.rows])
        return result

    def backward(self, batch: Pass, index: int = 0) -> None:
        """Computes `gradients` from `output_delta`."""
        rows, x = self._chain.output_pass(batch).rows, self._batch_of_inputs(batch, index)
        if self._dy is not self.output_delta:
            self.ops.copy(self._dy[:rows], self.output_delta[:rows])
        self._chain.backward(x, self._y[:rows], self._dy[:rows], None, batch)

    def _batch_of_inputs(self, batch: Pass, index: int) -> Array:
        return self.inputs[index * batch.rows : (index + 1) * batch.rows]
