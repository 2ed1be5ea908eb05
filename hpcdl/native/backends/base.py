"""The contract that every back end meets.

Ops are layer-sized and write into arrays that were allocated once. Matrices are row-major and
contiguous, with one row per sample. Arithmetic follows PyTorch's. A back end may queue ops and
run them later, in order, so the host sees results only through a `Mirror`.

Activations, their gradients and the weights of a product may be bfloat16, all of an op's or none.
The op then computes in float32, and rounds what it stores. All other arrays are float32.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import DTypeLike, NDArray

# A back end's own array. Code outside the back ends uses only `shape`, `size`, `dtype`, `reshape`,
# `view` and slices of the first axis.
Array: TypeAlias = Any
HostArray: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

Activation = Literal["linear", "relu", "leaky", "tanh", "logistic"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
POINTWISE_LOSSES = "mse", "mae", "huber", "binary"

# The upper half of a float32. NumPy can only move it about: `Backend.copy` converts it.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

NORM_MOMENTUM = 0.1
NORM_EPSILON = 1e-5
LEAST_MUON_NORM = 1e-7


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


class Padding(NamedTuple):
    """Sequences lie side by side in lanes, step-major: row `step * lanes + lane`.

    Steps past a lane's length are padding. A matrix may have several rows for each of these.
    """

    lengths: Array  # int32, one per lane
    steps: int


class Window(NamedTuple):
    """How a kernel slides over `images` of [height][width][channels]."""

    images: int
    height: int
    width: int
    channels: int
    kernel_height: int
    kernel_width: int
    stride_y: int
    stride_x: int
    top: int  # zeros before the first row; those after the last follow from the output's size
    left: int
    out_height: int
    out_width: int

    @property
    def windows(self) -> int:
        return self.images * self.out_height * self.out_width

    @property
    def patch_size(self) -> int:
        return self.kernel_height * self.kernel_width * self.channels


class Pooling(NamedTuple):
    """Max pooling whose windows abut."""

    window: Window
    choices: Array  # int32, one for each output


class Pick(IntEnum):
    """The columns of the int32 table from which `gather` makes a batch, a row for a row."""

    SOURCE = 0  # a row of the pool; -1 gives zeros
    SCALING = 1  # a row of the mean and the deviation
    NEIGHBOUR = 2  # the pool's row that a delay shifts in: the one before, or after if negative
    DELAY = 3  # of a signal, in numbers
    DOWN = 4  # an image's shift, in pixels, after any flip; zeros come in
    RIGHT = 5
    FLIP = 6
    CUT_TOP = 7  # of a square of zeros in the moved image, which may reach over its edges
    CUT_LEFT = 8
    CUT_SIDE = 9


class LstmArrays(NamedTuple):
    """What one direction of an LSTM of `size` units keeps.

    Only `weight`, `gates`, `old_hidden` and `transposed` may be bfloat16.
    """

    weight: Array  # [4 size][size], the recurrent one
    input_bias: Array
    hidden_bias: Array
    gates: Array  # [rows][4 size]
    old_hidden: Array  # [rows][size]: the state that each step started from
    old_cell: Array
    hidden: Array  # [lanes][size]: the state now, which outlives the call
    cell: Array
    hidden_delta: Array  # [lanes][size]
    cell_delta: Array
    recurrent: Array  # [lanes][4 size]
    transposed: Array  # [size][4 size]: room for the weight the other way round


class Transcripts(NamedTuple):
    labels: Array  # int32 [lanes][most labels]; 0 is CTC's blank, and so no label
    counts: Array


class StepScalars(NamedTuple):
    """The layout of the array that holds what changes between optimiser steps."""

    rate: float
    first_correction: float = 1.0  # Adam's 1 - beta ** step
    second_correction: float = 1.0
    gradient_scale: float = 1.0  # `clip_norm` overwrites it


def matrices_of(batch: Array) -> list[Array]:
    return [batch[i : i + 1].reshape(*batch.shape[1:]) for i in range(len(batch))]


class Mirror:
    """The host's copy of an array. On the CPU it is the array itself, and nothing is copied."""

    def __init__(self, host: HostArray) -> None:
        self.host = host

    def upload(self, rows: int | None = None) -> None:
        """Queues a copy from `host` to the array, of all rows or of the leading ones."""

    def download(self) -> None:
        """Queues a copy from the array to `host`."""

    def wait(self) -> None:
        """Returns once the last queued copy is done, so that `host` may be read or written."""

    def is_done(self) -> bool:
        """Whether `wait` would return at once."""
        return True

    def read(self) -> HostArray:
        """The array's values after all queued ops. Valid until the next op."""
        self.download()
        self.wait()
        return self.host

    def write(self, values: HostArray) -> None:
        """Replaces the array's values, and waits until that is done."""
        self.wait()
        self.host[...] = values
        self.upload()
        self.wait()


