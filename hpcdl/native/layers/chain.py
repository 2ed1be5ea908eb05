"""Layers that hold other layers, and run them in order."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from hpcdl.native.backends.base import Array, Pooling, Shape
from hpcdl.native.layers.base import Capacity, Layer, Pass, Slot, Steps, is_built_in
from hpcdl.native.layers.conv import Conv1d, Conv2d
from hpcdl.native.layers.pool import MaxPool
from hpcdl.native.layers.registry import build_layer
from hpcdl.native.layers.simple import Dropout


class Sequential(Layer):
    """Runs layers in order: a whole network, or a branch of a built-in block.

    Like any layer, it reads `y` again in the backward pass, and overwrites `dy`.
    """

    _fuses_layers: ClassVar[bool] = True
    _frozen_stages = 0  # how many of the first stages are frozen, and so need no gradient

    def __init__(self, options: Any, slot: Slot, tables: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(options, slot)
        self.layers: list[Layer] = []
        self._stages = self.layers
        for index, table in enumerate(tables):
            place = slot._replace(key=f"{slot.key}.{index}", input_shape=self.output_shape)
            self.layers.append(layer := build_layer(table, place))
            self.tensors |= {f"{index}.{name}": tensor for name, tensor in layer.tensors.items()}
            self.output_shape = layer.output_shape

    def walk(self) -> Iterator[Layer]:
        """Yields every layer inside it, at any depth."""
        for layer in self.layers:
            yield layer
            if isinstance(layer, Sequential):
                yield from layer.walk()
            elif isinstance(layer, Block):
                yield from (inner for branch in layer.branches.values() for inner in branch.walk())

    def training_flops(self, steps: int, with_dx: bool) -> int:
        total = 0
        for layer in self.layers:
            total += layer.training_flops(steps, with_dx)
            steps, with_dx = layer.output_steps(steps), True
        return total

    def allocate(self, capacity: Capacity) -> None:
        self._stages = self._plan_stages()
        shapes = []
        for stage in self._stages:
            stage.ops = self.ops
            stage.allocate(capacity)
            capacity = capacity._replace(steps=stage.output_steps(capacity.steps))
            shapes.append((capacity.rows, *stage.output_shape))
        self._values = [self.ops.zeros(shape, self.activation_dtype) for shape in shapes[:-1]]
        self._deltas = self._new_deltas(shapes[:-1]) if capacity.trainable else []

    def freeze(self, layers: Collection[int]) -> None:
        """Runs the frozen layers at the start in eval mode, except dropout.

        Call it after `allocate`.
        """
        learning = (each for i, each in enumerate(self.layers) if each.tensors and i not in layers)
        if layers and (first := next(learning, None)):
            self._frozen_stages = [each.slot for each in self._stages].index(first.slot)

    def _plan_stages(self) -> list[Layer]:
        """Returns the layers to run, fused or wrapped for float32 where that applies."""
        stages: list[Layer] = []
        for layer in self.layers:
            layer.ops = self.ops
            if is_built_in(layer) or layer.takes_bfloat16:
                layer.activation_dtype = self.activation_dtype
            elif self.activation_dtype is not None:
                layer = InFloat32(layer)
            if stages and self._fuses_layers and (fused := ConvPool.of(stages[-1], layer)):
                stages[-1] = fused
            else:
                stages.append(layer)
        return stages

    def _new_deltas(self, shapes: list[Shape]) -> list[Array]:
        if not all(map(is_built_in, self.layers)):
            return [self.ops.zeros(shape, self.activation_dtype) for shape in shapes]
        # A gradient is not needed once the next is computed from it, so two buffers alternate.
        sizes = list(map(math.prod, shapes))
        buffers = [
            self.ops.zeros((max(sizes[turn::2], default=0),), self.activation_dtype)
            for turn in range(2)
        ]
        return [buffers[i % 2][: sizes[i]].reshape(*shape) for i, shape in enumerate(shapes)]

    def output_steps(self, steps: Steps) -> Steps:
        for layer in self.layers:
            steps = layer.output_steps(steps)
        return steps

    def output_pass(self, batch: Pass) -> Pass:
        return self._passes(batch)[-1]

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        passes = self._passes(batch)
        values = _cut_to_batch(x, self._values, y, passes)
        for index, layer in enumerate(self._stages):
            is_frozen = index < self._frozen_stages and not isinstance(layer, Dropout)
            own = passes[index]._replace(training=False) if is_frozen else passes[index]
            layer.forward(values[index], values[index + 1], own)
            if padding := passes[index + 1].padding:
                self.ops.clear_padding(values[index + 1], padding)

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        passes = self._passes(batch)
        values, deltas = (
            _cut_to_batch(x, self._values, y, passes),
            _cut_to_batch(dx, self._deltas, dy, passes),
        )
        for index, layer in reversed(list(enumerate(self._stages))[self._frozen_stages :]):
            follows_frozen = 0 < index == self._frozen_stages
            dx, dy = None if follows_frozen else deltas[index], deltas[index + 1]
            if padding := passes[index + 1].padding:
                self.ops.clear_padding(dy, padding)
            if batch.delta_limit:
                self.ops.clamp(dy, batch.delta_limit)
            layer.backward(values[index], values[index + 1], dy, dx, passes[index])

    def _passes(self, batch: Pass) -> list[Pass]:
        """Returns the pass at each layer's input, and then the one at the last layer's output."""
        passes = [batch]
        for layer in self._stages:
            passes.append(layer.output_pass(passes[-1]))
        return passes


class Chain(Sequential):
    """The base class for a block of your own that is made of other layers.

    It works on copies of `y` and `dy`. A subclass may therefore change `y` after
    `super().forward`, and still use `dy` after `super().backward`.

    Args:
        options: The block's options, as its constructor received them.
        slot: The block's place in the network, as its constructor received it.
        tables: The inner layers, each written like a [[layers]] table of a config.

    Raises:
        UserError: If a table is not a valid layer, or does not fit its input.
    """

    _fuses_layers = False  # a subclass may call its layers itself

    def allocate(self, capacity: Capacity) -> None:
        super().allocate(capacity)
        # A subclass may override the block's own shape and steps.
        row_shape = self.layers[-1].output_shape if self.layers else self.input_shape
        shape = capacity.lanes * super().output_steps(capacity.steps), *row_shape
        self._own_y = self.ops.zeros(shape, self.activation_dtype)
        self._own_dy: Array = (
            self.ops.zeros(shape, self.activation_dtype) if capacity.trainable else None
        )

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        own_y = self._own_y[: self._passes(batch)[-1].rows]
        super().forward(x, own_y, batch)
        self.ops.copy(y, own_y.reshape(*y.shape))

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        rows = self._passes(batch)[-1].rows
        own_y, own_dy = self._own_y[:rows], self._own_dy[:rows]
        self.ops.copy(own_dy, dy.reshape(*own_dy.shape))
        super().backward(x, own_y, own_dy, dx, batch)


class Block(Layer):
    """A layer with parallel branches."""

    branches: dict[str, Sequential]  # by the prefix of their tensors' names


def filled_tables(chain: Sequential, tables: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns the tables that the chain was made from, with every default filled in."""
    return [
        {"type": table["type"], **msgspec.to_builtins(layer.options)}
        for table, layer in zip(tables, chain.layers, strict=True)
    ]


def _cut_to_batch(
    first: Array, between: list[Array], last: Array, passes: list[Pass]
) -> list[Array]:
    inner = zip(between, passes[1:-1], strict=True)
    return [first, *(array[: batch.rows] for array, batch in inner), last]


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
        is_tiled = set(pool.kernel) == {pool.stride} and not (conv.along_time or pool.along_time)
        return cls(conv, pool) if conv.options.batchnorm and is_tiled else None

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
    """Runs a float32 layer in a bfloat16 network, by converting its inputs and outputs."""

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
