"""Max and average pooling, over a signal, an image or time. A partial window is left out."""

from typing import ClassVar

from hpcdl.config import Count, Settings
from hpcdl.native.backends.base import Array
from hpcdl.native.layers.base import Capacity, Pass, Slot
from hpcdl.native.layers.sliding import Along, Sliding


class MaxPool(Sliding):
    takes_maximum: ClassVar = True

    class Options(Settings, frozen=True):
        size: Count | None = None  # unset: the whole input
        stride: Count | None = None  # unset: the size
        along: Along | None = None

    def __init__(self, options: Options, slot: Slot) -> None:
        dimensions = 2 if len(slot.input_shape) > 2 else 1
        super().__init__(options, slot, dimensions, options.along, options.size, options.stride)
        self.output_shape = (*self.output_sides, self.channels)

    def allocate(self, capacity: Capacity) -> None:
        super().allocate(capacity)
        if self.takes_maximum:
            self._all_choices = self.ops.zeros(
                (self.largest_window.windows * self.channels,), "int32"
            )

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        self.shorten_lanes(batch)
        self.ops.pool_forward(x, y, self.choices(y), self.window(batch))

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        if dx is not None:
            self.ops.pool_backward(dy, dx, self.choices(y), self.window(batch))

    def choices(self, y: Array) -> Array | None:
        return self._all_choices[: y.size] if self.takes_maximum else None


class AveragePool(MaxPool):
    takes_maximum: ClassVar = False
