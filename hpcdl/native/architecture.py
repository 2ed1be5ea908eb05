"""A network's layers, their shapes and the layout of their state. It holds no arrays."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hpcdl.config import SettingError
from hpcdl.errors import UserError
from hpcdl.native.backends.base import HostArray, Shape
from hpcdl.native.layers.base import Layer, Slot, is_built_in
from hpcdl.native.layers.chain import Sequential, filled_tables
from hpcdl.native.layers.residual import Residual
from hpcdl.native.muon import hidden_matrices
from hpcdl.state import StateLayout, host_memory
from hpcdl.text import aligned

MOST_STATE = 1 << 32  # floats
MOST_OUTPUTS = 1 << 28  # floats from one layer, for one sample or step
MOST_LAYERS, MOST_NESTING = 1000, 16
MOST_STEPS = 1 << 20  # the longest input that the layers may need to give one output
SERVER_COPIES = 3  # of the state: the initial one, the centre, and a worker's push
_HIDDEN_DEFAULTS = [("activation", "linear"), ("padding", "same"), ("stride", 1), ("levels", 1)]


class Architecture:
    def __init__(
        self, tables: Sequence[Mapping[str, Any]], shape: Shape, outputs: int, kind: str = "samples"
    ) -> None:
        self._tables, self.input_shape, self.outputs, self.kind = tables, shape, outputs, kind
        if _count(tables) > MOST_LAYERS:  # first, since building too many could exhaust the memory
            raise SettingError(
                "layers", f"are over the limit of {MOST_LAYERS:,}, counting each level of an LSTM."
            )
        self.chain = self.new_chain()
        self.layers, self.tensors = self.chain.layers, self.chain.tensors
        self._check_sizes()
        self._check_outputs()
        self.layout = StateLayout.of(
            {name: each.shape for name, each in self.tensors.items() if each.trainable},
            {name: each.shape for name, each in self.tensors.items() if not each.trainable},
        )
        if self.layout.size > MOST_STATE:
            raise SettingError(
                "layers",
                f"hold {self.layout.size:,} numbers, over the limit of {MOST_STATE:,}. "
                "Lower their sizes.",
            )

    def _check_sizes(self) -> None:
        for layer in self.chain.walk():
            if math.prod(layer.output_shape) > MOST_OUTPUTS:
                raise SettingError(
                    layer.slot.key,
                    f"gives {list(layer.output_shape)} outputs, over the limit of "
                    f"{MOST_OUTPUTS:,} numbers. Lower its size.",
                )
        if not self.chain.output_steps(MOST_STEPS):
            raise SettingError(
                "layers",
                f"need an input over the limit of {MOST_STEPS:,} steps to give any output. "
                "Lower their sizes and strides along time.",
            )

    def _check_outputs(self) -> None:
        if not self.layers:
            raise SettingError("layers", "is missing. `hpcdl init mlp` shows how to list them.")
        if self.chain.output_shape != (self.outputs,):
            fits = math.prod(self.chain.output_shape) == self.outputs
            last = '"flatten"' if fits else 'a "connected" layer that has no size'
            raise SettingError(
                f"layers.{len(self.layers) - 1}",
                f"gives {list(self.chain.output_shape)} outputs, but the dataset needs "
                f"{self.outputs}. End with {last}.",
            )
        lengths = np.arange(1, 100)
        if self.kind == "recordings" and (self.chain.output_steps(lengths) != lengths).any():
            raise SettingError(
                "layers", "change the number of steps, but a recording needs an output for each."
            )

    def new_chain(self) -> Sequential:
        return Sequential(
            None, Slot("layers", self.input_shape, self.outputs, self.kind), self._tables
        )

    def least_steps(self) -> int:
        """Returns the length of the shortest input that gives any output."""
        return bisect_left(range(MOST_STEPS), 1, key=self.chain.output_steps)

    @property
    def is_built_in(self) -> bool:
        return all(map(is_built_in, self.chain.walk()))

    @property
    def needs_numpy(self) -> bool:
        return any(layer.needs_numpy for layer in self.chain.walk())

    def tables(self) -> tuple[dict[str, Any], ...]:
        """Returns the layers' config, with every default filled in."""
        return tuple(filled_tables(self.chain, self._tables))

    def hidden_matrices(self) -> list[tuple[int, Shape]]:
        """Returns the offset in the state, and the shape, of each tensor that Muon trains."""
        shapes = {name: each.shape for name, each in self.tensors.items() if each.trainable}
        return [self.layout.tensors[name] for name in hidden_matrices(shapes)]

    def frozen_layers(self, freeze: Sequence[int | str]) -> frozenset[int]:
        """Resolves the key train.freeze."""
        places = {str(index): index for index in range(len(self.layers))}
        if unknown := [each for each in freeze if str(each) not in places]:
            raise SettingError(
                "train.freeze",
                f"has {unknown[0]!r}, but the layers are 0 to {len(self.layers) - 1}.",
            )
        frozen = frozenset(places[str(each)] for each in freeze)
        trainable = [
            i for i, each in enumerate(self.layers) if i not in frozen and _parameters(each)
        ]
        if frozen and not trainable:
            raise SettingError("train.freeze", "leaves nothing to train.")
        for index in sorted(index for index in frozen if index > trainable[0]):
            if not all(each.trainable for each in self.layers[index].tensors.values()):
                raise SettingError(
                    "train.freeze",
                    f"has layer {index}, whose batchnorm can be frozen only if all layers before "
                    f"it are. Freeze layer {trainable[0]} too, or do not freeze layer {index}.",
                )
        return frozen

    def parameters_of(self, layers: Collection[int]) -> list[tuple[int, Shape]]:
        """Returns the offset in the state, and the shape, of each parameter of these layers."""
        names = (name for name in self.layout.parameters if int(name.partition(".")[0]) in layers)
        return [self.layout.tensors[name] for name in names]

    def initial_state(self, seed: int) -> HostArray:
        if (needed := SERVER_COPIES * 4 * self.layout.size) > (memory := host_memory()):
            raise UserError(
                f"the model's {self.layout.size:,} numbers need at least {needed / 2**30:,.1f} GiB "
                f"to train, and there are {memory / 2**30:,.1f}. Lower the layers' sizes."
            )
        state = np.zeros(self.layout.size, np.float32)
        random = np.random.default_rng(seed)
        for name, tensor in self.tensors.items():
            self.layout.view(state, name)[...] = tensor.initialise(random, tensor.shape)
        return state

    def describe(self) -> list[str]:
        """Returns the table of layers, as lines of text."""
        rows = [("layer", "output", "parameters"), ("input", _sides(self.input_shape), "")]
        rows += _rows(self.tables(), self.chain)
        rows.append(("total", "", f"{_parameters(self.chain):,}"))
        return [line.rstrip() for line in aligned(rows, left=1)]


