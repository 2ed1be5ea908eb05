"""The GPU's tuned ops, each checked against its plain form at first use.

Products run on cuBLAS and convolutions on cuDNN. The fused batchnorm and the LSTM are our kernels.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from hpcdl.errors import UserError
from hpcdl.native.backends.base import (
    ACTIVATIONS,
    BFLOAT16,
    NORM_EPSILON,
    NORM_MOMENTUM,
    Array,
    LstmArrays,
    NormCall,
    Padding,
    Shape,
    Window,
)
from hpcdl.native.backends.compiled import padding_arguments
from hpcdl.native.backends.cuda.comparison import (
    FirstUse,
    Forms,
    leading,
    sample_lanes,
    sample_norm,
    sample_shapes,
    sample_window,
)
from hpcdl.native.backends.cuda.cublas import Cublas
from hpcdl.native.backends.cuda.cudnn import Cudnn, Direction
from hpcdl.native.backends.cuda.device import BLOCK
from hpcdl.native.backends.cuda.plain import ONE_SLICE, ROWS_PER_SLICE, PlainOps

SUM, APPLY, STRIP, MOST_STRIP_SLICES = 1, 2, 32, 128  # see batchnorm_fused.cu
CUBLAS_WORKSPACE_BYTES = 32 << 20  # NVIDIA's advice for Hopper; older cards need less
CHANNEL_MULTIPLE = 8  # tensor cores need channels in multiples of this
# The largest difference allowed between two forms of an op, relative to the largest value. A bug
# gives a difference of about 1.
TOLERANCE, ROUNDED_TOLERANCE = 2e-3, 5e-2

Size = TypeVar("Size")


def _for_cudnn(w: Window) -> Window | None:
    """Returns the window with the padding that cuDNN needs, or None if cuDNN cannot do it.

    Channels are rounded up. Its padding is symmetric, so extra zeros at the far edges join the
    input.
    """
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


def _is_vectorisable(columns: int, *arrays: Array | None) -> bool:
    """Returns whether a kernel may load four numbers at a time."""
    given = (each for each in arrays if each is not None)
    return columns % 4 == 0 and all(a.address % (4 * a.dtype.itemsize) == 0 for a in given)


def _lanes_of(lstm: LstmArrays, padding: Padding, y: Array) -> tuple[LstmArrays, Array]:
    """Cuts the LSTM's arrays and `y` down to the lanes that `padding` has."""
    lanes = len(padding.lengths)
    rows = padding.steps * lanes
    by_row = {name: getattr(lstm, name)[:rows] for name in ("gates", "old_hidden", "old_cell")}
    names = "hidden", "cell", "hidden_delta", "cell_delta", "recurrent"
    by_lane = {name: getattr(lstm, name)[:lanes] for name in names}
    return lstm._replace(**by_row, **by_lane), y[:rows]


