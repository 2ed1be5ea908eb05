"""The interface of a back end: its memory and its ops.

An op does about one layer's work, and writes into arrays that were allocated beforehand. Matrices
are row-major and contiguous, with one row per sample. The arithmetic is PyTorch's. A back end may
queue ops and run them later, in order, so the host sees results only through a `Mirror`.

Activations, their gradients and the weights of a product may be bfloat16, as long as all of them in
one call are. The op then computes in float32 and rounds what it stores. All other arrays are
float32.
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

# The upper half of a float32. NumPy cannot compute with it, so convert it with `Backend.copy`.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

NORM_MOMENTUM = 0.1
NORM_EPSILON = 1e-5
NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # moves singular values to about 0.7 to 1.2
LEAST_MUON_NORM = 1e-7


class NormArrays(NamedTuple):
    """The arrays of a batchnorm. Each has one value per column."""

    scale: Array
    shift: Array
    running_mean: Array
    running_variance: Array
    mean: Array  # the one that the last forward pass used
    inverse_deviation: Array
    scale_gradient: Array
    shift_gradient: Array


class Padding(NamedTuple):
    """The lengths of a batch of sequences, each of which occupies one lane.

    Rows are time-major: a step of a lane is row `step * lanes + lane`. Steps beyond a lane's length
    are padding. A matrix may have several rows for each step.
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
    """Max pooling whose stride equals its kernel size."""

    window: Window
    choices: Array  # int32, one for each output


class NormCall(NamedTuple):
    """The arguments of a batchnorm, with or without pooling."""

    x: Array
    y: Array
    norm: NormArrays
    activation: Activation
    padding: Padding | None
    window: Window
    choices: Array | None  # None if there is no pooling


def _single_rows(x: Array) -> Window:
    """Returns a window that pools nothing: each row of the matrix is an image of one pixel."""
    return Window(len(x), 1, 1, x.shape[1], 1, 1, 1, 1, 0, 0, 1, 1)


class Pick(IntEnum):
    """The columns of the int32 table that tells `gather` how to make each row of a batch."""

    SOURCE = 0  # a row of the pool; -1 gives zeros
    SCALING = 1  # a row of the mean and the deviation
    # the pool's row that a delay shifts in: the previous one, or the next if it is negative
    NEIGHBOUR = 2
    DELAY = 3  # how many numbers a signal is delayed by
    DOWN = 4  # an image's shift, in pixels, after any flip; zeros come in
    RIGHT = 5
    FLIP = 6
    CUT_TOP = 7  # a square of the moved image is set to zero; it may overlap the edges
    CUT_LEFT = 8
    CUT_SIDE = 9


class LstmArrays(NamedTuple):
    """The arrays of one direction of an LSTM with `size` units.

    Only `weight`, `gates`, `old_hidden` and `transposed` may be bfloat16.
    """

    weight: Array  # [4 size][size], the recurrent one
    input_bias: Array
    hidden_bias: Array
    gates: Array  # [rows][4 size]
    old_hidden: Array  # [rows][size]: the state that each step started from
    old_cell: Array
    hidden: Array  # [lanes][size]: the current state, which is kept between calls
    cell: Array
    hidden_delta: Array  # [lanes][size]
    cell_delta: Array
    recurrent: Array  # [lanes][4 size]
    transposed: Array  # [size][4 size]: space for the transposed weight


