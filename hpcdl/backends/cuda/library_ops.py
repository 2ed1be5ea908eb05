"""The GPU's tuned ops that are NVIDIA's: products on cuBLAS, and convolutions on cuDNN."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from hpcdl.backends.base import BFLOAT16, Array, Window
from hpcdl.backends.cuda.comparison import FirstUse
from hpcdl.backends.cuda.cublas import Cublas
from hpcdl.backends.cuda.cudnn import Cudnn, Direction
from hpcdl.backends.cuda.plain import PlainOps
from hpcdl.errors import UserError

CUBLAS_WORKSPACE_BYTES = 32 << 20  # NVIDIA's advice for Hopper; older cards need less
CHANNEL_MULTIPLE = 8  # that tensor cores need
# Between two forms of an op, as shares of the largest value. A mistake shows as about 1.
TOLERANCE, ROUNDED_TOLERANCE = 2e-3, 5e-2


def _for_cudnn(w: Window) -> Window | None:
    """With more channels, and with zeros at the far edges if it needs more there than in front."""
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


class LibraryOps(PlainOps):
    def _open_libraries(self) -> None:
        self._first_use, self._tf32 = FirstUse(self), False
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

    def allow_tf32(self) -> None:
        self._tf32 = True

    def _tuned(
        self,
        name: str,
        shape: Hashable,
        tuned: Callable[[], None],
        plain: Callable[[], None],
        x: Array,
        *outputs: Sequence[Array | None],
    ) -> None:
        precision = "bfloat16" if x.dtype == BFLOAT16 else "TF32" if self._tf32 else "float32"
        tolerance = TOLERANCE if precision == "float32" else ROUNDED_TOLERANCE
        self._first_use.run(f"{precision} {name}", shape, tuned, plain, outputs, tolerance)

    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        arguments = a, b, out, transpose_a, transpose_b
        tuned = partial(self._cublas.matmul, *arguments, self._tf32)
        shape = a.shape, b.shape, out.dtype.itemsize, transpose_a, transpose_b
        self._tuned("matmul", shape, tuned, partial(super().matmul, *arguments), a, [out])

    def batched_matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        arguments = a, b, out, transpose_a, transpose_b
        singly = partial(super().batched_matmul, *arguments)
        if len(out) == 1:
            return singly()
        tuned = partial(self._cublas.matmul, *arguments, self._tf32)
        shape = a.shape, b.shape, out.dtype.itemsize, transpose_a, transpose_b
        self._tuned("batched_matmul", shape, tuned, singly, a, [out])

    def conv_forward(
        self, x: Array, weight: Array, y: Array, window: Window, workspace: Array
    ) -> None:
        plain = partial(super().conv_forward, x, weight, y, window, workspace)
        if not self._cudnn or not _for_cudnn(window):
            return plain()
        tuned = partial(self._convolve, window, {"x": x, "w": weight}, [("Forward", "y", y)])
        self._tuned("conv_forward", (window, len(weight)), tuned, plain, x, [y])

    def conv_backward(
        self,
        x: Array,
        weight: Array,
        dy: Array,
        weight_gradient: Array,
        dx: Array | None,
        window: Window,
        workspace: Array,
    ) -> None:
        plain = partial(super().conv_backward, x, weight, dy, weight_gradient, dx, window, None)
        if not self._cudnn or not _for_cudnn(window):
            return plain()
        results: list[tuple[Direction, str, Array]] = [("BackwardFilter", "w", weight_gradient)]
        if dx is not None:
            results.append(("BackwardData", "x", dx))
        tuned = partial(self._convolve, window, {"x": x, "w": weight, "y": dy}, results)
        shape = window, len(weight), dx is not None
        self._tuned("conv_backward", shape, tuned, plain, x, [weight_gradient], [dx])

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
            self._cudnn.convolve(direction, inputs | {role: out}, padded, self._tf32)
            if not is_direct:
                self.copy(result, repadded(out, "result", theirs[role], ours[role]))
