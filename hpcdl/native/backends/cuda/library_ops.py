"""The GPU's tuned ops that are NVIDIA's: products on cuBLAS, and convolutions on cuDNN."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

import numpy as np

from hpcdl.errors import UserError
from hpcdl.native.backends.base import BFLOAT16, Array, Shape, Window
from hpcdl.native.backends.cuda.comparison import FirstUse, Forms
from hpcdl.native.backends.cuda.cublas import Cublas
from hpcdl.native.backends.cuda.cudnn import Cudnn, Direction
from hpcdl.native.backends.cuda.plain import PlainOps
from hpcdl.native.backends.cuda.samples import leading, sample_shapes, sample_window

CUBLAS_WORKSPACE_BYTES = 32 << 20  # NVIDIA's advice for Hopper; older cards need less
CHANNEL_MULTIPLE = 8  # that tensor cores need
# Between two forms of an op, as shares of the largest value. A mistake shows as about 1.
TOLERANCE, ROUNDED_TOLERANCE = 2e-3, 5e-2

Size = TypeVar("Size")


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
        self._first_use = FirstUse(self)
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

    def _tuned(
        self,
        name: str,
        shape: Hashable,
        x: Array,
        forms: Callable[[Size], Forms],
        size: Size,
        sample: Callable[[Size], Size],
    ) -> None:
        """Runs `forms(size)`, once `forms(sample(size))` has been checked in the precision of x."""
        precision = "bfloat16" if x.dtype == BFLOAT16 else "TF32" if self.allows_tf32 else "float32"
        tolerance = TOLERANCE if precision == "float32" else ROUNDED_TOLERANCE
        self._first_use.run(
            f"{precision} {name}", shape, forms(size), lambda: forms(sample(size)), tolerance
        )

    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        self._product("matmul", super().matmul, (a, b, out), (transpose_a, transpose_b))

    def batched_matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        singly = super().batched_matmul
        if len(out) == 1:
            return singly(a, b, out, transpose_a, transpose_b)
        self._product("batched_matmul", singly, (a, b, out), (transpose_a, transpose_b))

    def _product(
        self,
        name: str,
        plain: Callable[..., None],
        arrays: tuple[Array, Array, Array],
        transposes: tuple[bool, bool],
    ) -> None:
        def forms(shapes: list[Shape]) -> Forms:
            a, b, out = (leading(x, *shape) for x, shape in zip(arrays, shapes, strict=True))
            tuned = partial(self._cublas.matmul, a, b, out, *transposes, self.allows_tf32)
            return Forms(tuned, partial(plain, a, b, out, *transposes), [[out]])

        a, b, out = arrays
        shape = a.shape, b.shape, out.dtype.itemsize, *transposes
        self._tuned(name, shape, a, forms, [a.shape, b.shape, out.shape], sample_shapes)

    def conv_forward(
        self, x: Array, weight: Array, y: Array, window: Window, workspace: Array
    ) -> None:
        plain, filters = super().conv_forward, len(weight)
        if not self._cudnn or not _for_cudnn(window):
            return plain(x, weight, y, window, workspace)

        def forms(w: Window) -> Forms:
            inputs, outputs = leading(x, *_shapes(w, filters)["x"]), leading(y, w.windows, filters)
            given = {"x": inputs, "w": weight}
            tuned = partial(self._convolve, w, given, [("Forward", "y", outputs)])
            return Forms(tuned, partial(plain, inputs, weight, outputs, w, workspace), [[outputs]])

        sample = partial(sample_window, filters=filters)
        self._tuned("conv_forward", (window, filters), x, forms, window, sample)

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
        plain, filters = super().conv_backward, len(weight)
        if not self._cudnn or not _for_cudnn(window):
            return plain(x, weight, dy, weight_gradient, dx, window, workspace)

        def forms(w: Window) -> Forms:
            inputs, at_inputs = (leading(each, *_shapes(w, filters)["x"]) for each in (x, dx))
            at_outputs = leading(dy, w.windows, filters)
            results: list[tuple[Direction, str, Array]] = [("BackwardFilter", "w", weight_gradient)]
            if dx is not None:
                results.append(("BackwardData", "x", at_inputs))
            return Forms(
                partial(self._convolve, w, {"x": inputs, "w": weight, "y": at_outputs}, results),
                partial(plain, inputs, weight, at_outputs, weight_gradient, at_inputs, w, None),
                [[weight_gradient], [at_inputs]],
            )

        sample = partial(sample_window, filters=filters)
        self._tuned("conv_backward", (window, filters, dx is not None), x, forms, window, sample)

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
            self._cudnn.convolve(direction, inputs | {role: out}, padded, self.allows_tf32)
            if not is_direct:
                self.copy(result, repadded(out, "result", theirs[role], ours[role]))
