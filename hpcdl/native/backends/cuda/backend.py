"""The GPU's tuned ops that are our own kernels: fused batchnorm, and the LSTM in one launch."""

import math
from collections.abc import Sequence
from functools import partial

from hpcdl.native.backends.base import (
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
from hpcdl.native.backends.compiled import padding_arguments, unpooled
from hpcdl.native.backends.cuda.comparison import Forms
from hpcdl.native.backends.cuda.device import BLOCK
from hpcdl.native.backends.cuda.library_ops import LibraryOps
from hpcdl.native.backends.cuda.plain import ONE_SLICE, ROWS_PER_SLICE
from hpcdl.native.backends.cuda.samples import leading, sample_batch, sample_lanes

SUM, APPLY, STRIP, MOST_STRIP_SLICES = 1, 2, 32, 128  # see batchnorm_fused.cu


def _in_fours(columns: int, *arrays: Array | None) -> bool:
    """Whether a kernel may take four numbers at a time."""
    given = (each for each in arrays if each is not None)
    return columns % 4 == 0 and all(a.address % (4 * a.dtype.itemsize) == 0 for a in given)


def _inputs_of(w: Window, *arrays: Array) -> list[Array]:
    return [leading(each, w.images * w.height * w.width, w.channels) for each in arrays]


def _outputs_of(w: Window, *arrays: Array) -> list[Array]:
    return [leading(each, w.windows, w.channels) for each in arrays]


def _lanes_of(lstm: LstmArrays, padding: Padding, y: Array) -> tuple[LstmArrays, Array]:
    """The arrays, and the outputs or their gradient, for as many lanes as `padding` has."""
    lanes = len(padding.lengths)
    rows = padding.steps * lanes
    by_row = {name: getattr(lstm, name)[:rows] for name in ("gates", "old_hidden", "old_cell")}
    names = "hidden", "cell", "hidden_delta", "cell_delta", "recurrent"
    by_lane = {name: getattr(lstm, name)[:lanes] for name in names}
    return lstm._replace(**by_row, **by_lane), y[:rows]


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
        self._norm_forward(x, y, norm, activation, training, padding, unpooled(x))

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
        self._norm_forward(x, y, norm, activation, training, padding, pooling)

    def _norm_forward(
        self,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        training: bool,
        padding: Padding | None,
        pooling: Pooling,
    ) -> None:
        window, all_choices = pooling
        without_pooling, with_pooling = super().batchnorm_forward, super().batchnorm_pool_forward
        statistics = norm.running_mean, norm.running_variance, norm.mean, norm.inverse_deviation
        settings = ACTIVATIONS.index(activation), training, NORM_MOMENTUM, NORM_EPSILON

        def forms(batch: tuple[Window, Padding | None]) -> Forms:
            w, lanes = batch
            (inputs,), (outputs, choices) = _inputs_of(w, x), _outputs_of(w, y, all_choices)
            arguments = inputs, outputs, norm, activation, training, lanes
            plain = partial(without_pooling, *arguments)
            if choices is not None:
                plain = partial(with_pooling, *arguments, Pooling(w, choices))
            arrays = inputs, outputs, choices, norm.scale, norm.shift, *statistics
            tuned = partial(
                self._in_strips, "batchnorm_forward", arrays, lanes, w, settings, training
            )
            return Forms(tuned, plain, [[outputs], [choices], statistics])

        if not _in_fours(window.channels, x, y, all_choices) or x.address == y.address:
            return forms((window, padding)).plain()
        shape = window, activation, training, padding is not None
        self._tuned("batchnorm_forward", shape, x, forms, (window, padding), sample_batch)

    def batchnorm_backward(
        self,
        delta: Array,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        padding: Padding | None = None,
    ) -> None:
        self._norm_backward(delta, x, y, norm, activation, padding, unpooled(x))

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
        self._norm_backward(dy, x, y, norm, activation, padding, pooling)

    def _norm_backward(
        self,
        dy: Array,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        padding: Padding | None,
        pooling: Pooling,
    ) -> None:
        window, all_choices = pooling
        without_pooling, with_pooling = super().batchnorm_backward, super().batchnorm_pool_backward
        gradients = norm.scale_gradient, norm.shift_gradient
        per_channel = norm.scale, norm.mean, norm.inverse_deviation, *gradients
        settings = (ACTIVATIONS.index(activation),)

        def forms(batch: tuple[Window, Padding | None]) -> Forms:
            w, lanes = batch
            (inputs,) = _inputs_of(w, x)
            deltas, outputs, choices = _outputs_of(w, dy, y, all_choices)
            arguments = deltas, inputs, outputs, norm, activation, lanes
            dx, plain = deltas, partial(without_pooling, *arguments)
            if choices is not None:
                dx, plain = inputs, partial(with_pooling, *arguments, Pooling(w, choices))
            arrays = dx, deltas, inputs, outputs, choices, *per_channel
            tuned = partial(self._in_strips, "batchnorm_backward", arrays, lanes, w, settings, True)
            return Forms(tuned, plain, [[dx], gradients])

        if not _in_fours(window.channels, dy, x, y, all_choices):
            return forms((window, padding)).plain()
        shape = window, activation, padding is not None
        self._tuned("batchnorm_backward", shape, x, forms, (window, padding), sample_batch)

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
        plain, size = super().lstm_forward, lstm.hidden.shape[1]
        if size > BLOCK or not _in_fours(size, lstm.transposed):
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
        if size > BLOCK or not _in_fours(size, lstm.weight):
            return plain(lstm, dy, padding, reverse)

        def forms(batch: Padding) -> Forms:
            (part, deltas), lanes = _lanes_of(lstm, batch, dy), len(batch.lengths)
            arrays = part.gates, part.weight, part.old_cell, deltas, batch.lengths
            sizes = batch.steps, lanes, size, size * reverse, dy.shape[1], reverse
            tuned = partial(self._launch, "lstm_backward", lanes * BLOCK, *arrays, *sizes)
            return Forms(tuned, partial(plain, part, deltas, batch, reverse), [[part.gates]])

        shape = padding.steps, *lstm.hidden.shape, reverse
        self._tuned("lstm_backward", shape, dy, forms, padding, sample_lanes)
