"""The ops whose C and CUDA kernels have the same name and parameters."""

from abc import abstractmethod

import numpy as np

from hpcdl.native.backends.base import (
    ACTIVATIONS,
    BFLOAT16,
    POINTWISE_LOSSES,
    Activation,
    Array,
    Backend,
    Padding,
    Window,
)

WARP = 32


def padding_arguments(rows: int, padding: Padding | None) -> tuple[Array | None, int, int]:
    """Returns a kernel's `lengths`, `lanes` and `repeat` (see kernels/shared.h)."""
    if padding is None:
        return None, 0, 0
    lanes = len(padding.lengths)
    return padding.lengths, lanes, rows // (padding.steps * lanes)


class CompiledBackend(Backend):
    @abstractmethod
    def _launch(self, kernel: str, threads: int, *arguments: Array | float) -> None:
        """Queues a kernel. `threads` is how many a GPU needs for it."""

    @abstractmethod
    def _copy_bytes(self, target: Array, source: Array) -> None: ...

    def copy(self, target: Array, source: Array) -> None:
        if (target.dtype == BFLOAT16) == (source.dtype == BFLOAT16):
            self._copy_bytes(target, source)
        elif target.size != source.size:
            raise ValueError(f"cannot copy {source.shape} to {target.shape}")
        else:
            kernel = "narrow" if target.dtype == BFLOAT16 else "widen"
            self._launch(kernel, source.size, source, target, source.size)

    def gather(
        self, pool: Array, picks: Array, mean: Array, deviation: Array, clip: float, x: Array
    ) -> None:
        stored = (pool, None) if pool.dtype == np.uint8 else (None, pool)
        rows, height, width = (*x.shape, 1, 1)[:3]
        sizes = rows, height, width, x.size // (rows * height * width), mean.shape[1]
        self._launch("gather", x.size, *stored, picks, mean, deviation, x, *sizes, clip)

    def bias_forward(self, y: Array, bias: Array, activation: Activation) -> None:
        self._launch("bias_forward", y.size, y, bias, *y.shape, ACTIVATIONS.index(activation))

    def pool_forward(self, x: Array, y: Array, choices: Array | None, window: Window) -> None:
        self._launch("pool_forward", y.size, x, y, choices, window)

    def pool_backward(self, dy: Array, dx: Array, choices: Array | None, window: Window) -> None:
        self._launch("pool_backward", dx.size, dy, dx, choices, window)

    def dropout(self, x: Array, y: Array, key: Array, salt: int, rate: float) -> None:
        self._launch("dropout", x.size, x, y, key, x.size, salt, rate)

    def clear_padding(self, x: Array, padding: Padding) -> None:
        (lengths, steps), lanes = padding, len(padding.lengths)
        self._launch("clear_padding", x.size, x, lengths, steps, lanes, x.size // (steps * lanes))

    def shorten(self, lengths: Array, shortened: Array, added: int, stride: int) -> None:
        self._launch("shorten", len(lengths), lengths, shortened, len(lengths), added, stride)

    def cross_entropy(
        self,
        scores: Array,
        labels: Array,
        weights: Array,
        losses: Array,
        delta: Array,
        smoothing: float = 0.0,
    ) -> None:
        arrays = scores, labels, weights, losses, delta
        self._launch("cross_entropy", WARP * len(scores), *arrays, *scores.shape, smoothing)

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
        arrays, how = (outputs, targets, weights, losses, delta), POINTWISE_LOSSES.index(kind)
        self._launch("pointwise_loss", WARP * len(outputs), *arrays, *outputs.shape, how, width)

    def clamp(self, x: Array, limit: float) -> None:
        self._launch("clamp", x.size, x, x.size, limit)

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
        arrays, count = (parameters, gradients, velocity, scalars, rounded), parameters.size
        self._launch("sgd_step", count, *arrays, count, momentum, nesterov, decay)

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
        arrays, count = (parameters, gradients, *moments, scalars, rounded), parameters.size
        rates = 1 - betas[0], 1 - betas[1]  # in float32, 1 - 0.999 would keep only four digits
        decays = (0.0, decay) if decoupled else (decay, 0.0)
        self._launch("adam_step", count, *arrays, count, *rates, epsilon, *decays)

    def matrix_quadratic(self, x: Array, squares: Array, a: float, b: float, c: float) -> None:
        self._launch("matrix_quadratic", x.size, x, squares, *x.shape[:2], a, b, c)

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
        arrays, count = (parameters, scalars, starts, directions, rounded), len(starts)
        sizes = count, directions.size // count
        self._launch("muon_update", directions.size, *arrays, *sizes, gain, decay)

    def elastic_move(self, moved: Array, other: Array, alpha: float) -> None:
        self._launch("elastic_move", moved.size, moved, other, moved.size, alpha)

    def add(self, x: Array, amount: Array, factor: float = 1.0) -> None:
        self._launch("add", x.size, x, amount, x.size, factor)
