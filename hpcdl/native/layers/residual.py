"""The residual block."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from hpcdl.config import SettingError, Settings
from hpcdl.native.backends.base import Activation, Array
from hpcdl.native.layers.base import Capacity, Pass, Slot, Steps
from hpcdl.native.layers.chain import Block, Sequential, filled_tables
from hpcdl.native.layers.registry import LAYERS
from hpcdl.native.layers.sliding import Sliding

LONGEST_TIME_WINDOW = 256  # that a projection may need


class Residual(Block):
    """y = activation(body(x) + x). If the body changes the shape, x goes through a projection."""

    class Options(Settings, frozen=True):
        body: list[dict[str, Any]] | None = None  # tables, like those of [[layers]]
        activation: Activation = "linear"  # of the sum

    def __init__(self, options: Options, slot: Slot) -> None:
        super().__init__(options, slot)
        if not options.body:
            raise SettingError(
                f"{slot.key}.body",
                "is missing. `hpcdl init resnet` shows one. A layer of your own needs --plugin.",
            )
        self.body = Sequential(None, slot._replace(key=f"{slot.key}.body"), options.body)
        self.options = msgspec.structs.replace(options, body=filled_tables(self.body, options.body))
        self.output_shape = self.body.output_shape
        sliding = (each for each in self.body.layers if isinstance(each, Sliding | Residual))
        self.stride: int = math.prod(each.stride for each in sliding)
        self.projection = None if self._matches_body(None) else self._new_projection()
        self.branches = {"body": self.body}
        if self.projection:
            self.branches["projection"] = self.projection
        for prefix, branch in self.branches.items():
            self.tensors |= {f"{prefix}.{name}": each for name, each in branch.tensors.items()}

    def _matches_body(self, chain: Sequential | None) -> bool:
        """Returns whether `chain`, or the input if it is None, has the body's shape and length."""
        lengths = np.arange(4 * LONGEST_TIME_WINDOW)
        shape = chain.output_shape if chain else self.input_shape
        steps = chain.output_steps(lengths) if chain else lengths
        return shape == self.output_shape and bool((steps == self.output_steps(lengths)).all())

    def _new_projection(self) -> Sequential:
        has_norm = any(name.endswith("norm.weight") for name in self.body.tensors)
        slot = self.slot._replace(key=f"{self.slot.key}.projection")
        for table in self._projections():
            try:
                chain = Sequential(None, slot, [table | {"batchnorm": has_norm}])
            except SettingError:
                break
            if self._matches_body(chain):
                return chain
        raise self.slot.refusal(
            f"has a body that gives {list(self.output_shape)}, which no single convolution of its "
            'input can match. Give the body\'s convolutions the padding "same".'
        )

    def _projections(self) -> Iterator[dict[str, Any]]:
        """Yields candidates, smallest first. A wider kernel matches a body that crops the edges."""
        *sides, width = self.output_shape
        if not sides:
            yield {"type": "connected", "size": width}
        kind = {"type": "conv2d" if sides[1:] else "conv1d", "along": "input" if sides else "time"}
        for size in range(1, (self.input_shape[0] if sides else LONGEST_TIME_WINDOW) + 1):
            yield kind | {"filters": width, "size": size, "stride": self.stride, "padding": 0}

    def training_flops(self, steps: int, with_dx: bool) -> int:
        return sum(each.training_flops(steps, with_dx) for each in self.branches.values())

    def output_steps(self, steps: Steps) -> Steps:
        return self.body.output_steps(steps)

    def output_pass(self, batch: Pass) -> Pass:
        return self.body.output_pass(batch)

    def allocate(self, capacity: Capacity) -> None:
        def zeros(shape: tuple[int, ...], is_needed: object = True) -> Array:
            return self.ops.zeros(shape, self.activation_dtype) if is_needed else None

        for branch in self.branches.values():
            branch.ops, branch.activation_dtype = self.ops, self.activation_dtype
            branch.allocate(capacity)
        shape = capacity.lanes * self.output_steps(capacity.steps), *self.output_shape
        # The body reads its output again in the backward pass, and overwrites its gradient.
        self._body_y, self._body_dy = zeros(shape), zeros(shape, capacity.trainable)
        self._projected = zeros(shape, self.projection)
        self._projection_dx = zeros(
            (capacity.rows, *self.input_shape), self.projection and capacity.trainable
        )
        self._no_bias, self._unused = (self.ops.zeros(shape[-1:]) for _ in range(2))

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        self.body.forward(x, body_y := self._body_y[: len(y)], batch)
        if self.projection:
            self.projection.forward(x, self._projected[: len(y)], batch)
        self.ops.copy(y, self._projected[: len(y)] if self.projection else x)
        self.ops.add(y, body_y)
        if (activation := self.options.activation) != "linear":
            self.ops.bias_forward(self._matrix(y), self._no_bias, activation)

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        if (activation := self.options.activation) != "linear":
            self.ops.bias_backward(self._matrix(dy), self._matrix(y), self._unused, activation)
        self.ops.copy(body_dy := self._body_dy[: len(y)], dy)
        self.body.backward(x, self._body_y[: len(y)], body_dy, dx, batch)
        shortcut_dx = dy
        if self.projection:
            shortcut_dx = None if dx is None else self._projection_dx[: len(x)]
            self.projection.backward(x, self._projected[: len(y)], dy, shortcut_dx, batch)
        if dx is not None:
            self.ops.add(dx, shortcut_dx)

    def _matrix(self, array: Array) -> Array:
        return array.reshape(-1, self.output_shape[-1])


# The registry cannot import this file, which needs the registry. A user's "residual" wins.
LAYERS.setdefault("residual", Residual)
