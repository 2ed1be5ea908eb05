"""The GPU's ops in their plain form: simple kernels, with which the tuned ones are compared."""

import math
from collections.abc import Iterator

from hpcdl.native.backends.base import (
    ACTIVATIONS,
    NORM_EPSILON,
    NORM_MOMENTUM,
    Activation,
    Array,
    LstmArrays,
    NormCall,
    Padding,
    Transcripts,
    Window,
)
from hpcdl.native.backends.compiled import WARP, padding_arguments
from hpcdl.native.backends.cuda.device import BLOCK, CudaDevice

# Enough blocks to fill a large GPU, few enough that one thread adds up their sums quickly.
MOST_SLICES = 256
ROWS_PER_SLICE = 64
ONE_SLICE = 256  # up to this many rows, a second launch costs more than it saves
MOST_UNFOLDED = 1 << 26  # numbers in an im2col matrix, unless one image has more


def _batch_parts(window: Window, *arrays: Array) -> Iterator[tuple[Window, list[Array]]]:
    """Splits a convolution's batch. Yields each window, with its rows of the given `arrays`."""
    count = max(MOST_UNFOLDED // (window.windows // window.images * window.patch_size), 1)
    by_image = [each.reshape(window.images, -1) for each in arrays if each is not None]
    for first in range(0, window.images, count):
        parts = [each[first : first + count] for each in by_image]
        yield window._replace(images=len(parts[0])), parts


class PlainOps(CudaDevice):
    def _column_walk(self, rows: int, columns: int) -> tuple[int, int, tuple[Array, Array]]:
        """Returns the threads, slices and two partial sums of a ColumnWalk (see common.cuh)."""
        slices = 1 if rows <= ONE_SLICE else min(math.ceil(rows / ROWS_PER_SLICE), MOST_SLICES)
        sums = self.temporary("sums", (2, slices * columns))
        return BLOCK * slices * math.ceil(columns / WARP), slices, (sums[:1], sums[1:])

    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        results = (out, None) if out.dtype == a.dtype else (None, out)
        sizes = *out.shape, a.shape[0 if transpose_a else 1]
        self._launch("matmul", out.size, a, b, *results, *sizes, transpose_a, transpose_b)

    def bias_backward(
        self, delta: Array, y: Array, bias_gradient: Array, activation: Activation
    ) -> None:
        (rows, columns), kind = y.shape, ACTIVATIONS.index(activation)
        threads, slices, (sums, _) = self._column_walk(rows, columns)
        sums = sums if slices > 1 else bias_gradient
        self._launch("bias_delta_sums", threads, delta, y, sums, rows, columns, slices, kind)
        if slices > 1:
            self._launch("bias_gradients", columns, sums, bias_gradient, columns, slices)

    def _unpooled_norm_forward(self, call: NormCall, training: bool) -> None:
        x, y, norm, activation, padding, *_ = call
        threads, slices, sums = self._column_walk(*x.shape)
        rows = *padding_arguments(len(x), padding), *x.shape
        used = norm.mean, norm.inverse_deviation
        if training:
            self._launch("batchnorm_moment_sums", threads, x, *sums, *rows, slices)
        self._launch(
            "batchnorm_statistics",
            x.shape[1],
            *(x, *sums, norm.running_mean, norm.running_variance, *used),
            *(*rows, slices, training, NORM_MOMENTUM, NORM_EPSILON),
        )
        arrays = x, y, norm.scale, norm.shift, *used
        self._launch("batchnorm_normalise", x.size, *arrays, *rows, ACTIVATIONS.index(activation))

    def _unpooled_norm_backward(self, call: NormCall, delta: Array) -> None:
        x, y, norm, activation, padding, *_ = call
        threads, slices, sums = self._column_walk(*x.shape)
        rows, kind = (*padding_arguments(len(x), padding), *x.shape), ACTIVATIONS.index(activation)
        arrays: tuple[Array, ...] = delta, x, y, norm.mean, *sums
        self._launch("batchnorm_delta_sums", threads, *arrays, *rows, slices, kind)
        arrays = *sums, norm.inverse_deviation, norm.scale_gradient, norm.shift_gradient
        self._launch("batchnorm_gradients", x.shape[1], *arrays, *rows, slices)
        arrays = delta, x, norm.scale, norm.mean, norm.inverse_deviation, *sums
        self._launch("batchnorm_input_delta", x.size, *arrays, *rows)

    def _unfolded(self, x: Array, window: Window) -> Array:
        patches = self.temporary("patches", (window.windows, window.patch_size), x.dtype)
        self._launch("unfold", patches.size, x, patches, window)
        return patches

    def _conv_forward(self, x: Array, weight: Array, y: Array, window: Window) -> None:
        for part, (inputs, outputs) in _batch_parts(window, x, y):
            rows = outputs.reshape(part.windows, -1)
            self.matmul(self._unfolded(inputs, part), weight, rows, transpose_b=True)

    def _conv_backward(
        self, x: Array, weight: Array, dy: Array, dw: Array, dx: Array | None, window: Window
    ) -> None:
        parts = _batch_parts(window, x, dy, dx)
        for number, (part, (inputs, deltas, *input_deltas)) in enumerate(parts):
            patches, deltas = self._unfolded(inputs, part), deltas.reshape(part.windows, -1)
            share = self.temporary("share", dw.shape) if number else dw
            self.matmul(deltas, patches, share, transpose_a=True)
            if number:
                self.add(dw, share)
            for out in input_deltas:
                self.matmul(deltas, weight, patches)
                self._launch("fold", out.size, patches, out, part)

    def lstm_forward(
        self, lstm: LstmArrays, y: Array, padding: Padding, reset: Array | None, reverse: bool
    ) -> None:
        (lanes, size), threads = lstm.hidden.shape, lstm.hidden.size
        state = lstm.hidden, lstm.cell
        self._launch("lstm_reset", threads, *state, reset, lanes, size)
        arrays = lstm.gates, lstm.recurrent, lstm.input_bias, lstm.hidden_bias, *state
        outputs = lstm.old_hidden, lstm.old_cell, y, padding.lengths
        sizes = lanes, size, size * reverse, y.shape[1]
        for step in range(padding.steps)[:: -1 if reverse else 1]:
            hidden = lstm.hidden
            if hidden.dtype != lstm.weight.dtype:
                self.copy(hidden := lstm.old_hidden[step * lanes : (step + 1) * lanes], lstm.hidden)
            self.matmul(hidden, lstm.weight, lstm.recurrent, transpose_b=True)
            self._launch("lstm_step", threads, *arrays, *outputs, step, *sizes)

    def lstm_backward(self, lstm: LstmArrays, dy: Array, padding: Padding, reverse: bool) -> None:
        (lanes, size), threads = lstm.hidden.shape, lstm.hidden.size
        deltas = lstm.hidden_delta, lstm.cell_delta
        self._launch("lstm_reset", threads, *deltas, None, lanes, size)
        arrays = lstm.gates, lstm.old_cell, *deltas, dy, padding.lengths
        sizes = lanes, size, size * reverse, dy.shape[1]
        for step in range(padding.steps)[:: 1 if reverse else -1]:
            self._launch("lstm_step_backward", threads, *arrays, step, *sizes)
            self.matmul(lstm.gates[step * lanes : (step + 1) * lanes], lstm.weight, deltas[0])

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
        lanes, most_labels = transcripts.labels.shape
        arrays = delta, *transcripts, padding.lengths
        sizes = padding.steps, lanes, scores.shape[1], most_labels
        self._launch("ctc_log_softmax", WARP * len(scores), scores, delta, *scores.shape)
        self._launch("ctc_paths", 2 * lanes * BLOCK, *arrays, workspace, *sizes)
        self._launch("ctc_gradient", delta.size, *arrays, weights, workspace, losses, *sizes)

    def clip_norm(self, gradients: Array, scalars: Array, limit: float) -> None:
        blocks = min(math.ceil(gradients.size / (4 * BLOCK)), MOST_SLICES)
        sums = self.temporary("sums", (blocks,))
        self._launch("square_sums", blocks * BLOCK, gradients, sums, gradients.size)
        self._launch("clip_scale", BLOCK, sums, scalars, blocks, limit)

    def muon_direction(
        self,
        gradients: Array,
        velocity: Array,
        scalars: Array,
        starts: Array,
        directions: Array,
        momentum: float,
    ) -> None:
        size = directions.size // len(starts)
        parts = min(math.ceil(size / (4 * BLOCK)), MOST_SLICES)
        sums = self.temporary("sums", (len(starts) * parts,))
        arrays, threads = (gradients, velocity, scalars, starts, sums), sums.size * BLOCK
        self._launch("muon_velocity", threads, *arrays, parts, size, momentum)
        self._launch("muon_direction", threads, *arrays, directions, parts, size, momentum)
