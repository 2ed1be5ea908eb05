"""Decides when a CPU's convolution goes by kernels/cpu/winograd.c, and in which pieces."""

import math
from typing import NamedTuple

from hpcdl.native.backends.base import Window

SIDE = 4  # of a tile of outputs, as in winograd.h
MULTIPLE = 16  # of channels and filters
# What it costs to transform one number, in multiplications. Weights come from further away.
IMAGE_COST, WEIGHT_COST = 14, 28
TILES = 36  # at a time, unless all of them are no more than twice that
# The transformed weights' room. It is larger where the tiles take turns, as they are then
# transformed again for each piece of the weights.
WEIGHT_FLOATS, SHARED_WEIGHT_FLOATS = 1 << 19, 9 << 18


class Pieces(NamedTuple):
    tiles: int
    columns: int
    sizes: tuple[int, int, int]  # of the transformed inputs, weights and outputs


def speedup(w: Window, filters: int) -> float:
    """An estimate, against the direct convolution in float32. It is 0 where it does not apply."""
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
    """The input's gradient is a convolution of the output's, with the kernel turned round."""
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

    def size(rows: int, columns: int) -> int:  # as `point_step` has it
        return _points(w) * (rows * math.ceil(columns / 64) * 64 + 16)

    sizes = size(tiles, w.channels), size(w.channels, columns), size(tiles, columns)
    return Pieces(tiles, columns, sizes)


def _points(w: Window) -> int:
    return (w.kernel_height + SIDE - 1) ** 2


def _tiles(w: Window) -> int:
    return w.images * math.ceil(w.out_height / SIDE) * math.ceil(w.out_width / SIDE)


def _taps_inside(side: int, kernel: int, front: int, outputs: int) -> int:
    """Along one axis. The direct convolution skips the others, which meet only zeros."""
    return sum(max(min(outputs, side + front - k) - max(front - k, 0), 0) for k in range(kernel))