def _rows(
    tables: Sequence[dict[str, Any]], chain: Sequential, indent: str = ""
) -> Iterator[tuple[str, str, str]]:
    for index, (table, layer) in enumerate(zip(tables, chain.layers, strict=True)):
        sizes = _sides(layer.output_shape), f"{_parameters(layer):,}"
        if isinstance(layer, Residual):
            summary = _summary(table | {"body": None, "projected": bool(layer.projection)})
            yield f"{indent}{index} {summary}", *sizes
            yield from _rows(table["body"], layer.body, indent + "  ")
        else:
            yield f"{indent}{index} {_summary(table)}", *sizes


def _parameters(layer: Layer) -> int:
    return sum(math.prod(each.shape) for each in layer.tensors.values() if each.trainable)


def _count(tables: object, depth: int = 0) -> int:
    """Counts the layers in `tables`, which is not yet validated. Each LSTM level counts as one."""
    if depth > MOST_NESTING:
        raise SettingError("layers", f"are nested over the limit of {MOST_NESTING} deep.")
    count = 0
    for table in tables if isinstance(tables, list | tuple) else ():
        levels, body = map(table.get, ("levels", "body")) if isinstance(table, Mapping) else (1, ())
        count += (max(levels, 1) if isinstance(levels, int) else 1) + _count(body, depth + 1)
    return count


def _sides(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def _summary(table: dict[str, Any]) -> str:
    words = []
    for key, value in table.items():
        if value is True:
            words.append(key)
        elif value and (key, value) not in _HIDDEN_DEFAULTS:
            words.append(value if isinstance(value, str) else f"{key} {value}")
    return ", ".join(words)
