"""Every op in plain NumPy: the statement of what the kernels compute, and their fallback."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from hpcdl.backends.base import (
    NORM_EPSILON,
    NORM_MOMENTUM,
    Activation,
    Array,
    Backend,
    Mirror,
    NormArrays,
    Shape,
    StepScalars,
)

ACTIVATE: dict[Activation, Callable[[Array], Array]] = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "leaky": lambda x: np.maximum(x, 0.1 * x),
    "tanh": np.tanh,
    "logistic": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),  # cannot overflow
}

# Each activation's derivative, from its output.
SLOPE: dict[Activation, Callable[[Array], Array]] = {
    "linear": lambda y: 1,
    "relu": lambda y: y > 0,
    "leaky": lambda y: np.where(y > 0, 1, 0.1),
    "tanh": lambda y: 1 - y * y,
    "logistic": lambda y: y * (1 - y),
}

CACHE_LINE = 64


def log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class ReferenceBackend(Backend):
    """Also runs in float64, for gradient checks."""

    device = "cpu"
    description = "NumPy"

    def __init__(self, dtype: DTypeLike = np.float32) -> None:
        super().__init__()
        self._dtype = dtype

    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> Array:
        # NumPy aligns to 16 bytes, which makes every AVX-512 access straddle two cache lines.
        dtype = np.dtype(dtype or self._dtype)
        memory = np.zeros(int(np.prod(shape)) * dtype.itemsize + CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % CACHE_LINE)

    def mirror(self, array: Array) -> Mirror:
        return Mirror(array)

    def copy(self, target: Array, source: Array) -> None:
        target[...] = source

    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        np.matmul(a.T if transpose_a else a, b.T if transpose_b else b, out=out)

    def bias_forward(self, y: Array, bias: Array, activation: Activation) -> None:
        y[...] = ACTIVATE[activation](y + bias)

    def bias_backward(
        self, delta: Array, y: Array, bias_gradient: Array, activation: Activation
    ) -> None:
        delta *= SLOPE[activation](y)
        bias_gradient[...] = delta.sum(axis=0)

    def batchnorm_forward(
        self, x: Array, y: Array, norm: NormArrays, activation: Activation, training: bool
    ) -> None:
        mean, variance, rows = norm.running_mean, norm.running_variance, len(x)
        if training:
            mean, variance = x.mean(axis=0, dtype=np.float64), x.var(axis=0, dtype=np.float64)
        if training and rows > 1:
            unbiased = variance * rows / (rows - 1)
            norm.running_mean[...] += NORM_MOMENTUM * (mean - norm.running_mean)
            norm.running_variance[...] += NORM_MOMENTUM * (unbiased - norm.running_variance)
        norm.mean[...] = mean
        norm.inverse_deviation[...] = 1 / np.sqrt(variance + NORM_EPSILON)
        gain = norm.scale * norm.inverse_deviation
        y[...] = ACTIVATE[activation]((x - norm.mean) * gain + norm.shift)

    def batchnorm_backward(
        self, delta: Array, x: Array, y: Array, norm: NormArrays, activation: Activation
    ) -> None:
        delta *= SLOPE[activation](y)
        normalised = (x - norm.mean) * norm.inverse_deviation
        norm.shift_gradient[...] = delta.sum(axis=0)
        norm.scale_gradient[...] = (delta * normalised).sum(axis=0)
        delta -= (norm.shift_gradient + normalised * norm.scale_gradient) / len(x)
        delta *= norm.scale * norm.inverse_deviation

    def cross_entropy(self, scores: Array, labels: Array, losses: Array, delta: Array) -> None:
        log_probabilities = log_softmax(scores)
        truth = np.arange(len(scores)), labels
        losses[...] = -log_probabilities[truth]
        delta[...] = np.exp(log_probabilities)
        delta[truth] -= 1
        delta /= len(scores)

    def squared_error(self, outputs: Array, targets: Array, losses: Array, delta: Array) -> None:
        error = outputs - targets
        losses[...] = (error * error).mean(axis=1)
        delta[...] = 2 * error / error.size

    def clamp(self, x: Array, limit: float) -> None:
        np.clip(x, -limit, limit, out=x)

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
    ) -> None:
        step = StepScalars(*scalars)
        gradients = step.gradient_scale * gradients + decay * parameters
        velocity[...] = momentum * velocity + gradients
        parameters -= step.rate * (gradients + momentum * velocity if nesterov else velocity)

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

    def elastic_move(self, moved: Array, other: Array, alpha: float) -> None:
        other -= moved
        other *= alpha
        moved += other

    def subtract(self, x: Array, amount: Array) -> None:
        x -= amount

    def all_finite(self, x: Array) -> bool:
        """Only back ends on the host have this op: the server checks pushes with it."""
        return bool(np.isfinite(x).all())
