"""Layers without parameters."""

import math
import zlib

from hpcdl.config import Fraction, Settings
from hpcdl.native.backends.base import Array
from hpcdl.native.layers.base import Layer, Pass, Slot


class Flatten(Layer):
    def __init__(self, options: Settings, slot: Slot) -> None:
        super().__init__(options, slot)
        self.output_shape = (math.prod(slot.input_shape),)

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        self.ops.copy(y, x.reshape(*y.shape))

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        if dx is not None:
            self.ops.copy(dx, dy.reshape(*dx.shape))


class Dropout(Layer):
    class Options(Settings, frozen=True):
        rate: Fraction = 0.5

    def __init__(self, options: Options, slot: Slot) -> None:
        super().__init__(options, slot)
        self.salt = zlib.crc32(slot.key.encode()) >> 1  # gives each layer its own mask

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        if batch.training:
            self.ops.dropout(x, y, batch.key, self.salt, self.options.rate)
        else:
            self.ops.copy(y, x)

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        if dx is not None:
            self.forward(dy, dx, batch)
