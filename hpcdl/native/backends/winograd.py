"""Decides when a convolution on the CPU uses kernels/cpu/winograd.c, and how to split it."""

import math
from typing import NamedTuple

from hpcdl.native.backends.base import Window

SIDE = 4  # the side of a tile of outputs, as in winograd.h
MULTIPLE = 16  # channels and filters must be multiples of this
# The cost of transforming one number, in multiplications. Weights are less often in the cache.
IMAGE_COST, WEIGHT_COST = 14, 28
TILES = 36  # tiles per piece; up to twice as many are done in one piece
# The space for the transformed weights. It is larger when the tiles are split, since the tiles are
# then transformed again for each piece of the weights.
WEIGHT_FLOATS, SHARED_WEIGHT_FLOATS = 1 << 19, 9 << 18


class Pieces(NamedTuple):
    tiles: int
    columns: int
    sizes: tuple[int, int, int]  # of the transformed inputs, weights and outputs


def speedup(w: Window, filters: int) -> float:
    """Estimates the speedup over a direct float32 convolution. It is 0 if Winograd cannot run."""
    kernel = w.kernel_height
    is_plain = kernel == w.kernel_width and kernel in (3, 5) and w.stride_y == w.stride_x == 1
    if not is_plain or w.channels % MULTIPLE or filters % MULTIPLE:
        return 0.0
    tiles, pairs = _tiles(w), w.channels * filters
    transforms = IMAGE_COST * tiles * (w.channels + filters) + WEIGHT_COST * pairs
    rows = _taps_inside(w.height, kernel, w.top, w.out_height)
    columns = _taps_inside(w.width, kernel, w.left, w.out_width)
    return w.images * rows * columns * pairs / (_points(w) * (tiles * pairs + transforms))


def backward_window(w: Window, filters: int) -> Window:
    """The input's gradient is a convolution of the output's gradient with the flipped kernel."""
    return w._replace(
        height=w.out_height,
        width=w.out_width,
        channels=filters,
        top=w.kernel_height - 1 - w.top,
        left=w.kernel_width - 1 - w.left,
        out_height=w.height,
        out_width=w.width,
    )


def pieces(w: Window, filters: int) -> Pieces:
    tiles, room = _tiles(w), WEIGHT_FLOATS
    if tiles > 2 * TILES:
        tiles, room = TILES, SHARED_WEIGHT_FLOATS
    columns = min(filters, max(room // (_points(w) * w.channels * 64), 1) * 64)

    def size(rows: int, columns: int) -> int:  # matches `point_step` in the kernel
        return _points(w) * (rows * math.ceil(columns / 64) * 64 + 16)

    sizes = size(tiles, w.channels), size(w.channels, columns), size(tiles, columns)
    return Pieces(tiles, columns, sizes)


def _points(w: Window) -> int:
    return (w.kernel_height + SIDE - 1) ** 2


def _tiles(w: Window) -> int:
    return w.images * math.ceil(w.out_height / SIDE) * math.ceil(w.out_width / SIDE)


def _taps_inside(side: int, kernel: int, front: int, outputs: int) -> int:
    """Counts the taps on one axis that meet the input. The direct convolution skips the rest."""
    return sum(max(min(outputs, side + front - k) - max(front - k, 0), 0) for k in range(kernel))