class Transcripts(NamedTuple):
    labels: Array  # int32 [lanes][most labels]; 0 is CTC's blank, so labels start at 1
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
        """Returns the array's values after all queued ops. They are valid until the next op."""
        self.download()
        self.wait()
        return self.host

    def write(self, values: HostArray) -> None:
        """Replaces the array's values, and waits until the copy is done."""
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
    steps_per_replay = 1  # how many training steps to put into one `replayable`

    def __init__(self) -> None:
        self.notices: list[str] = []  # messages for the user, such as the reason for a fallback
        self._temporaries: dict[str, Array] = {}

    def close(self) -> None:  # noqa: B027
        """Releases the device."""

    def replayable(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Returns a faster way to call `ops`, which must queue the same ops at every call."""
        return ops

    def padded_steps(self, steps: int) -> int:
        """Returns the length to pad `steps` to, so that `replayable` sees only a few shapes."""
        return steps

    def transfer(self, array: Array) -> Mirror:
        """Returns a mirror whose copies do not delay the ops that are queued after them."""
        return self.mirror(array)

    def replay_seconds(self) -> Callable[[], float]:
        """Returns a function that waits for the replays so far, and gives their time on a GPU.

        Each replay is counted once.
        """
        return lambda: 0.0

    def load_pool(self, rows: HostArray) -> Array:
        """Puts uint8 or float32 `rows` on the device for `gather`, until the next call."""
        return rows

    @abstractmethod
    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> Array:
        """Returns a new array of zeros, by default of the back end's floating-point type."""

    def temporary(self, name: str, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        """Returns working memory for one op. The next use of `name` overwrites it."""
        size, held = math.prod(shape) * np.dtype(dtype).itemsize, self._temporaries.get(name)
        if held is None or len(held) < size:
            # A replay still uses the old buffer. Doubling the size limits the memory wasted.
            room = size if held is None else max(size, 2 * len(held))
            held = self._temporaries[name] = self.zeros((room,), np.uint8)
        return held[:size].view(dtype).reshape(*shape)

    @abstractmethod
    def mirror(self, array: Array) -> Mirror:
        """Returns a mirror, through which the host reads and writes `array`."""

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None:
        """target = source. One of them may be bfloat16 and the other float32."""

    @abstractmethod
    def gather(
        self, pool: Array, picks: Array, mean: Array, deviation: Array, clip: float, x: Array
    ) -> None:
        """x = (the pool's rows - mean) / deviation, clipped to `clip` and augmented by `picks`.

        A `clip` of 0 means no clipping. A row of `mean` or `deviation` is repeated along a row of
        the pool. `Pick` describes the columns of `picks`.
        """

    @abstractmethod
    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        """out = a @ b, with either factor transposed first. `out` may always be float32."""

    def batched_matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        """Does a `matmul` for each index on the first of three axes."""
        for left, right, product in zip(*map(matrices_of, (a, b, out)), strict=True):
            self.matmul(left, right, product, transpose_a, transpose_b)

    def gram(self, x: Array, out: Array, of_columns: bool = False) -> None:
        """out = x @ x^T, or x^T @ x, for each of a batch of matrices."""
        self.batched_matmul(x, x, out, of_columns, not of_columns)

    @abstractmethod
    def matrix_quadratic(self, x: Array, squares: Array, a: float, b: float, c: float) -> None:
        """squares = a I + b x + c squares, for each of a batch of square matrices."""

    @abstractmethod
    def bias_forward(self, y: Array, bias: Array, activation: Activation) -> None:
        """y = activation(y + bias)"""

    @abstractmethod
    def bias_backward(
        self, delta: Array, y: Array, bias_gradient: Array, activation: Activation
    ) -> None:
        """Turns `delta` from the gradient at `bias_forward`'s output into that at its input."""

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
        self._norm_forward(
            NormCall(x, y, norm, activation, padding, _single_rows(x), None), training
        )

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
        self._norm_backward(NormCall(x, y, norm, activation, padding, _single_rows(x), None), delta)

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
        """Does `batchnorm_forward` and `pool_forward` as one op, which saves an array."""
        self._norm_forward(NormCall(x, y, norm, activation, padding, *pooling), training)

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
        """Replaces `x` with its gradient, after a training pass. It may overwrite `dy`."""
        self._norm_backward(NormCall(x, y, norm, activation, padding, *pooling), dy)

    def _norm_forward(self, call: NormCall, training: bool) -> None:
        """Normalises and then pools. A back end with a fused kernel overrides this."""
        if call.choices is None:
            return self._unpooled_norm_forward(call, training)
        activated = self.temporary("activated", call.x.shape, call.x.dtype)
        self._unpooled_norm_forward(call._replace(y=activated), training)
        self.pool_forward(activated, call.y, call.choices, call.window)

    def _norm_backward(self, call: NormCall, dy: Array) -> None:
        if call.choices is None:
            return self._unpooled_norm_backward(call, dy)
        x = call.x
        delta, activated = (self.temporary(n, x.shape, x.dtype) for n in ("delta", "activated"))
        self.pool_backward(dy, delta, call.choices, call.window)
        # Only the maxima get a gradient, so the other activations need not be restored.
        self.pool_backward(call.y, activated, call.choices, call.window)
        self._unpooled_norm_backward(call._replace(y=activated), delta)
        self.copy(x, delta)

    @abstractmethod
    def _unpooled_norm_forward(self, call: NormCall, training: bool) -> None: ...

    @abstractmethod
    def _unpooled_norm_backward(self, call: NormCall, delta: Array) -> None: ...

    def conv_workspace(self, window: Window) -> Array:
        """Returns the `workspace` of a convolution. It is None: each back end uses `temporary`."""
        return None

    def conv_forward(
        self, x: Array, weight: Array, y: Array, window: Window, workspace: Array = None
    ) -> None:
        """y[window][filter] = the window's patch times weight[filter][patch]"""
        self._conv_forward(x, weight, y, window)

    def conv_backward(
        self,
        x: Array,
        weight: Array,
        dy: Array,
        weight_gradient: Array,
        dx: Array | None,
        window: Window,
        workspace: Array = None,
    ) -> None:
        """Fills `weight_gradient`, and `dx` unless it is None. Call it after the forward pass."""
        self._conv_backward(x, weight, dy, weight_gradient, dx, window)

    @abstractmethod
    def _conv_forward(self, x: Array, weight: Array, y: Array, window: Window) -> None: ...

    @abstractmethod
    def _conv_backward(
        self, x: Array, weight: Array, dy: Array, dw: Array, dx: Array | None, window: Window
    ) -> None: ...

    @abstractmethod
    def pool_forward(self, x: Array, y: Array, choices: Array | None, window: Window) -> None:
        """y = each window's maximum, or its mean if `choices` is None.

        The int32 `choices` receives the position of the first maximum in each window.
        """

    @abstractmethod
    def pool_backward(self, dy: Array, dx: Array, choices: Array | None, window: Window) -> None:
        """Fills `dx` with the gradient at the input of `pool_forward`."""

    @abstractmethod
    def dropout(self, x: Array, y: Array, key: Array, salt: int, rate: float) -> None:
        """Zeroes a share `rate` of the elements and scales up the rest.

        This is also its backward pass.

        The mask depends only on the one int32 in `key` and on `salt`, and is the same on every back
        end.
        """

    @abstractmethod
    def lstm_forward(
        self, lstm: LstmArrays, y: Array, padding: Padding, reset: Array | None, reverse: bool
    ) -> None:
        """Computes the hidden states in `y` from the input products in `lstm.gates`.

        They fill the first `size` columns, or the next `size` if `reverse`. A lane's state starts
        at 0 if `reset` is None or its int32 is set. Otherwise it continues from the last call.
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
        """Computes each row's weighted softmax loss for int32 `labels`, and the sum's gradient.

        The share `smoothing` of each label is spread over all classes. A row of weight 0 is not
        read, here or in `pointwise_loss`.
        """

    @abstractmethod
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
        """Computes each row's weighted mean loss, and the gradient of their sum.

        `kind` is one of `POINTWISE_LOSSES`. A target of NaN is skipped. `width` is where "huber"
        becomes linear. A "binary" target is 0 for a negative, and its weight for a positive.
        """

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
        """Computes each lane's weighted CTC loss, and the gradient of their sum.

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
        """Takes an SGD step, and also writes the new parameters to the bfloat16 `rounded`."""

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
        """Takes an Adam step, or an AdamW step if the decay is `decoupled`."""

    @abstractmethod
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

        The matrices begin at the int64 `starts` of the flat `gradients` and `velocity`. It also
        updates `velocity`.
        """

    @abstractmethod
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
        """parameters -= rate * (gain * directions + decay * parameters), at each of `starts`."""

    @abstractmethod
    def elastic_move(self, moved: Array, other: Array, alpha: float) -> None:
        """Moves `moved` by d = alpha * (other - moved), and leaves d in `other`.

        The owner of the other copy of the weights must then subtract d from it.
        """

    @abstractmethod
    def add(self, x: Array, amount: Array, factor: float = 1.0) -> None:
        """x += factor * amount"""
