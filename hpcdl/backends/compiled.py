"""The ops that are one kernel, of the same name and parameters, in both C and CUDA."""

from abc import abstractmethod

from hpcdl.backends.base import ACTIVATIONS, Activation, Array, Backend

WARP = 32


class CompiledBackend(Backend):
    @abstractmethod
    def _launch(self, kernel: str, threads: int, *arguments: Array | float) -> None:
        """Queues a kernel. `threads` is how many a GPU needs for it."""

    def bias_forward(self, y: Array, bias: Array, activation: Activation) -> None:
        self._launch("bias_forward", y.size, y, bias, *y.shape, ACTIVATIONS.index(activation))

    def cross_entropy(self, scores: Array, labels: Array, losses: Array, delta: Array) -> None:
        threads = WARP * losses.size
        self._launch("cross_entropy", threads, scores, labels, losses, delta, *scores.shape)

    def squared_error(self, outputs: Array, targets: Array, losses: Array, delta: Array) -> None:
        threads = WARP * losses.size
        self._launch("squared_error", threads, outputs, targets, losses, delta, *outputs.shape)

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

    def subtract(self, x: Array, amount: Array) -> None:
        self._launch("subtract", x.size, x, amount, x.size)
