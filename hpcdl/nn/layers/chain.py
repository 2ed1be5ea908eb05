"""Layers one after another, which are a layer themselves."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hpcdl.backends.base import Array, Shape
from hpcdl.nn.layers.base import Capacity, Layer, Pass, Slot, Steps, is_built_in
from hpcdl.nn.layers.registry import build_layer
from hpcdl.nn.layers.wrappers import ConvPool, InFloat32


class Chain(Layer):
    """A whole network is one. So is a block of your own, with its layers as config tables."""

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
        """Every layer in it, at any depth."""
        for layer in self.layers:
            yield layer
            yield from layer.walk() if isinstance(layer, Chain) else ()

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
        values = _in_use(x, self._values, y, passes)
        for index, layer in enumerate(self._stages):
            layer.forward(values[index], values[index + 1], passes[index])
            if padding := passes[index + 1].padding:
                self.ops.clear_padding(values[index + 1], padding)

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        passes = self._passes(batch)
        values, deltas = _in_use(x, self._values, y, passes), _in_use(dx, self._deltas, dy, passes)
        for index, layer in reversed(list(enumerate(self._stages))):
            dx, dy = deltas[index], deltas[index + 1]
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


def _in_use(first: Array, between: list[Array], last: Array, passes: list[Pass]) -> list[Array]:
    inner = zip(between, passes[1:-1], strict=True)
    return [first, *(array[: batch.rows] for array, batch in inner), last]
