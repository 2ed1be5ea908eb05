"""The base class of layers, and what a network passes to them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from hpcdl.config import SettingError, Settings
from hpcdl.native.backends.base import Array, Backend, HostArray, Padding, Shape

Initialiser: TypeAlias = Callable[[np.random.Generator, Shape], HostArray]
Steps = TypeVar("Steps", int, HostArray)


def constant(value: float) -> Initialiser:
    return lambda random, shape: np.full(shape, value)


def uniform(fan_in: int) -> Initialiser:
    """Returns PyTorch's default initialiser for weights and biases."""
    return lambda random, shape: random.uniform(-1, 1, shape) / np.sqrt(fan_in)


@dataclass
class Tensor:
    """A parameter or running statistic. Its arrays are views of the network's flat buffers."""

    shape: Shape
    initialise: Initialiser
    trainable: bool = True
    value: Array = None
    gradient: Array = None
    rounded: Array = None  # a parameter's bfloat16 copy, if the network has one


class Slot(NamedTuple):
    """A layer's place in a network."""

    key: str  # such as "layers.2", for messages
    input_shape: Shape  # of one row
    outputs: int  # the number of outputs that the dataset needs from the last layer
    kind: str = "samples"  # or "recordings" or "utterances"

    def refusal(self, problem: str) -> SettingError:
        return SettingError(self.key, f"{problem} Its input is {list(self.input_shape)}.")


class Capacity(NamedTuple):
    """The size of the largest batch. Separate samples count as lanes with one step each."""

    lanes: int
    steps: int = 1
    trainable: bool = True

    @property
    def rows(self) -> int:
        return self.lanes * self.steps


class Pass(NamedTuple):
    """Describes the batch at a layer's input."""

    training: bool
    rows: int
    key: Array  # the seed of this batch's dropout masks
    padding: Padding | None = None  # for sequences
    reset: Array | None = None
    delta_limit: float = 0.0


class Layer(ABC):
    """The base class of all layers. A subclass implements `forward` and `backward`.

    The constructor runs before any memory exists. It declares parameters with `add`, and sets
    `output_shape` if that differs from the input's. Working memory is taken in `allocate`.

    Arrays have one row per sample or step, and each row has the input or output shape. Padding
    rows are 0 in `x` and in `dy`, and whatever a layer writes to them is cleared.

    Args:
        options: An instance of `Options`, parsed from the layer's table in the config.
        slot: The layer's place in the network, with its input shape.

    Attributes:
        Options: A `Settings` class that declares the keys of the layer's table.
        needs_numpy: Set it if the layer computes with NumPy, and so cannot run on a GPU.
        takes_bfloat16: Set it to receive arrays of `activation_dtype`. Otherwise a layer of your
            own sees only float32, in any training precision.
        exact_gradients: Clear it if the gradient is inexact on purpose, as in gradient reversal.
            A run then skips its check of the layer.
        ops: The back end, which is set before `allocate`.
        activation_dtype: The type of `x` and `y`, or None for the back end's default.
    """

    Options: ClassVar[type[Settings]] = Settings
    needs_numpy: ClassVar[bool] = False
    takes_bfloat16: ClassVar[bool] = False
    exact_gradients: ClassVar[bool] = True
    ops: Backend
    activation_dtype: DTypeLike | None = None

    def __init__(self, options: Any, slot: Slot) -> None:
        self.options, self.slot = options, slot
        self.input_shape = self.output_shape = slot.input_shape
        self.tensors: dict[str, Tensor] = {}
        # arrays that are kept between batches, such as recurrent state
        self.carried: list[Array] = []

    def add(self, name: str, shape: Shape, start: Initialiser, trainable: bool = True) -> Tensor:
        """Declares a parameter. Call it in the constructor.

        Args:
            name: The tensor's name in checkpoints and exports.
            shape: The tensor's shape.
            start: A function of a NumPy generator and the shape that gives the initial values.
            trainable: False for a statistic that the layer updates itself.

        Returns:
            The tensor. Its `value` and `gradient` are set before `allocate`.
        """
        self.tensors[name] = Tensor(shape, start, trainable)
        return self.tensors[name]

    def values(self) -> dict[str, Array]:
        return {name: tensor.value for name, tensor in self.tensors.items()}

    def operand(self, weight: Tensor) -> Array:
        """Returns a weight in the precision of the activations, as the ops need it."""
        return weight.value if self.activation_dtype is None else weight.rounded

    def training_flops(self, steps: int, with_dx: bool) -> int:
        """Counts the FLOPs of its matrix products, both ways, for one sample or lane of `steps`."""
        return 0

    def allocate(self, capacity: Capacity) -> None:  # noqa: B027
        """Allocates the layer's working memory from `self.ops`, for the largest batch."""

    def output_steps(self, steps: Steps) -> Steps:
        """Returns the output's length. A layer that changes it also overrides `output_pass`."""
        return steps

    def output_pass(self, batch: Pass) -> Pass:
        return batch

    @abstractmethod
    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        """Fills `y`, and leaves `x` unchanged."""

    @abstractmethod
    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        """Fills the parameters' gradients, and `dx` unless it is None. It may overwrite `dy`."""

    def to_onnx(self, graph: Any, x: str) -> str:
        """Adds the forward pass to an ONNX graph, and returns its output. See docs/export.md."""
        raise SettingError(
            self.slot.key,
            f"is a {type(self).__name__}, which has no to_onnx method. Give it one, as "
            "docs/export.md shows, or use --format npz.",
        )


def is_built_in(layer: Layer) -> bool:
    return type(layer).__module__.startswith("hpcdl.")
