"""An architecture with memory on a back end, able to run forward and backward."""

from itertools import pairwise

from hpcdl.backends.base import Array, Backend
from hpcdl.nn.architecture import Architecture


class Network:
    """Takes batches of up to `rows`. All its memory is allocated here."""

    def __init__(
        self, architecture: Architecture, ops: Backend, rows: int, trainable: bool = True
    ) -> None:
        self.ops = ops
        self.state = ops.zeros((architecture.state_size,))
        self.parameters = self.state[: architecture.parameter_size]
        self.gradients = ops.zeros((architecture.parameter_size,)) if trainable else None
        self.layers = architecture.new_layers()
        for index, layer in enumerate(self.layers):
            for name, tensor in layer.tensors.items():
                tensor.value = architecture.view(self.state, f"{index}.{name}")
                if trainable and tensor.trainable:
                    tensor.gradient = architecture.view(self.gradients, f"{index}.{name}")
            layer.ops = ops
            layer.allocate(rows)

        shapes = [(rows, *layer.output_shape) for layer in self.layers]
        self.inputs = ops.zeros((rows, *architecture.input_shape))
        self._values = [self.inputs, *map(ops.zeros, shapes)]
        self.outputs = self._values[-1]
        if trainable:
            self._deltas = [ops.zeros(shape) for shape in shapes]
            self.output_delta = self._deltas[-1]

    def forward(self, rows: int, training: bool) -> Array:
        """From the first `rows` of `inputs` to those of `outputs`."""
        for layer, (x, y) in zip(self.layers, pairwise(self._values), strict=True):
            layer.forward(x[:rows], y[:rows], training)
        return self.outputs[:rows]

    def backward(self, rows: int, delta_limit: float = 0.0) -> None:
        """From `output_delta` to `gradients`. A `delta_limit` clamps the deltas on the way."""
        for index in reversed(range(len(self.layers))):
            x, y = self._values[index][:rows], self._values[index + 1][:rows]
            dy = self._deltas[index][:rows]
            if delta_limit:
                self.ops.clamp(dy, delta_limit)
            self.layers[index].backward(x, y, dy, self._deltas[index - 1][:rows] if index else None)