class Backend(ABC):
    """Memory and ops on one device."""

    device: Literal["cpu", "cuda"]
    description: str
    software = ""  # the versions of the libraries under it
    hardware_id = ""  # equal on ranks of one host that share a GPU
    has_bfloat16 = False  # in hardware
    emulates_bfloat16 = False
    allows_tf32 = False  # whether float32 products may round their inputs to 10 bits
    steps_per_replay = 1  # that are worth putting into one `replayable`

    def __init__(self) -> None:
        self.notices: list[str] = []  # what the user should hear about this choice of back end
        self._temporaries: dict[str, Array] = {}

    def close(self) -> None:  # noqa: B027
        """Lets go of the device."""

    def replayable(self, ops: Callable[[], None]) -> Callable[[], None]:
        """A faster way to call `ops`, which must queue the very same ops at every call."""
        return ops

    def padded_steps(self, steps: int) -> int:
        """How far to pad sequences of `steps`, so that `replayable` meets only a few shapes."""
        return steps

    def transfer(self, array: Array) -> Mirror:
        """A mirror whose copies do not hold up the ops that are queued after them."""
        return self.mirror(array)

    def replay_seconds(self) -> Callable[[], float]:
        """The function waits for the replays since the last call, and gives a GPU's time."""
        return lambda: 0.0

    def load_pool(self, rows: HostArray) -> Array:
        """The uint8 or float32 `rows` on the device, for `gather`. Valid until the next call."""
        return rows

    @abstractmethod
    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> Array:
        """A new array, of the back end's floating type unless told otherwise."""

    def temporary(self, name: str, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        """Working memory for one op, which the next use of its `name` overwrites."""
        size, held = math.prod(shape) * np.dtype(dtype).itemsize, self._temporaries.get(name)
        if held is None or len(held) < size:
            # A replay keeps the smaller one, so they at least double, to bound the waste.
            room = size if held is None else max(size, 2 * len(held))
            held = self._temporaries[name] = self.zeros((room,), np.uint8)
        return held[:size].view(dtype).reshape(*shape)

    @abstractmethod
    def mirror(self, array: Array) -> Mirror:
        """A new way for the host to read and write `array`."""

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None:
        """target = source, of which one may be bfloat16 and the other float32."""

    def gather(
        self, pool: Array, picks: Array, mean: Array, deviation: Array, clip: float, x: Array
    ) -> None:
        """x = (the pool's rows - mean) / deviation, within any `clip`, and moved as `Pick` says.

        A row of `mean` or `deviation` repeats along a row of the pool.
        """
        raise NotImplementedError

    @abstractmethod
    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        """out = a @ b, with either factor transposed first. `out` may always be float32."""

    def batched_matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        """`matmul` for each place on the first of three axes."""
        for left, right, product in zip(*map(matrices_of, (a, b, out)), strict=True):
            self.matmul(left, right, product, transpose_a, transpose_b)

    def gram(self, x: Array, out: Array, of_columns: bool = False) -> None:
        """out = x @ x^T, or x^T @ x, for each of a batch of matrices."""
        self.batched_matmul(x, x, out, of_columns, not of_columns)

    def matrix_quadratic(self, x: Array, squares: Array, a: float, b: float, c: float) -> None:
        """squares = a I + b x + c squares, for each of a batch of square matrices."""
        raise NotImplementedError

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
        self,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        training: bool,
        padding: Padding | None = None,
    ) -> None:
        """y = activation(batchnorm(x))

        Training uses the batch's statistics and updates the running ones, unless the batch is a
        single row, which has no variance. Otherwise the running statistics are used. Padding is
        not read, and comes out as 0.
        """

    @abstractmethod
    def batchnorm_backward(
        self,
        delta: Array,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        padding: Padding | None = None,
    ) -> None:
        """Turns `delta` from the gradient at `y` into that at `x`, after a training pass."""

    def batchnorm_pool_forward(
        self,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        training: bool,
        padding: Padding | None,
        pooling: Pooling,
    ) -> None:
        """`batchnorm_forward`, then `pool_forward`, which kernels do with no array between."""
        activated = self.temporary("activated", x.shape, x.dtype)
        self.batchnorm_forward(x, activated, norm, activation, training, padding)
        self.pool_forward(activated, y, pooling.choices, pooling.window)

    def batchnorm_pool_backward(
        self,
        dy: Array,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        padding: Padding | None,
        pooling: Pooling,
    ) -> None:
        """Replaces `x` by the gradient at it, after a training pass. May overwrite `dy`."""
        delta, activated = (self.temporary(n, x.shape, x.dtype) for n in ("delta", "activated"))
        self.pool_backward(dy, delta, pooling.choices, pooling.window)
        self.pool_backward(y, activated, pooling.choices, pooling.window)  # the rest get no delta
        self.batchnorm_backward(delta, x, activated, norm, activation, padding)
        self.copy(x, delta)

    @abstractmethod
    def conv_workspace(self, window: Window) -> Array:
        """For the two convolution ops of one layer, on this window or on one with fewer rows."""

    @abstractmethod
    def conv_forward(
        self, x: Array, weight: Array, y: Array, window: Window, workspace: Array
    ) -> None:
        """y[window][filter] = the window's patch times weight[filter][patch]"""

    @abstractmethod
    def conv_backward(
        self,
        x: Array,
        weight: Array,
        dy: Array,
        weight_gradient: Array,
        dx: Array | None,
        window: Window,
        workspace: Array,
    ) -> None:
        """Fills `weight_gradient`, and `dx` unless it is None. It follows the forward pass."""

    @abstractmethod
    def pool_forward(self, x: Array, y: Array, choices: Array | None, window: Window) -> None:
        """Each window's first maximum, noting its place in int32 `choices`; or else its mean."""

    @abstractmethod
    def pool_backward(self, dy: Array, dx: Array, choices: Array | None, window: Window) -> None:
        """Fills `dx`."""

    @abstractmethod
    def dropout(self, x: Array, y: Array, key: Array, salt: int, rate: float) -> None:
        """Zeroes a `rate` of the elements and scales up the rest. It is its own backward pass.

        Which ones follows from the one int32 in `key`, and `salt`, alike on every back end.
        """

    @abstractmethod
    def lstm_forward(
        self, lstm: LstmArrays, y: Array, padding: Padding, reset: Array | None, reverse: bool
    ) -> None:
        """From the input products in `lstm.gates` to the hidden states in `y`.

        They fill the first `size` columns, or the next if `reverse`. A lane's state starts at 0 if
        its int32 `reset` is set or there is none, and otherwise where the last call left it.
        """

    @abstractmethod
    def lstm_backward(self, lstm: LstmArrays, dy: Array, padding: Padding, reverse: bool) -> None:
        """Leaves the gradient at the input products in `lstm.gates`."""

    @abstractmethod
    def clear_padding(self, x: Array, padding: Padding) -> None:
        """Zeroes the rows that are padding."""

    @abstractmethod
    def shorten(self, lengths: Array, shortened: Array, added: int, stride: int) -> None:
        """shortened = (lengths + added) // stride, but never below 0, and 0 stays 0."""

    @abstractmethod
    def cross_entropy(
        self,
        scores: Array,
        labels: Array,
        weights: Array,
        losses: Array,
        delta: Array,
        smoothing: float = 0.0,
    ) -> None:
        """Each row's softmax loss for int32 `labels`, times its weight, and their sum's gradient.

        The share `smoothing` of each label is spread over all classes. A row of weight 0 is not
        read, here or in `pointwise_loss`.
        """

    def pointwise_loss(
        self,
        outputs: Array,
        targets: Array,
        weights: Array,
        losses: Array,
        delta: Array,
        kind: str = "mse",
        width: float = 1.0,
    ) -> None:
        """Each row's mean of one of `POINTWISE_LOSSES`, times its weight, and their sum's gradient.

        A target of NaN adds nothing. `width` is where "huber" turns linear. A "binary" target is 0,
        or else the weight of that positive.
        """
        raise NotImplementedError

    def squared_error(
        self, outputs: Array, targets: Array, weights: Array, losses: Array, delta: Array
    ) -> None:
        """Each row's mean squared error, times its weight, and their sum's gradient."""
        self.pointwise_loss(outputs, targets, weights, losses, delta)

    @abstractmethod
    def ctc_loss(
        self,
        scores: Array,
        padding: Padding,
        transcripts: Transcripts,
        weights: Array,
        losses: Array,
        delta: Array,
        workspace: Array,
    ) -> None:
        """Each lane's CTC loss, times its weight, and their sum's gradient.

        A lane too short for its labels gets 0. `workspace` has 2 * rows * (2 * most labels + 1)
        floats.
        """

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
        rounded: Array | None = None,
    ) -> None:
        """One step of SGD. It also writes the new parameters to the bfloat16 `rounded`."""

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
        rounded: Array | None = None,
    ) -> None:
        """One step of Adam, or of AdamW if the decay is `decoupled`."""

    def muon_direction(
        self,
        gradients: Array,
        velocity: Array,
        scalars: Array,
        starts: Array,
        directions: Array,
        momentum: float,
    ) -> None:
        """Fills a batch of matrices with Nesterov's directions, each scaled to a norm of 1.

        They begin at the int64 `starts` of the flat `gradients` and `velocity`, which it updates.
        """
        raise NotImplementedError

    def muon_update(
        self,
        parameters: Array,
        scalars: Array,
        starts: Array,
        directions: Array,
        gain: float,
        decay: float,
        rounded: Array | None = None,
    ) -> None:
        """Takes rate * (gain * directions + decay * parameters) from the parameters at `starts`."""
        raise NotImplementedError

    @abstractmethod
    def elastic_move(self, moved: Array, other: Array, alpha: float) -> None:
        """Moves `moved` by d = alpha * (other - moved), and leaves d in `other`.

        Whoever owns the other end of the elastic subtracts d.
        """

    @abstractmethod
    def add(self, x: Array, amount: Array, factor: float = 1.0) -> None:
        """x += factor * amount"""
