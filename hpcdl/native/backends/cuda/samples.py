"""Cuts an op down to a sample for its first-use check, so that a large batch costs no more.

A sample reads the leading numbers of each array under a smaller shape. They need not be whole
images or lanes of the batch, since both forms of the op see the same numbers.
"""

import math

from hpcdl.native.backends.base import Array, Padding, Shape, Window

MOST_VALUES = 1 << 20  # in a sample's largest array, which for a convolution is its im2col matrix
MOST_SIDE = 512  # of a matrix in a product
MOST_LANES = 4


def leading(array: Array, *shape: int) -> Array:
    """The first numbers of `array` in that shape, or None if it is None."""
    return None if array is None else array.reshape(-1)[: math.prod(shape)].reshape(*shape)


def sample_shapes(shapes: list[Shape]) -> list[Shape]:
    """For the factors and the result of a product."""
    return [tuple(min(side, MOST_SIDE) for side in shape) for shape in shapes]


def sample_window(w: Window, filters: int = 0) -> Window:
    """The same kernel, stride and padding over fewer images, and then over smaller ones."""
    while max(math.prod(w[:4]), w.windows * max(w.patch_size, filters)) > MOST_VALUES:
        if w.images > 2:
            w = w._replace(images=(w.images + 1) // 2)
            continue
        # Windows that can go while the image stays as large as the kernel.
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


def sample_batch(batch: tuple[Window, Padding | None]) -> tuple[Window, Padding | None]:
    """For a batchnorm. Sequences keep all their steps, as their lengths are on the device."""
    w, padding = batch
    if padding is None:
        return sample_window(w), None
    sample = sample_lanes(padding)
    return w._replace(images=w.images // len(padding.lengths) * len(sample.lengths)), sample
