"""Convolution and pooling in NumPy."""

from collections.abc import Iterator

import numpy as np

from hpcdl.native.backends.base import Array, Window
from hpcdl.native.backends.reference.functions import store, wide


def _canvas(w: Window, dtype: np.dtype[np.generic]) -> tuple[Array, Array]:
    """Returns a zero-padded array that every window fits in, and a view of the input's part."""
    height = max(w.top + w.height, (w.out_height - 1) * w.stride_y + w.kernel_height)
    width = max(w.left + w.width, (w.out_width - 1) * w.stride_x + w.kernel_width)
    canvas = np.zeros((w.images, height, width, w.channels), dtype)
    return canvas, canvas[:, w.top : w.top + w.height, w.left : w.left + w.width]


def _places(canvas: Array, w: Window) -> Iterator[Array]:
    """Yields a view of all windows' values, for each position in the window."""
    for y, x in np.ndindex(w.kernel_height, w.kernel_width):
        yield canvas[:, y :: w.stride_y, x :: w.stride_x][:, : w.out_height, : w.out_width]


def _unfold(x: Array, w: Window) -> Array:
    """Returns the im2col array, as [window][position][channel]."""
    x = wide(x)
    canvas, inside = _canvas(w, x.dtype)
    inside[...] = x.reshape(inside.shape)
    return np.stack(list(_places(canvas, w)), axis=3).reshape(w.windows, -1, w.channels)


def _fold(patches: Array, dx: Array, w: Window) -> None:
    canvas, inside = _canvas(w, patches.dtype)
    patches = patches.reshape(w.windows, -1, w.channels)
    for place, view in enumerate(_places(canvas, w)):
        view += patches[:, place].reshape(view.shape)
    store(dx, inside.reshape(dx.shape))


def conv_forward(x: Array, weight: Array, y: Array, window: Window) -> None:
    store(y, _unfold(x, window).reshape(len(y), -1) @ wide(weight).T)


def conv_backward(
    x: Array, weight: Array, dy: Array, dw: Array, dx: Array | None, window: Window
) -> None:
    np.matmul(wide(dy).T, _unfold(x, window).reshape(len(dy), -1), out=dw)
    if dx is not None:
        _fold(wide(dy) @ wide(weight), dx, window)


def pool_forward(x: Array, y: Array, choices: Array | None, window: Window) -> None:
    patches = _unfold(x, window)
    store(y, (patches.mean(axis=1) if choices is None else patches.max(axis=1)).reshape(y.shape))
    if choices is not None:
        choices[...] = patches.argmax(axis=1).reshape(choices.shape)


def pool_backward(dy: Array, dx: Array, choices: Array | None, window: Window) -> None:
    places = np.arange(window.kernel_height * window.kernel_width)[:, None]
    shares = np.full(places.shape, 1 / len(places))
    if choices is not None:
        shares = choices.reshape(window.windows, 1, -1) == places
    _fold(wide(dy).reshape(window.windows, 1, -1) * shares, dx, window)
