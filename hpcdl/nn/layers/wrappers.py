"""What a chain runs in place of some layers: a fused pair, or a float32 layer among others."""

from hpcdl.backends.base import Array, Pooling
from hpcdl.nn.layers.base import Capacity, Layer, Pass, Steps
from hpcdl.nn.layers.conv import Conv1d, Conv2d
from hpcdl.nn.layers.pool import MaxPool


class ConvPool(Layer):
    """A convolution whose batchnorm also does the max pooling that follows it.

    The unpooled activations and their gradient, a network's largest arrays, then never exist.
    """

    def __init__(self, conv: Conv2d, pool: MaxPool) -> None:
        super().__init__(conv.options, conv.slot)
        self._conv, self._pool, self.output_shape = conv, pool, pool.output_shape

    @classmethod
    def of(cls, conv: Layer, pool: Layer) -> "ConvPool | None":
        if (type(conv) is not Conv2d and type(conv) is not Conv1d) or type(pool) is not MaxPool:
            return None
        abuts = set(pool.kernel) == {pool.stride} and not (conv.along_time or pool.along_time)
        return cls(conv, pool) if conv.options.batchnorm and abuts else None

    def allocate(self, capacity: Capacity) -> None:
        self._conv.allocate(capacity)
        self._pool.allocate(capacity)
        assert self._conv.epilogue.norm
        self._norm = self._conv.epilogue.norm.arrays, self.options.activation

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        product, pooling = self._arrays(y, batch)
        self._conv.convolve(x, product, batch)
        self.ops.batchnorm_pool_forward(
            product, y, *self._norm, batch.training, batch.padding, pooling
        )

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        product, pooling = self._arrays(y, batch)
        self.ops.batchnorm_pool_backward(dy, product, y, *self._norm, batch.padding, pooling)
        self._conv.convolve_backward(x, product, dx, batch)

    def _arrays(self, y: Array, batch: Pass) -> tuple[Array, Pooling]:
        product = self._conv.epilogue.products[: self._conv.window(batch).windows]
        return product, Pooling(self._pool.window(batch), self._pool.choices(y))


class InFloat32(Layer):
    """Converts what goes into a layer from bfloat16, and what comes out of it back."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer.options, layer.slot)
        self._layer, self.output_shape = layer, layer.output_shape

    def allocate(self, capacity: Capacity) -> None:
        self._layer.allocate(capacity)
        rows = capacity.lanes * self.output_steps(capacity.steps)
        shapes = (capacity.rows, *self.input_shape), (rows, *self.output_shape)
        self._x, self._y, self._dx, self._dy = map(self.ops.zeros, shapes * 2)

    def output_steps(self, steps: Steps) -> Steps:
        return self._layer.output_steps(steps)

    def output_pass(self, batch: Pass) -> Pass:
        return self._layer.output_pass(batch)

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        wide_x, wide_y = self._x[: len(x)], self._y[: len(y)]
        self.ops.copy(wide_x, x)
        self._layer.forward(wide_x, wide_y, batch)
        if padding := self.output_pass(batch).padding:
            self.ops.clear_padding(wide_y, padding)  # its backward pass may read them
        self.ops.copy(y, wide_y)

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        wide_dy, wide_dx = self._dy[: len(y)], None if dx is None else self._dx[: len(x)]
        self.ops.copy(wide_dy, dy)
        self._layer.backward(self._x[: len(x)], self._y[: len(y)], wide_dy, wide_dx, batch)
        if dx is not None:
            self.ops.copy(dx, wide_dx)
