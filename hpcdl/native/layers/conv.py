"""Convolutions, with a fused batchnorm and activation."""

import math
from typing import ClassVar, Literal

from hpcdl.config import Count, CountOrZero, Settings
from hpcdl.native.backends.base import Activation, Array
from hpcdl.native.layers.base import Capacity, Pass, Slot, uniform
from hpcdl.native.layers.epilogue import Epilogue
from hpcdl.native.layers.sliding import Along, Sliding


class Conv2d(Sliding):
    """A convolution, whose weight is [filter][kernel rows][kernel columns][channel]."""

    dimensions: ClassVar = 2

    class Options(Settings, frozen=True):
        filters: Count
        size: Count = 3
        stride: Count = 1
        padding: CountOrZero | Literal["same"] = "same"
        batchnorm: bool = False
        activation: Activation = "linear"
        along: Along | None = None  # conv1d only; unset: time for utterances, else the input

    def __init__(self, options: Options, slot: Slot) -> None:
        sliding = options.along, options.size, options.stride, options.padding
        super().__init__(options, slot, self.dimensions, *sliding)
        self._filters = filters = options.filters
        self.output_shape = (*self.output_sides, filters)
        fan_in = math.prod(self.kernel) * self.channels
        self.weight = self.add("weight", (filters, *self.kernel, self.channels), uniform(fan_in))
        self.epilogue = Epilogue(self, filters, fan_in, options.batchnorm, options.activation)

    def training_flops(self, steps: int, with_dx: bool) -> int:
        windows = self.output_steps(steps) * math.prod(self.output_sides)
        return 2 * (2 + with_dx) * windows * math.prod(self.weight.shape)

    def allocate(self, capacity: Capacity) -> None:
        super().allocate(capacity)
        self.epilogue.allocate(self.largest_window.windows)

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        self.shorten_lanes(batch)
        y = y.reshape(-1, self._filters)
        self.convolve(x, self.epilogue.product(y), batch)
        self.epilogue.forward(y, self.output_pass(batch))

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        y, dy = y.reshape(-1, self._filters), dy.reshape(-1, self._filters)
        self.epilogue.backward(y, dy, self.output_pass(batch))
        self.convolve_backward(x, dy, dx, batch)

    def convolve(self, x: Array, product: Array, batch: Pass) -> None:
        weight = self.operand(self.weight).reshape(self._filters, -1)
        self.ops.conv_forward(x, weight, product, self.window(batch))

    def convolve_backward(self, x: Array, delta: Array, dx: Array | None, batch: Pass) -> None:
        weight = self.operand(self.weight).reshape(self._filters, -1)
        gradient = self.weight.gradient.reshape(self._filters, -1)
        self.ops.conv_backward(x, weight, delta, gradient, dx, self.window(batch))


class Conv1d(Conv2d):
    dimensions: ClassVar = 1
