"""Batch normalisation as a layer of its own."""

from hpcdl.config import Settings
from hpcdl.native.backends.base import Activation, Array
from hpcdl.native.layers.base import Capacity, Layer, Pass, Slot
from hpcdl.native.layers.epilogue import Normaliser


class BatchNorm(Layer):
    """Normalises each feature or channel: the last axis, over all the others."""

    class Options(Settings, frozen=True):
        activation: Activation = "linear"

    def __init__(self, options: Options, slot: Slot) -> None:
        super().__init__(options, slot)
        self.norm = Normaliser(self, slot.input_shape[-1], options.activation)

    def allocate(self, capacity: Capacity) -> None:
        self.norm.allocate()

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        self.norm.forward(self._matrix(x), self._matrix(y), batch)

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        self.norm.backward(self._matrix(dy), self._matrix(x), self._matrix(y), batch)
        if dx is not None:
            self.ops.copy(dx, dy)

    def _matrix(self, array: Array) -> Array:
        return array.reshape(-1, self.input_shape[-1])
