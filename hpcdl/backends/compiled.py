"""The ops that are one kernel, of the same name and parameters, in both C and CUDA."""

from abc import abstractmethod

from hpcdl.backends.base import ACTIVATIONS, Activation, Array, Backend, Padding, Window

WARP = 32


def padding_arguments(rows: int, padding: Padding | None) -> tuple[Array | None, int, int]:
    """A kernel's `lengths`, `lanes` and `repeat` (see kernels/shared.h)."""
    if padding is None:
        return None, 0, 0
    lanes = len(padding.lengths)
    return padding.lengths, lanes, rows // (padding.steps * lanes)


class CompiledBackend(Backend):
    @abstractmethod
    def _launch(self, kernel: str, threads: int, *arguments: Array | float) -> None:
        """Queues a kernel. `threads` is how many a GPU needs for it."""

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
        self, scores: Array, labels: Array, weights: Array, losses: Array, delta: Array
    ) -> None:
        arrays = scores, labels, weights, losses, delta
        self._launch("cross_entropy", WARP * len(scores), *arrays, *scores.shape)

    def squared_error(
        self, outputs: Array, targets: Array, weights: Array, losses: Array, delta: Array
    ) -> None:
        arrays = outputs, targets, weights, losses, delta
        self._launch("squared_error", WARP * len(outputs), *arrays, *outputs.shape)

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
    ) -> None:
        arrays, count = (parameters, gradients, velocity, scalars), parameters.size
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
    ) -> None:
        arrays, count = (parameters, gradients, *moments, scalars), parameters.size
        rates = 1 - betas[0], 1 - betas[1]  # in float32, 1 - 0.999 would keep only four digits
        decays = (0.0, decay) if decoupled else (decay, 0.0)
        self._launch("adam_step", count, *arrays, count, *rates, epsilon, *decays)

    def elastic_move(self, moved: Array, other: Array, alpha: float) -> None:
        self._launch("elastic_move", moved.size, moved, other, moved.size, alpha)

    def add(self, x: Array, amount: Array, factor: float = 1.0) -> None:
        self._launch("add", x.size, x, amount, x.size, factor)
