"""The GPU's tuned ops: cuBLAS, cuDNN and the fused kernels. Each has a plain form too."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from hpcdl.backends.base import (
    ACTIVATIONS,
    BFLOAT16,
    NORM_EPSILON,
    NORM_MOMENTUM,
    Activation,
    Array,
    LstmArrays,
    NormArrays,
    Padding,
    Pooling,
    Window,
)
from hpcdl.backends.compiled import padding_arguments, unpooled
from hpcdl.backends.cuda.comparison import FirstUse
from hpcdl.backends.cuda.cublas import Cublas
from hpcdl.backends.cuda.cudnn import Cudnn, Direction
from hpcdl.backends.cuda.device import BLOCK
from hpcdl.backends.cuda.plain import ONE_SLICE, ROWS_PER_SLICE, PlainOps
from hpcdl.errors import UserError

CUBLAS_WORKSPACE_BYTES = 32 << 20  # NVIDIA's advice for Hopper; older cards need less
CHANNEL_MULTIPLE = 8  # that tensor cores need
SUM, APPLY, STRIP, MOST_STRIP_SLICES = 1, 2, 32, 128  # see batchnorm_fused.cu
# Between two forms of an op, as shares of the largest value. A mistake shows as about 1.
TOLERANCE, ROUNDED_TOLERANCE = 2e-3, 5e-2


def _in_fours(columns: int, *arrays: Array | None) -> bool:
    """Whether a kernel may take four numbers at a time."""
    given = (each for each in arrays if each is not None)
    return columns % 4 == 0 and all(a.address % (4 * a.dtype.itemsize) == 0 for a in given)


def _for_cudnn(w: Window) -> Window | None:
    """With more channels, and with zeros at the far edges if it needs more there than in front."""
    sides = []
    for side, kernel, stride, front, out in (
        (w.height, w.kernel_height, w.stride_y, w.top, w.out_height),
        (w.width, w.kernel_width, w.stride_x, w.left, w.out_width),
    ):
        sides.append(max(side, (out - 1) * stride + kernel - 2 * front))
        if (sides[-1] + 2 * front - kernel) // stride + 1 != out:
            return None
    channels = w.channels + -w.channels % CHANNEL_MULTIPLE
    return w._replace(height=sides[0], width=sides[1], channels=channels)


def _shapes(w: Window, filters: int) -> dict[str, tuple[int, ...]]:
    return {
        "x": (w.images, w.height, w.width, w.channels),
        "w": (filters, w.kernel_height, w.kernel_width, w.channels),
        "y": (w.images, w.out_height, w.out_width, filters),
    }


class CudaBackend(PlainOps):
    def _open_libraries(self) -> None:
        self._first_use, self._tf32 = FirstUse(self), False
        stream, driver = self._stream.handle, self.driver_version
        self._cublas = Cublas(stream, self.zeros((CUBLAS_WORKSPACE_BYTES,), np.uint8), driver)
        self._release_later(self._cublas.close)
        cuda = f"driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
        self.software = f"{self.architecture}, {cuda}, cuBLAS {self._cublas.version}"
        self._cudnn: Cudnn | None = None
        try:
            self._cudnn = Cudnn(stream, lambda n: self.temporary("cudnn", (n,), np.uint8), driver)
            self._release_later(self._cudnn.close)
            self.software += f", cuDNN {self._cudnn.version}"
        except UserError as error:
            self.notices.append(f"Convolutions use the slower plain kernels, since {error}")

    def allow_tf32(self) -> None:
        self._tf32 = True

    def _tuned(
        self,
        name: str,
        shape: Hashable,
        tuned: Callable[[], None],
        plain: Callable[[], None],
        x: Array,
        *outputs: Sequence[Array | None],
    ) -> None:
        precision = "bfloat16" if x.dtype == BFLOAT16 else "TF32" if self._tf32 else "float32"
        tolerance = TOLERANCE if precision == "float32" else ROUNDED_TOLERANCE
        self._first_use.run(f"{precision} {name}", shape, tuned, plain, outputs, tolerance)

    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        arguments = a, b, out, transpose_a, transpose_b
        tuned = partial(self._cublas.matmul, *arguments, self._tf32)
        shape = a.shape, b.shape, out.dtype.itemsize, transpose_a, transpose_b
        self._tuned("matmul", shape, tuned, partial(super().matmul, *arguments), a, [out])

    def conv_forward(
        self, x: Array, weight: Array, y: Array, window: Window, workspace: Array
    ) -> None:
        plain = partial(super().conv_forward, x, weight, y, window, workspace)
        if not self._cudnn or not _for_cudnn(window):
            return plain()
        tuned = partial(self._convolve, window, {"x": x, "w": weight}, [("Forward", "y", y)])
        self._tuned("conv_forward", (window, len(weight)), tuned, plain, x, [y])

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
        plain = partial(super().conv_backward, x, weight, dy, weight_gradient, dx, window, None)
        if not self._cudnn or not _for_cudnn(window):
            return plain()
        results: list[tuple[Direction, str, Array]] = [("BackwardFilter", "w", weight_gradient)]
        if dx is not None:
            results.append(("BackwardData", "x", dx))
        tuned = partial(self._convolve, window, {"x": x, "w": weight, "y": dy}, results)
        shape = window, len(weight), dx is not None
        self._tuned("conv_backward", shape, tuned, plain, x, [weight_gradient], [dx])

    def _convolve(
        self, window: Window, given: dict[str, Array], results: list[tuple[Direction, str, Array]]
    ) -> None:
        """Pads what cuDNN reads, and crops and widens what it writes."""
        padded, filters, dtype = _for_cudnn(window), len(given["w"]), given["w"].dtype
        assert self._cudnn and padded
        ours, theirs = _shapes(window, filters), _shapes(padded, filters)

        def repadded(array: Array, role: str, old: tuple[int, ...], new: tuple[int, ...]) -> Array:
            if old == new:
                return array
            target = self.temporary(f"repadded {role}", new, dtype)
            self._launch("repad", target.size, array, target, *old, *new[1:])
            return target

        inputs = {r: repadded(array, r, ours[r], theirs[r]) for r, array in given.items()}
        for direction, role, result in results:
            is_direct = ours[role] == theirs[role] and result.dtype == dtype
            out = result if is_direct else self.temporary("convolved", theirs[role], dtype)
            self._cudnn.convolve(direction, inputs | {role: out}, padded, self._tf32)
            if not is_direct:
                self.copy(result, repadded(out, "result", theirs[role], ours[role]))

    def batchnorm_forward(
        self,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        training: bool,
        padding: Padding | None = None,
    ) -> None:
        arguments = x, y, norm, activation, training, padding
        self._norm_forward(*arguments, unpooled(x), partial(super().batchnorm_forward, *arguments))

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
        arguments = x, y, norm, activation, training, padding, pooling
        self._norm_forward(*arguments, partial(super().batchnorm_pool_forward, *arguments))

    def _norm_forward(
        self,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        training: bool,
        padding: Padding | None,
        pooling: Pooling,
        plain: Callable[[], None],
    ) -> None:
        window, choices = pooling
        if not _in_fours(window.channels, x, y, choices) or x.address == y.address:
            return plain()
        statistics = norm.running_mean, norm.running_variance, norm.mean, norm.inverse_deviation
        arrays = x, y, choices, norm.scale, norm.shift, *statistics
        settings = ACTIVATIONS.index(activation), training, NORM_MOMENTUM, NORM_EPSILON
        tuned = partial(
            self._in_strips, "batchnorm_forward", arrays, padding, window, settings, training
        )
        shape = window, activation, training, padding is not None
        self._tuned("batchnorm_forward", shape, tuned, plain, x, [y], [choices], statistics)

    def batchnorm_backward(
        self,
        delta: Array,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        padding: Padding | None = None,
    ) -> None:
        arguments = delta, x, y, norm, activation, padding
        plain = partial(super().batchnorm_backward, *arguments)
        self._norm_backward(delta, *arguments, unpooled(x), plain)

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
        arguments = dy, x, y, norm, activation, padding, pooling
        self._norm_backward(x, *arguments, partial(super().batchnorm_pool_backward, *arguments))

    def _norm_backward(
        self,
        dx: Array,
        dy: Array,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        padding: Padding | None,
        pooling: Pooling,
        plain: Callable[[], None],
    ) -> None:
        window, choices = pooling
        if not _in_fours(window.channels, dy, x, y, choices):
            return plain()
        gradients = norm.scale_gradient, norm.shift_gradient
        arrays = dx, dy, x, y, choices, norm.scale, norm.mean, norm.inverse_deviation, *gradients
        settings = (ACTIVATIONS.index(activation),)
        tuned = partial(
            self._in_strips, "batchnorm_backward", arrays, padding, window, settings, True
        )
        shape = window, activation, padding is not None
        self._tuned("batchnorm_backward", shape, tuned, plain, x, [dx], gradients)

    def _in_strips(
        self,
        kernel: str,
        arrays: Sequence[Array],
        padding: Padding | None,
        w: Window,
        settings: Sequence[float],
        has_sums: bool,
    ) -> None:
        rows = w.images * w.height * w.width
        slices = min(math.ceil(w.windows / ROWS_PER_SLICE), MOST_STRIP_SLICES)
        slices = 1 if rows <= ONE_SLICE else slices
        partials = self.temporary("sums", (slices, 2 * w.channels))
        threads = BLOCK * slices * math.ceil(w.channels / STRIP)
        arguments = *arrays, partials, *padding_arguments(w.images, padding), w, *settings, slices
        for phases in [APPLY] if not has_sums else [SUM, APPLY] if slices > 1 else [SUM | APPLY]:
            self._launch(kernel, threads, *arguments, phases)

    def lstm_forward(
        self, lstm: LstmArrays, y: Array, padding: Padding, reset: Array | None, reverse: bool
    ) -> None:
        plain = partial(super().lstm_forward, lstm, y, padding, reset, reverse)
        lanes, size = lstm.hidden.shape
        if size > BLOCK or not _in_fours(size, lstm.transposed):
            return plain()
        rows = padding.steps * lanes
        kept = lstm.hidden, lstm.cell, lstm.old_hidden[:rows], lstm.old_cell[:rows], y

        def tuned() -> None:
            self._launch(
                "transpose", lstm.weight.size, lstm.weight, lstm.transposed, 4 * size, size
            )
            arrays = lstm.gates, lstm.transposed, lstm.input_bias, lstm.hidden_bias, *kept
            sizes = padding.steps, lanes, size, size * reverse, y.shape[1], reverse
            self._launch("lstm_forward", lanes * BLOCK, *arrays, padding.lengths, reset, *sizes)

        outputs = ([each] for each in (lstm.gates[:rows], *kept))
        self._tuned(
            "lstm_forward", (padding.steps, lanes, size, reverse), tuned, plain, y, *outputs
        )

    def lstm_backward(self, lstm: LstmArrays, dy: Array, padding: Padding, reverse: bool) -> None:
        plain = partial(super().lstm_backward, lstm, dy, padding, reverse)
        lanes, size = lstm.hidden.shape
        if size > BLOCK or not _in_fours(size, lstm.weight):
            return plain()
        gates, shape = lstm.gates[: padding.steps * lanes], (padding.steps, lanes, size, reverse)
        arrays = gates, lstm.weight, lstm.old_cell, dy, padding.lengths
        sizes = padding.steps, lanes, size, size * reverse, dy.shape[1], reverse
        tuned = partial(self._launch, "lstm_backward", lanes * BLOCK, *arrays, *sizes)
        self._tuned("lstm_backward", shape, tuned, plain, dy, [gates])
