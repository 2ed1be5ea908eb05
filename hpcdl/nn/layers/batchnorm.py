"""Batch normalisation as a layer of its own."""

from hpcdl.backends.base import Activation, Array, Shape
from hpcdl.config import Settings
from hpcdl.nn.layers.base import Layer
from hpcdl.nn.layers.finish import Normaliser


class BatchNorm(Layer):
    """Normalises each feature or channel: the last axis, over all the others."""

    class Options(Settings, frozen=True):
        activation: Activation = "linear"

    def __init__(self, options: Options, input_shape: Shape, outputs: int) -> None:
        super().__init__(options, input_shape, outputs)
        self.norm = Normaliser(self, input_shape[-1], options.activation)

    def allocate(self, rows: int) -> None:
        self.norm.allocate()

    def forward(self, x: Array, y: Array, training: bool) -> None:
        self.norm.forward(self._matrix(x), self._matrix(y), training)

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None) -> None:
        self.norm.backward(self._matrix(dy), self._matrix(x), self._matrix(y))
        if dx is not None:
            self.ops.copy(dx, dy)

    def _matrix(self, array: Array) -> Array:
        return array.reshape(-1, self.input_shape[-1])