class CudaBackend(PlainOps):
    def _open_libraries(self) -> None:
        self._first_use = FirstUse(self)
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

    def _tuned(
        self,
        name: str,
        shape: Hashable,
        x: Array,
        forms: Callable[[Size], Forms],
        size: Size,
        sample: Callable[[Size], Size],
    ) -> None:
        """Runs `forms(size)`, once `forms(sample(size))` has been checked in the precision of x."""
        precision = "bfloat16" if x.dtype == BFLOAT16 else "TF32" if self.allows_tf32 else "float32"
        tolerance = TOLERANCE if precision == "float32" else ROUNDED_TOLERANCE
        self._first_use.run(
            f"{precision} {name}", shape, forms(size), lambda: forms(sample(size)), tolerance
        )

    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        self._product("matmul", super().matmul, (a, b, out), (transpose_a, transpose_b))

    def batched_matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        singly = super().batched_matmul
        if len(out) == 1:
            return singly(a, b, out, transpose_a, transpose_b)
        self._product("batched_matmul", singly, (a, b, out), (transpose_a, transpose_b))

    def _product(
        self,
        name: str,
        plain: Callable[..., None],
        arrays: tuple[Array, Array, Array],
        transposes: tuple[bool, bool],
    ) -> None:
        def forms(shapes: list[Shape]) -> Forms:
            a, b, out = (leading(x, *shape) for x, shape in zip(arrays, shapes, strict=True))
            tuned = partial(self._cublas.matmul, a, b, out, *transposes, self.allows_tf32)
            return Forms(tuned, partial(plain, a, b, out, *transposes), [[out]])

        a, b, out = arrays
        shape = a.shape, b.shape, out.dtype.itemsize, *transposes
        self._tuned(name, shape, a, forms, [a.shape, b.shape, out.shape], sample_shapes)

    def _conv_forward(self, x: Array, weight: Array, y: Array, window: Window) -> None:
        plain, filters = super()._conv_forward, len(weight)
        if not self._cudnn or not _for_cudnn(window):
            return plain(x, weight, y, window)

        def forms(w: Window) -> Forms:
            inputs, outputs = leading(x, *_shapes(w, filters)["x"]), leading(y, w.windows, filters)
            given = {"x": inputs, "w": weight}
            tuned = partial(self._convolve, w, given, [("Forward", "y", outputs)])
            return Forms(tuned, partial(plain, inputs, weight, outputs, w), [[outputs]])

        sample = partial(sample_window, filters=filters)
        self._tuned("conv_forward", (window, filters), x, forms, window, sample)

    def _conv_backward(
        self, x: Array, weight: Array, dy: Array, dw: Array, dx: Array | None, window: Window
    ) -> None:
        plain, filters = super()._conv_backward, len(weight)
        if not self._cudnn or not _for_cudnn(window):
            return plain(x, weight, dy, dw, dx, window)

        def forms(w: Window) -> Forms:
            inputs, at_inputs = (leading(each, *_shapes(w, filters)["x"]) for each in (x, dx))
            at_outputs = leading(dy, w.windows, filters)
            results: list[tuple[Direction, str, Array]] = [("BackwardFilter", "w", dw)]
            if dx is not None:
                results.append(("BackwardData", "x", at_inputs))
            return Forms(
                partial(self._convolve, w, {"x": inputs, "w": weight, "y": at_outputs}, results),
                partial(plain, inputs, weight, at_outputs, dw, at_inputs, w),
                [[dw], [at_inputs]],
            )

        sample = partial(sample_window, filters=filters)
        self._tuned("conv_backward", (window, filters, dx is not None), x, forms, window, sample)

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
            self._cudnn.convolve(direction, inputs | {role: out}, padded, self.allows_tf32)
            if not is_direct:
                self.copy(result, repadded(out, "result", theirs[role], ours[role]))

    def _norm_forward(self, call: NormCall, training: bool) -> None:
        x, y, norm, activation, padding, window, choices = call
        plain = super()._norm_forward
        if not _is_vectorisable(window.channels, x, y, choices) or x.address == y.address:
            return plain(call, training)
        statistics = norm.running_mean, norm.running_variance, norm.mean, norm.inverse_deviation
        settings = ACTIVATIONS.index(activation), training, NORM_MOMENTUM, NORM_EPSILON

        def forms(part: NormCall) -> Forms:
            arrays = part.x, part.y, part.choices, norm.scale, norm.shift, *statistics
            tuned = partial(self._fused_norm, "batchnorm_forward", part, arrays, settings, training)
            changed = [[part.y], [part.choices], [*statistics]]
            return Forms(tuned, partial(plain, part, training), changed)

        shape = window, activation, training, padding is not None
        self._tuned("batchnorm_forward", shape, x, forms, call, sample_norm)

    def _norm_backward(self, call: NormCall, dy: Array) -> None:
        x, y, norm, activation, padding, window, choices = call
        plain = super()._norm_backward
        if not _is_vectorisable(window.channels, dy, x, y, choices):
            return plain(call, dy)
        gradients = norm.scale_gradient, norm.shift_gradient
        per_channel = norm.scale, norm.mean, norm.inverse_deviation, *gradients
        settings = (ACTIVATIONS.index(activation),)

        def forms(part: NormCall) -> Forms:
            deltas = leading(dy, part.window.windows, window.channels)
            dx = deltas if choices is None else part.x
            arrays = dx, deltas, part.x, part.y, part.choices, *per_channel
            tuned = partial(self._fused_norm, "batchnorm_backward", part, arrays, settings, True)
            return Forms(tuned, partial(plain, part, deltas), [[dx], gradients])

        shape = window, activation, padding is not None
        self._tuned("batchnorm_backward", shape, x, forms, call, sample_norm)

    def _fused_norm(
        self,
        kernel: str,
        call: NormCall,
        arrays: Sequence[Array],
        settings: Sequence[float],
        sums: bool,
    ) -> None:
        """Launches a kernel of batchnorm_fused.cu. With `sums`, it first sums each channel."""
        w = call.window
        slices = min(math.ceil(w.windows / ROWS_PER_SLICE), MOST_STRIP_SLICES)
        if w.images * w.height * w.width <= ONE_SLICE:
            slices = 1
        phases = [APPLY]
        if sums:
            phases = [SUM, APPLY] if slices > 1 else [SUM | APPLY]
        partials = self.temporary("sums", (slices, 2 * w.channels))
        threads = BLOCK * slices * math.ceil(w.channels / STRIP)
        arguments = *arrays, partials, *padding_arguments(w.images, call.padding), w, *settings
        for phase in phases:
            self._launch(kernel, threads, *arguments, slices, phase)

    def lstm_forward(
        self, lstm: LstmArrays, y: Array, padding: Padding, reset: Array | None, reverse: bool
    ) -> None:
        plain, size = super().lstm_forward, lstm.hidden.shape[1]
        if size > BLOCK or not _is_vectorisable(size, lstm.transposed):
            return plain(lstm, y, padding, reset, reverse)

        def forms(batch: Padding) -> Forms:
            (part, outputs), lanes = _lanes_of(lstm, batch, y), len(batch.lengths)
            kept = part.hidden, part.cell, part.old_hidden, part.old_cell, outputs
            arrays = part.gates, part.transposed, part.input_bias, part.hidden_bias, *kept
            sizes = batch.steps, lanes, size, size * reverse, y.shape[1], reverse

            def tuned() -> None:
                weights = lstm.weight, lstm.transposed
                self._launch("transpose", lstm.weight.size, *weights, 4 * size, size)
                self._launch("lstm_forward", lanes * BLOCK, *arrays, batch.lengths, reset, *sizes)

            changed = [[each] for each in (part.gates, *kept)]
            return Forms(tuned, partial(plain, part, outputs, batch, reset, reverse), changed)

        shape = padding.steps, *lstm.hidden.shape, reverse
        self._tuned("lstm_forward", shape, y, forms, padding, sample_lanes)

    def lstm_backward(self, lstm: LstmArrays, dy: Array, padding: Padding, reverse: bool) -> None:
        plain, size = super().lstm_backward, lstm.hidden.shape[1]
        if size > BLOCK or not _is_vectorisable(size, lstm.weight):
            return plain(lstm, dy, padding, reverse)

        def forms(batch: Padding) -> Forms:
            (part, deltas), lanes = _lanes_of(lstm, batch, dy), len(batch.lengths)
            arrays = part.gates, part.weight, part.old_cell, deltas, batch.lengths
            sizes = batch.steps, lanes, size, size * reverse, dy.shape[1], reverse
            tuned = partial(self._launch, "lstm_backward", lanes * BLOCK, *arrays, *sizes)
            return Forms(tuned, partial(plain, part, deltas, batch, reverse), [[part.gates]])

        shape = padding.steps, *lstm.hidden.shape, reverse
        self._tuned("lstm_backward", shape, dy, forms, padding, sample_lanes)
