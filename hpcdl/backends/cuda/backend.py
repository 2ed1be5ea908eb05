"""The ops that take several launches on a GPU, because they sum across blocks."""

import math

from hpcdl.backends.base import (
    ACTIVATIONS,
    NORM_EPSILON,
    NORM_MOMENTUM,
    Activation,
    Array,
    NormArrays,
)
from hpcdl.backends.compiled import WARP
from hpcdl.backends.cuda.device import BLOCK, CudaDevice

# Enough blocks to fill a large GPU, few enough that one thread adds up their sums quickly.
MOST_SLICES = 256
ROWS_PER_SLICE = 64


class CudaBackend(CudaDevice):
    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self._sums = self.zeros((MOST_SLICES,))

    def _column_walk(self, rows: int, columns: int) -> tuple[int, int, tuple[Array, Array]]:
        """Threads, slices and two arrays of partial sums for a ColumnWalk (see common.cuh)."""
        slices = min(math.ceil(rows / ROWS_PER_SLICE), MOST_SLICES)
        size = slices * columns
        if self._sums.size < 2 * size:
            # Only in a model's first step. The smaller array stays valid for graphs that use it.
            self._sums = self.zeros((2 * size,))
        threads = BLOCK * slices * math.ceil(columns / WARP)
        return threads, slices, (self._sums[:size], self._sums[size : 2 * size])

    def bias_backward(
        self, delta: Array, y: Array, bias_gradient: Array, activation: Activation
    ) -> None:
        (rows, columns), kind = y.shape, ACTIVATIONS.index(activation)
        threads, slices, (sums, _) = self._column_walk(rows, columns)
        self._launch("bias_delta_sums", threads, delta, y, sums, rows, columns, slices, kind)
        self._launch("bias_gradients", columns, sums, bias_gradient, columns, slices)

    def batchnorm_forward(
        self, x: Array, y: Array, norm: NormArrays, activation: Activation, training: bool
    ) -> None:
        (rows, columns), kind = x.shape, ACTIVATIONS.index(activation)
        threads, slices, sums = self._column_walk(rows, columns)
        used = norm.mean, norm.inverse_deviation
        if training:
            self._launch("batchnorm_moment_sums", threads, x, *sums, rows, columns, slices)
        self._launch(
            "batchnorm_statistics",
            columns,
            *(x, *sums, norm.running_mean, norm.running_variance, *used),
            *(rows, columns, slices, training, NORM_MOMENTUM, NORM_EPSILON),
        )
        arrays = x, y, norm.scale, norm.shift, *used
        self._launch("batchnorm_normalise", x.size, *arrays, rows, columns, kind)

    def batchnorm_backward(
        self, delta: Array, x: Array, y: Array, norm: NormArrays, activation: Activation
    ) -> None:
        (rows, columns), kind = x.shape, ACTIVATIONS.index(activation)
        threads, slices, sums = self._column_walk(rows, columns)
        gradients = norm.scale_gradient, norm.shift_gradient
        arrays: tuple[Array, ...] = delta, x, y, norm.mean, *sums
        self._launch("batchnorm_delta_sums", threads, *arrays, rows, columns, slices, kind)
        arrays = *sums, norm.inverse_deviation, *gradients
        self._launch("batchnorm_gradients", columns, *arrays, columns, slices)
        arrays = delta, x, norm.scale, norm.mean, norm.inverse_deviation, *gradients
        self._launch("batchnorm_input_delta", x.size, *arrays, rows, columns)

    def clip_norm(self, gradients: Array, scalars: Array, limit: float) -> None:
        blocks = min(math.ceil(gradients.size / (4 * BLOCK)), MOST_SLICES)
        self._launch("square_sums", blocks * BLOCK, gradients, self._sums, gradients.size)
        self._launch("clip_scale", BLOCK, self._sums, scalars, blocks, limit)
