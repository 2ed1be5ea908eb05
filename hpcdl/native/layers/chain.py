"""Layers one after another, which are a layer themselves."""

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


class Chain(Layer):
    """A block of your own, with its layers as config tables.

    It works on copies of `y` and `dy`, so its caller may change the one and go on using the other.
    """

    copies: ClassVar[bool] = True
    _frozen_stages = 0  # the leading ones, which no gradient need reach

    def __init__(self, options: Any, slot: Slot, tables: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(options, slot)
        self.layers: list[Layer] = []
        self._stages, self._has_output = self.layers, False
        for index, table in enumerate(tables):
            place = slot._replace(key=f"{slot.key}.{index}", input_shape=self.output_shape)
            self.layers.append(layer := build_layer(table, place))
            self.tensors |= {f"{index}.{name}": tensor for name, tensor in layer.tensors.items()}
            self.output_shape = layer.output_shape

    def walk(self) -> Iterator[Layer]:
        """Every layer in it, at any depth."""
        for layer in self.layers:
            yield layer
            if isinstance(layer, Chain):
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
        self._ends = [
            self.ops.zeros(shape, self.activation_dtype)
            for shape in shapes[-1:] * 2 * (self.copies and capacity.trainable)
        ]

    def freeze(self, layers: Collection[int]) -> None:
        """After `allocate`. Those that lead the chain run as when scoring, but for dropout."""
        learning = (e for i, e in enumerate(self.layers) if e.tensors and i not in layers)
        if layers and (first := next(learning, None)):
            self._frozen_stages = [each.slot for each in self._stages].index(first.slot)

    def _plan_stages(self) -> list[Layer]:
        """The layers as they are run. A subclass may call them itself, so its own stay apart."""
        stages: list[Layer] = []
        for layer in self.layers:
            layer.ops = self.ops
            if is_built_in(layer) or layer.takes_bfloat16:
                layer.activation_dtype = self.activation_dtype
            elif self.activation_dtype is not None:
                layer = InFloat32(layer)
            if stages and is_built_in(self) and (fused := ConvPool.of(stages[-1], layer)):
                stages[-1] = fused
            else:
                stages.append(layer)
        return stages

    def _new_deltas(self, shapes: list[Shape]) -> list[Array]:
        if not all(map(is_built_in, [self, *self.layers])):
            return [self.ops.zeros(shape, self.activation_dtype) for shape in shapes]
        # A delta is dead once the next has been computed from it, so two buffers take turns.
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
        own_y = self._ends[0][: passes[-1].rows] if self._ends else y
        values, self._has_output = _in_use(x, self._values, own_y, passes), bool(self._ends)
        for index, layer in enumerate(self._stages):
            is_fixed = index < self._frozen_stages and not isinstance(layer, Dropout)
            own = passes[index]._replace(training=False) if is_fixed else passes[index]
            layer.forward(values[index], values[index + 1], own)
            if padding := passes[index + 1].padding:
                self.ops.clear_padding(values[index + 1], padding)
        if self._ends:
            self.ops.copy(y, own_y.reshape(*y.shape))

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        passes = self._passes(batch)
        if self._ends:
            own_y, own_dy = (each[: passes[-1].rows] for each in self._ends)
            self.ops.copy(own_dy, dy.reshape(*own_dy.shape))
            y, dy = (
                own_y if self._has_output else y,
                own_dy,
            )  # a subclass may call its layers itself
        values, deltas = _in_use(x, self._values, y, passes), _in_use(dx, self._deltas, dy, passes)
        for index, layer in reversed(list(enumerate(self._stages))[self._frozen_stages :]):
            dx, dy = None if 0 < index == self._frozen_stages else deltas[index], deltas[index + 1]
            if padding := passes[index + 1].padding:
                self.ops.clear_padding(dy, padding)
            if batch.delta_limit:
                self.ops.clamp(dy, batch.delta_limit)
            layer.backward(values[index], values[index + 1], dy, dx, passes[index])

    def _passes(self, batch: Pass) -> list[Pass]:
        """At each layer's input, and at the last one's output."""
        passes = [batch]
        for layer in self._stages:
            passes.append(layer.output_pass(passes[-1]))
        return passes


class BareChain(Chain):
    """A whole network, or a built-in block's branch. Its caller keeps `y`, and gives up `dy`."""

    copies = False


class Block(Layer):
    """A layer with chains inside it, side by side."""

    branches: dict[str, Chain]  # by the prefix of their tensors' names


def filled_tables(chain: Chain, tables: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The tables that the chain was made from, with every default filled in."""
    return [
        {"type": table["type"], **msgspec.to_builtins(layer.options)}
        for table, layer in zip(tables, chain.layers, strict=True)
    ]


def _in_use(first: Array, between: list[Array], last: Array, passes: list[Pass]) -> list[Array]:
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
