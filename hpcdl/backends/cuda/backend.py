"""The GPU's tuned ops that are our own kernels: fused batchnorm, and the LSTM in one launch."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from hpcdl.backends.base import (
    ACTIVATIONS,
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
from hpcdl.backends.cuda.device import BLOCK
from hpcdl.backends.cuda.library_ops import LibraryOps
from hpcdl.backends.cuda.plain import ONE_SLICE, ROWS_PER_SLICE

SUM, APPLY, STRIP, MOST_STRIP_SLICES = 1, 2, 32, 128  # see batchnorm_fused.cu


def _in_fours(columns: int, *arrays: Array | None) -> bool:
    """Whether a kernel may take four numbers at a time."""
    given = (each for each in arrays if each is not None)
    return columns % 4 == 0 and all(a.address % (4 * a.dtype.itemsize) == 0 for a in given)


class CudaBackend(LibraryOps):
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
