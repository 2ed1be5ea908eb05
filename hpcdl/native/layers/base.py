"""What a layer is."""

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
    rounded: Array = None  # a parameter's bfloat16 copy, if the network has one


class Slot(NamedTuple):
    """Where in a network a layer goes."""

    key: str  # such as "layers.2", for messages
    input_shape: Shape  # of one row
    outputs: int  # the width that the dataset asks of the last layer
    kind: str = "samples"  # or "recordings" or "utterances"

    def refusal(self, problem: str) -> SettingError:
        return SettingError(self.key, f"{problem} Its input is {list(self.input_shape)}.")


class Capacity(NamedTuple):
    """The largest batch. Separate samples are lanes of one step."""

    lanes: int
    steps: int = 1
    trainable: bool = True

    @property
    def rows(self) -> int:
        return self.lanes * self.steps


class Pass(NamedTuple):
    """What a layer knows of the batch at its input."""

    training: bool
    rows: int
    key: Array  # for dropout
    padding: Padding | None = None  # for sequences
    reset: Array | None = None
    delta_limit: float = 0.0


class Layer(ABC):
    """Made from its options and its slot, before any memory exists.

    Arrays have one row per sample or step, followed by the input or output shape. Rows that are
    padding come in as 0, in `x` and in `dy`, and whatever a layer writes there is cleared.

    A layer of your own sees only float32, in any precision, unless it sets `takes_bfloat16`.
    """

    Options: ClassVar[type[Settings]] = Settings
    needs_numpy: ClassVar[bool] = False  # it computes on the arrays itself, and so not on a GPU
    takes_bfloat16: ClassVar[bool] = False  # its arrays may then be of `activation_dtype`
    exact_gradients: ClassVar[bool] = True  # or else, as in a gradient reversal, none is checked
    ops: Backend
    activation_dtype: DTypeLike | None = None  # or else the back end's floating type

    def __init__(self, options: Any, slot: Slot) -> None:
        self.options, self.slot = options, slot
        self.input_shape = self.output_shape = slot.input_shape
        self.tensors: dict[str, Tensor] = {}
        self.carried: list[Array] = []  # what outlives a batch, such as recurrent state

    def add(self, name: str, shape: Shape, start: Initialiser, trainable: bool = True) -> Tensor:
        self.tensors[name] = Tensor(shape, start, trainable)
        return self.tensors[name]

    def values(self) -> dict[str, Array]:
        return {name: tensor.value for name, tensor in self.tensors.items()}

    def operand(self, weight: Tensor) -> Array:
        """A weight as the products take it: in the precision of the activations."""
        return weight.value if self.activation_dtype is None else weight.rounded

    def training_flops(self, steps: int, with_dx: bool) -> int:
        """Of its products, forward and backward, for one sample or one lane of `steps`."""
        return 0

    def allocate(self, capacity: Capacity) -> None:  # noqa: B027
        """Takes from `self.ops` any working memory that it needs."""

    def output_steps(self, steps: Steps) -> Steps:
        """How many steps come out. Only layers that stride along time change this and the next."""
        return steps

    def output_pass(self, batch: Pass) -> Pass:
        return batch

    @abstractmethod
    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        """Fills `y`."""

    @abstractmethod
    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        """Fills the tensors' gradients, and `dx` unless it is None. May overwrite `dy`."""

    def to_onnx(self, graph: Any, x: str) -> str:
        """For a layer of your own: adds its forward pass to a graph, as docs/export.md shows."""
        raise SettingError(
            self.slot.key,
            f"is a {type(self).__name__}, which has no to_onnx method. Give it one, as "
            "docs/export.md shows, or use --format npz.",
        )


def is_built_in(layer: Layer) -> bool:
    return type(layer).__module__.startswith("hpcdl.")
