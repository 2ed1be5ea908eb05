"""Checks a tuned op against its plain form, the first time that the op meets a shape.

The check runs on a sample, so that a large batch costs no more than a small one. A sample reads the
first numbers of each array under a smaller shape. They need not be whole images or lanes of the
batch, since both forms of the op see the same numbers.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from hpcdl.native.backends.base import Array, Backend, HostArray, NormCall, Padding, Shape, Window
from hpcdl.native.backends.cuda.libraries import LibraryError
from hpcdl.native.backends.reference.functions import wide

MOST_VALUES = 1 << 20  # in a sample's largest array; for a convolution, the im2col matrix
MOST_SIDE = 512  # of a matrix in a product
MOST_LANES = 4


def difference(ours: Sequence[HostArray], true: Sequence[HostArray]) -> float:
    """Returns the largest difference, relative to the largest true value.

    For integers, it returns the share that differ.
    """
    first, second = (np.concatenate([wide(each).ravel() for each in side]) for side in (ours, true))
    if first.dtype.kind == "i":
        return float((first != second).mean())
    if (np.isfinite(first) != (finite := np.isfinite(second))).any():
        return np.inf
    first, second = first[finite], second[finite]
    return float(np.abs(first - second).max(initial=0) / np.abs(second).max(initial=1e-30))


class Forms(NamedTuple):
    """One call of an op, in both of its forms."""

    tuned: Callable[[], None]
    plain: Callable[[], None]
    # The arrays that the op changes and other ops read. Those in a group have a similar magnitude.
    outputs: Sequence[Sequence[Array | None]]


class FirstUse:
    def __init__(self, ops: Backend) -> None:
        self._ops = ops
        self._is_trusted: dict[Hashable, bool] = {}
        self._reported: set[str] = set()

    def run(
        self,
        name: str,
        shape: Hashable,
        whole: Forms,
        sample: Callable[[], Forms],
        tolerance: float,
    ) -> None:
        """Runs `whole` in its tuned form, unless that has failed on the sample of this shape."""
        if (name, shape) in self._is_trusted:
            return whole.tuned() if self._is_trusted[name, shape] else whole.plain()
        try:
            worst = self._compare(sample())
            problem = f"differs from the plain one by {worst:.1e}" if worst > tolerance else ""
            if not problem:
                whole.tuned()  # a library may accept the sample and reject the full size
        except LibraryError as error:
            problem = f"was refused ({error})"
        self._is_trusted[name, shape] = not problem
        if problem:
            whole.plain()
        if problem and name not in self._reported:
            self._reported.add(name)
            self._ops.notices.append(
                f"the tuned {name} {problem} for {shape}, so the slower plain one is used. "
                "Please send us what `hpcdl doctor --gpu` prints."
            )

    def _compare(self, forms: Forms) -> float:
        """Returns the largest difference between the forms, and leaves the outputs unchanged."""
        groups = [[self._ops.mirror(a) for a in group if a is not None] for group in forms.outputs]
        groups = list(filter(None, groups))
        before = [(mirror, mirror.read().copy()) for group in groups for mirror in group]

        def results(form: Callable[[], None]) -> list[list[HostArray]]:
            try:
                form()
                return [[mirror.read().copy() for mirror in group] for group in groups]
            finally:
                for mirror, values in before:
                    mirror.write(values)

        return max(map(difference, results(forms.tuned), results(forms.plain)))


def leading(array: Array, *shape: int) -> Array:
    """Returns the first numbers of `array` in that shape, or None if `array` is None."""
    return None if array is None else array.reshape(-1)[: math.prod(shape)].reshape(*shape)


def sample_shapes(shapes: list[Shape]) -> list[Shape]:
    """Shrinks the factors and the result of a matrix product."""
    return [tuple(min(side, MOST_SIDE) for side in shape) for shape in shapes]


def sample_window(w: Window, filters: int = 0) -> Window:
    """Shrinks the number of images, and then their size. Kernel, stride and padding stay."""
    while max(math.prod(w[:4]), w.windows * max(w.patch_size, filters)) > MOST_VALUES:
        if w.images > 2:
            w = w._replace(images=(w.images + 1) // 2)
            continue
        # How many windows can be dropped while the image is still as large as the kernel.
        down = min(w.out_height // 2, (w.height - w.kernel_height) // w.stride_y)
        across = min(w.out_width // 2, (w.width - w.kernel_width) // w.stride_x)
        if max(down, across) < 1:
            break
        if down >= across:
            w = w._replace(height=w.height - down * w.stride_y, out_height=w.out_height - down)
        else:
            w = w._replace(width=w.width - across * w.stride_x, out_width=w.out_width - across)
    return w


def sample_lanes(padding: Padding) -> Padding:
    return padding._replace(lengths=padding.lengths[:MOST_LANES])


def sample_norm(call: NormCall) -> NormCall:
    """Shrinks a batchnorm. Sequences keep all their steps, as their lengths are on the device."""
    if call.padding is None:
        w, padding = sample_window(call.window), None
    else:
        padding = sample_lanes(call.padding)
        images_per_lane = call.window.images // len(call.padding.lengths)
        w = call.window._replace(images=images_per_lane * len(padding.lengths))
    x = leading(call.x, w.images * w.height * w.width, w.channels)
    y, choices = (leading(each, w.windows, w.channels) for each in (call.y, call.choices))
    return call._replace(x=x, y=y, padding=padding, window=w, choices=choices)
