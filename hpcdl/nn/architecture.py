"""A network's shapes, and where each tensor lies in the flat state buffer. It holds no arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from hpcdl.backends.base import Array, HostArray, Shape
from hpcdl.config import SettingError
from hpcdl.nn.layers import build_layers
from hpcdl.nn.layers.base import Layer

ALIGNMENT = 16  # floats: a cache line, and more than cuBLAS's fast paths need
MOST_STATE = 1 << 32  # floats


class Architecture:
    """The state is all parameters, then all running statistics. Padding between them stays 0."""

    def __init__(self, tables: Sequence[Mapping[str, Any]], shape: Shape, outputs: int) -> None:
        self._arguments = tables, shape, outputs
        self.input_shape, self.outputs = shape, outputs
        self.layers = self.new_layers()
        self.tensors = {
            f"{index}.{name}": tensor
            for index, layer in enumerate(self.layers)
            for name, tensor in layer.tensors.items()
        }
        self._offsets: dict[str, int] = {}
        self.parameter_size = self._place(0, trainable=True)
        self.state_size = self._place(self.parameter_size, trainable=False)
        if self.state_size > MOST_STATE:
            raise SettingError(
                "layers",
                f"hold {self.state_size:,} numbers, over the limit of {MOST_STATE:,}. "
                "Lower their sizes.",
            )

    def _place(self, offset: int, trainable: bool) -> int:
        for name, tensor in self.tensors.items():
            if tensor.trainable == trainable:
                self._offsets[name] = offset
                offset += math.ceil(math.prod(tensor.shape) / ALIGNMENT) * ALIGNMENT
        return offset

    def new_layers(self) -> list[Layer]:
        return build_layers(*self._arguments)

    def tables(self) -> tuple[dict[str, Any], ...]:
        """The layers' config, with every default filled in."""
        return tuple(
            {"type": table["type"], **msgspec.to_builtins(layer.options)}
            for table, layer in zip(self._arguments[0], self.layers, strict=True)
        )

    def view(self, flat: Array, name: str) -> Array:
        """One tensor's part of the state, or of the gradients."""
        start, shape = self._offsets[name], self.tensors[name].shape
        return flat[start : start + math.prod(shape)].reshape(*shape)

    def initial_state(self, seed: int) -> HostArray:
        state = np.zeros(self.state_size, np.float32)
        random = np.random.default_rng(seed)
        for name, tensor in self.tensors.items():
            self.view(state, name)[...] = tensor.initialise(random, tensor.shape)
        return state

    def describe(self) -> list[str]:
        """The layer table, as lines of text."""
        rows = [("layer", "output", "parameters"), ("input", _sides(self.input_shape), "")]
        total = 0
        for index, (table, layer) in enumerate(zip(self.tables(), self.layers, strict=True)):
            count = sum(math.prod(t.shape) for t in layer.tensors.values() if t.trainable)
            total += count
            rows.append((f"{index} {_summary(table)}", _sides(layer.output_shape), f"{count:,}"))
        rows.append(("total", "", f"{total:,}"))
        left, middle, right = (max(map(len, column)) for column in zip(*rows, strict=True))
        return [f"{a:<{left}}  {b:>{middle}}  {c:>{right}}".rstrip() for a, b, c in rows]


def _sides(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def _summary(table: dict[str, Any]) -> str:
    words = []
    for key, value in table.items():
        if value is True:
            words.append(key)
        elif value and value != "linear" and key != "size":
            words.append(value if isinstance(value, str) else f"{key} {value}")
    return ", ".join(words)
