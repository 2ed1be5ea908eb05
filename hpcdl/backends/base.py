"""The contract that every back end meets.

Ops are layer-sized and write into arrays that were allocated once. Matrices are row-major and
contiguous, with one row per sample. Arithmetic follows PyTorch's. A back end may queue ops and
run them later, in order, so the host sees results only through a `Mirror`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from numpy.typing import DTypeLike, NDArray

# A back end's own array. Code outside the back ends uses only `shape`, `size`, `reshape` and
# slices of the first axis.
Array: TypeAlias = Any
HostArray: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

Activation = Literal["linear", "relu", "leaky", "tanh", "logistic"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)

NORM_MOMENTUM = 0.1
NORM_EPSILON = 1e-5


class NormArrays(NamedTuple):
    """What a batchnorm keeps: one value per column in each."""

    scale: Array
    shift: Array
    running_mean: Array
    running_variance: Array
    mean: Array  # as the last forward pass used it
    inverse_deviation: Array
    scale_gradient: Array
    shift_gradient: Array


class StepScalars(NamedTuple):
    """The layout of the array that holds what changes between optimiser steps."""

    rate: float
    first_correction: float = 1.0  # Adam's 1 - beta ** step
    second_correction: float = 1.0
    gradient_scale: float = 1.0  # `clip_norm` overwrites it


class Mirror:
    """The host's copy of an array. On the CPU it is the array itself, and nothing is copied."""

    def __init__(self, host: HostArray) -> None:
        self.host = host

    def upload(self) -> None:
        """Queues a copy from `host` to the array."""

    def download(self) -> None:
        """Queues a copy from the array to `host`."""

    def wait(self) -> None:
        """Returns once the last queued copy is done, so that `host` may be read or written."""

    def read(self) -> HostArray:
        """The array's values after all queued ops. Valid until the next op."""
        self.download()
        self.wait()
        return self.host

    def write(self, values: HostArray) -> None:
        """Replaces the array's leading rows."""
        self.wait()
        self.host[: len(values)] = values
        self.upload()


class Backend(ABC):
    """Memory and ops on one device."""

    device: Literal["cpu", "cuda"]
    description: str
    hardware_id = ""  # equal on ranks of one host that share a GPU

    def __init__(self) -> None:
        self.notices: list[str] = []  # what the user should hear about this choice of back end

    def close(self) -> None:  # noqa: B027
        """Lets go of the device."""

    def replayable(self, ops: Callable[[], None]) -> Callable[[], None]:
        """A faster way to call `ops`, which must queue the very same ops at every call."""
        return ops

    @abstractmethod
    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> Array:
        """A new array, of the back end's floating type unless told otherwise."""

    @abstractmethod
    def mirror(self, array: Array) -> Mirror:
        """A new way for the host to read and write `array`."""

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None:
        """target = source"""

    @abstractmethod
    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        """out = a @ b, with either factor transposed first."""

    @abstractmethod
    def bias_forward(self, y: Array, bias: Array, activation: Activation) -> None:
        """y = activation(y + bias)"""

    @abstractmethod
    def bias_backward(
        self, delta: Array, y: Array, bias_gradient: Array, activation: Activation
    ) -> None:
        """Turns `delta` from the gradient at `bias_forward`'s output into that at its input."""

    @abstractmethod
    def batchnorm_forward(
        self, x: Array, y: Array, norm: NormArrays, activation: Activation, training: bool
    ) -> None:
        """y = activation(batchnorm(x))

        Training uses the batch's statistics and updates the running ones, unless the batch is a
        single row, which has no variance. Otherwise the running statistics are used.
        """

    @abstractmethod
    def batchnorm_backward(
        self, delta: Array, x: Array, y: Array, norm: NormArrays, activation: Activation
    ) -> None:
        """Turns `delta` from the gradient at `y` into that at `x`, after a training pass."""

    @abstractmethod
    def cross_entropy(self, scores: Array, labels: Array, losses: Array, delta: Array) -> None:
        """Each row's softmax loss for int32 `labels`, and the gradient of the rows' mean."""

    @abstractmethod
    def squared_error(self, outputs: Array, targets: Array, losses: Array, delta: Array) -> None:
        """Each row's mean squared error, and the gradient of the rows' mean."""

    @abstractmethod
    def clamp(self, x: Array, limit: float) -> None:
        """Keeps `x` within plus or minus `limit`. NaN stays NaN."""

    @abstractmethod
    def clip_norm(self, gradients: Array, scalars: Array, limit: float) -> None:
        """Sets the gradient scale in `scalars` so that the gradients' norm is at most `limit`."""

    @abstractmethod
    def sgd_step(
        self,
        parameters: Array,
        gradients: Array,
        velocity: Array,
        scalars: Array,
        momentum: float,
        nesterov: bool,
        decay: float,
    ) -> None:
        """One step of SGD."""

    @abstractmethod
    def adam_step(
        self,
        parameters: Array,
        gradients: Array,
        moments: tuple[Array, Array],
        scalars: Array,
        betas: tuple[float, float],
        epsilon: float,
        decay: float,
        decoupled: bool,
    ) -> None:
        """One step of Adam, or of AdamW if the decay is `decoupled`."""

    @abstractmethod
    def elastic_move(self, moved: Array, other: Array, alpha: float) -> None:
        """Moves `moved` by d = alpha * (other - moved), and leaves d in `other`.

        Whoever owns the other end of the elastic subtracts d.
        """

    @abstractmethod
    def subtract(self, x: Array, amount: Array) -> None:
        """x -= amount"""
