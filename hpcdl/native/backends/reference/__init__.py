"""Every op in plain NumPy. It defines what the kernels compute, and is their fallback."""

import numpy as np
from numpy.typing import DTypeLike

from hpcdl.native.backends.base import (
    LEAST_MUON_NORM,
    NORM_EPSILON,
    NORM_MOMENTUM,
    Activation,
    Array,
    Backend,
    Mirror,
    NormCall,
    Padding,
    Shape,
    StepScalars,
)
from hpcdl.native.backends.reference import batches, exchanges, sequences, windows
from hpcdl.native.backends.reference.functions import (
    ACTIVATE,
    SLOPE,
    log_softmax,
    narrowed,
    pointwise,
    scrambled,
    shortened_lengths,
    store,
    wide,
)

CACHE_LINE = 64


def _real_rows(rows: int, padding: Padding | None) -> Array:
    """Returns an index of the rows that are not padding."""
    if padding is None:
        return slice(None)
    real = (np.arange(padding.steps)[:, None] < padding.lengths).ravel()
    return real.repeat(rows // len(real))


class ReferenceBackend(Backend):
    """The NumPy back end. It can also run in float64, for gradient checks."""

    device = "cpu"
    description = "NumPy"
    emulates_bfloat16 = True

    def __init__(self, dtype: DTypeLike = np.float32) -> None:
        super().__init__()
        self._dtype = dtype

    gather = staticmethod(batches.gather)
    _conv_forward = staticmethod(windows.conv_forward)
    _conv_backward = staticmethod(windows.conv_backward)
    pool_forward = staticmethod(windows.pool_forward)
    pool_backward = staticmethod(windows.pool_backward)
    lstm_forward = staticmethod(sequences.lstm_forward)
    lstm_backward = staticmethod(sequences.lstm_backward)
    ctc_loss = staticmethod(sequences.ctc_loss)

    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> Array:
        # NumPy aligns to 16 bytes, which makes every AVX-512 access straddle two cache lines.
        dtype = np.dtype(dtype or self._dtype)
        memory = np.zeros(int(np.prod(shape)) * dtype.itemsize + CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % CACHE_LINE)

    def mirror(self, array: Array) -> Mirror:
        return Mirror(array)

    def copy(self, target: Array, source: Array) -> None:
        store(target, wide(source))

    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        store(out, wide(a.T if transpose_a else a) @ wide(b.T if transpose_b else b))

    def bias_forward(self, y: Array, bias: Array, activation: Activation) -> None:
        store(y, ACTIVATE[activation](wide(y) + bias))

    def bias_backward(
        self, delta: Array, y: Array, bias_gradient: Array, activation: Activation
    ) -> None:
        store(delta, wide(delta) * SLOPE[activation](wide(y)))
        bias_gradient[...] = wide(delta).sum(axis=0)

    def _unpooled_norm_forward(self, call: NormCall, training: bool) -> None:
        x, y, norm, activation, padding, *_ = call
        real = _real_rows(len(x), padding)
        x, mean, variance = wide(x[real]), norm.running_mean, norm.running_variance
        if training:
            mean, variance = x.mean(axis=0, dtype=np.float64), x.var(axis=0, dtype=np.float64)
        if training and len(x) > 1:
            unbiased = variance * len(x) / (len(x) - 1)
            norm.running_mean[...] += NORM_MOMENTUM * (mean - norm.running_mean)
            norm.running_variance[...] += NORM_MOMENTUM * (unbiased - norm.running_variance)
        norm.mean[...] = mean
        norm.inverse_deviation[...] = 1 / np.sqrt(variance + NORM_EPSILON)
        gain = norm.scale * norm.inverse_deviation
        y[...] = 0
        y[real] = narrowed(ACTIVATE[activation]((x - norm.mean) * gain + norm.shift), y)

    def _unpooled_norm_backward(self, call: NormCall, delta: Array) -> None:
        x, y, norm, activation, padding, *_ = call
        real = _real_rows(len(x), padding)
        through = wide(narrowed(wide(delta[real]) * SLOPE[activation](wide(y[real])), delta))
        normalised = (wide(x[real]) - norm.mean) * norm.inverse_deviation
        norm.shift_gradient[...] = through.sum(axis=0)
        norm.scale_gradient[...] = (through * normalised).sum(axis=0)
        through -= (norm.shift_gradient + normalised * norm.scale_gradient) / len(through)
        delta[...] = 0
        delta[real] = narrowed(through * norm.scale * norm.inverse_deviation, delta)

    def dropout(self, x: Array, y: Array, key: Array, salt: int, rate: float) -> None:
        salted = scrambled(key.astype(np.uint32) ^ scrambled(np.array([salt], np.uint32)))
        draws = scrambled(scrambled(np.arange(x.size, dtype=np.uint32)) ^ salted) >> 8
        store(y, wide(x) * (draws >= np.float32(rate) * 2**24).reshape(x.shape) / (1 - rate))

    def clear_padding(self, x: Array, padding: Padding) -> None:
        x[~_real_rows(len(x), padding)] = 0

    def shorten(self, lengths: Array, shortened: Array, added: int, stride: int) -> None:
        shortened[...] = shortened_lengths(lengths, added, stride)

    def cross_entropy(
        self,
        scores: Array,
        labels: Array,
        weights: Array,
        losses: Array,
        delta: Array,
        smoothing: float = 0.0,
    ) -> None:
        rows = np.flatnonzero(weights)
        log_probabilities = log_softmax(scores[rows])
        truth = labels[rows, None] == np.arange(scores.shape[1])
        losses[...] = delta[...] = 0
        targets = (1 - smoothing) * truth + smoothing / scores.shape[1]
        losses[rows] = -weights[rows] * (np.where(targets, log_probabilities, 0) * targets).sum(1)
        delta[rows] = weights[rows, None] * (np.exp(log_probabilities) - targets)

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
        counts = (weights[:, None] != 0) & ~np.isnan(targets)
        outputs, targets = (np.where(counts, each, 0) for each in (outputs, targets))
        values, slopes = pointwise(kind, outputs, targets, width)
        losses[...] = weights * (values * counts).mean(axis=1)
        delta[...] = weights[:, None] * slopes * counts / outputs.shape[1]

    def clamp(self, x: Array, limit: float) -> None:
        store(x, wide(x).clip(-limit, limit))

    def clip_norm(self, gradients: Array, scalars: Array, limit: float) -> None:
        scale = np.minimum(limit / (np.linalg.norm(gradients) + 1e-6), 1)
        scalars[StepScalars._fields.index("gradient_scale")] = scale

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
        step = StepScalars(*scalars)
        gradients = step.gradient_scale * gradients + decay * parameters
        velocity[...] = momentum * velocity + gradients
        parameters -= step.rate * (gradients + momentum * velocity if nesterov else velocity)
        if rounded is not None:
            store(rounded, parameters)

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
        step = StepScalars(*scalars)
        gradients = step.gradient_scale * gradients
        if decoupled:
            parameters *= 1 - step.rate * decay
        else:
            gradients += decay * parameters
        first, second = moments
        first += (1 - betas[0]) * (gradients - first)
        second += (1 - betas[1]) * (gradients * gradients - second)
        deviation = np.sqrt(second / step.second_correction) + epsilon
        parameters -= step.rate / step.first_correction * first / deviation
        if rounded is not None:
            store(rounded, parameters)

    def matrix_quadratic(self, x: Array, squares: Array, a: float, b: float, c: float) -> None:
        store(squares, a * np.eye(x.shape[1]) + b * wide(x) + c * wide(squares))

    def muon_direction(
        self,
        gradients: Array,
        velocity: Array,
        scalars: Array,
        starts: Array,
        directions: Array,
        momentum: float,
    ) -> None:
        for start, direction in zip(starts, directions, strict=True):
            part = slice(start, start + direction.size)
            fresh = (1 - momentum) * StepScalars(*scalars).gradient_scale * gradients[part]
            velocity[part] = momentum * velocity[part] + fresh
            ahead = (momentum * velocity[part] + fresh).reshape(direction.shape)
            store(direction, ahead / np.maximum(np.linalg.norm(ahead), LEAST_MUON_NORM))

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
        for start, direction in zip(starts, wide(directions), strict=True):
            part, rate = slice(start, start + direction.size), StepScalars(*scalars).rate
            parameters[part] -= rate * (gain * direction.ravel() + decay * parameters[part])
            if rounded is not None:
                store(rounded[part], parameters[part])

    def elastic_move(self, moved: Array, other: Array, alpha: float) -> None:
        other -= moved
        other *= alpha
        moved += other

    def add(self, x: Array, amount: Array, factor: float = 1.0) -> None:
        store(x, wide(x) + factor * wide(amount))

    # The ops below work on exchanged weights, so only the CPU's back ends have them.

    quantize = staticmethod(exchanges.quantize)
    dequantize = staticmethod(exchanges.dequantize)
    outer_step = staticmethod(exchanges.outer_step)
    coded_elastic_move = staticmethod(exchanges.coded_elastic_move)
    coded_outer_step = staticmethod(exchanges.coded_outer_step)

    def all_finite(self, x: Array) -> bool:
        return bool(np.isfinite(x).all())
