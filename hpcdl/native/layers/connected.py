"""The fully connected layer."""

import math

from hpcdl.config import Count, Settings
from hpcdl.native.backends.base import Activation, Array
from hpcdl.native.layers.base import Capacity, Layer, Pass, Slot, uniform
from hpcdl.native.layers.epilogue import Epilogue


class Connected(Layer):
    """y = activation(x W^T + b), or with a batchnorm in place of b. It flattens its input."""

    class Options(Settings, frozen=True):
        size: Count | None = None  # unset: as many as the dataset has classes or targets
        batchnorm: bool = False
        activation: Activation = "linear"

    def __init__(self, options: Options, slot: Slot) -> None:
        super().__init__(options, slot)
        fan_in, size = math.prod(slot.input_shape), options.size or slot.outputs
        self.output_shape = (size,)
        self.weight = self.add("weight", (size, fan_in), uniform(fan_in))
        self.epilogue = Epilogue(self, size, fan_in, options.batchnorm, options.activation)

    def training_flops(self, steps: int, with_dx: bool) -> int:
        return 2 * (2 + with_dx) * steps * math.prod(self.weight.shape)

    def allocate(self, capacity: Capacity) -> None:
        self.epilogue.allocate(capacity.rows)

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        x = x.reshape(len(x), -1)
        self.ops.matmul(x, self.operand(self.weight), self.epilogue.product(y), transpose_b=True)
        self.epilogue.forward(y, batch)

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        self.epilogue.backward(y, dy, batch)
        self.ops.matmul(dy, x.reshape(len(x), -1), self.weight.gradient, transpose_a=True)
        if dx is not None:
            self.ops.matmul(dy, self.operand(self.weight), dx.reshape(len(x), -1))
