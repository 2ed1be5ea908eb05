"""What a layer is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from hpcdl.backends.base import Array, Backend, HostArray, Shape
from hpcdl.config import Settings

Initialiser: TypeAlias = Callable[[np.random.Generator, Shape], HostArray]


def constant(value: float) -> Initialiser:
    return lambda random, shape: np.full(shape, value)


def uniform(fan_in: int) -> Initialiser:
    """PyTorch's default for weights and biases."""
    return lambda random, shape: random.uniform(-1, 1, shape) / np.sqrt(fan_in)


@dataclass
class Tensor:
    """A parameter or running statistic. The network points it into its flat buffers."""

    shape: Shape
    initialise: Initialiser
    trainable: bool = True
    value: Array = None
    gradient: Array = None


class Layer(ABC):
    """Made from its options and the shape of one input, before any memory exists.

    `outputs` is the width that the dataset asks of the last layer. Arrays have one row per
    sample, followed by the input or output shape.
    """

    Options: ClassVar[type[Settings]]
    ops: Backend

    def __init__(self, options: Any, input_shape: Shape, outputs: int) -> None:
        self.options = options
        self.input_shape = self.output_shape = input_shape
        self.tensors: dict[str, Tensor] = {}

    def add(self, name: str, shape: Shape, start: Initialiser, trainable: bool = True) -> Tensor:
        self.tensors[name] = Tensor(shape, start, trainable)
        return self.tensors[name]

    def allocate(self, rows: int) -> None:  # noqa: B027
        """Takes from `self.ops` any working memory that batches of up to `rows` need."""

    @abstractmethod
    def forward(self, x: Array, y: Array, training: bool) -> None:
        """Fills `y`."""

    @abstractmethod
    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None) -> None:
        """Fills the tensors' gradients, and `dx` unless it is None. May overwrite `dy`."""
