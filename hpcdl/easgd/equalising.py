"""Makes a matrix's singular values equal, so that it changes in all directions alike.

Workers agree on a few directions, which dominate their mean change. Equalising shortens those, so
that the centre can take a longer step in the rest. The idea is from the IsoLoCo paper.

The matrix keeps its norm. The mean singular value would shorten a wide layer's step far more than
a narrow one's, so that no outer rate suited both.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from hpcdl.native.backends.base import NEWTON_SCHULZ, Array, Backend, HostArray, Mirror, Shape
from hpcdl.state import StateLayout

ITERATIONS = 3  # of Newton-Schulz; five, or an exact SVD, train no better


class Matrix(NamedTuple):
    """A tensor of a flat state, seen as its first axis by the rest."""

    start: int
    rows: int
    columns: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def flops(self) -> int:
        """Of equalising it."""
        side, length = sorted([self.rows, self.columns])
        return ITERATIONS * side * side * (3 * length + side)

    def view(self, flat: Array) -> Array:
        return flat[self.start : self.stop].reshape(self.rows, self.columns)


Equalise: TypeAlias = Callable[[HostArray, Iterable[Matrix]], None]  # in place


def matrix_sides(shape: Shape) -> tuple[int, int] | None:
    """Of a tensor that has more than one row and column. Axes of length 1 are ignored."""
    sides = [side for side in shape if side != 1]
    return (sides[0], math.prod(sides[1:])) if len(sides) > 1 and all(sides) else None


def matrices_of(layout: StateLayout, shard: StateLayout | None = None) -> tuple[Matrix, ...]:
    """The parameters that are matrices, or else the stretches that they have in a `shard`."""
    sides = {k: own for k in layout.parameters if (own := matrix_sides(layout.tensors[k][1]))}
    if shard:
        places = (shard.tensors[name] for name in sides)
        return tuple(Matrix(start, 1, math.prod(shape)) for start, shape in places)
    return tuple(Matrix(layout.tensors[name][0], *own) for name, own in sides.items())


def share_out(matrices: Sequence[Matrix], shares: int) -> list[list[Matrix]]:
    """Cuts them into at most so many stretches of about equal work."""
    total, done = sum(each.flops for each in matrices), 0
    stretches: dict[int, list[Matrix]] = {}
    for each in matrices:
        stretches.setdefault(shares * (2 * done + each.flops) // (2 * total), []).append(each)
        done += each.flops
    return list(stretches.values())


class _Room(NamedTuple):
    x: Array
    spare: Array
    gram: Array
    factor: Array
    x_mirror: Mirror
    gram_mirror: Mirror


class Equaliser:
    """Does the products on a back end's device, and keeps its memory for so many `shapes`."""

    def __init__(self, ops: Backend, shapes: int | None = None) -> None:
        self._ops, self._room = ops, lru_cache(shapes)(self._new_room)

    def __call__(self, change: HostArray, matrices: Iterable[Matrix]) -> None:
        for matrix in (each.view(change) for each in matrices):
            if largest := max(matrix.max(), -matrix.min()):  # squares of tiny values would vanish
                orthogonal = self._orthogonal(unit := matrix / largest)
                length = largest * (np.linalg.norm(unit) / np.linalg.norm(orthogonal))
                np.multiply(orthogonal, length, out=matrix)

    def _orthogonal(self, matrix: HostArray) -> HostArray:
        ops, is_tall = self._ops, matrix.shape[0] > matrix.shape[1]
        room = self._room(*matrix.shape)
        x, spare, gram, factor = room[:4]
        room.x_mirror.write(matrix)
        for iteration in range(ITERATIONS):
            ops.gram(x, gram, is_tall)
            # The Gram matrix's norm bounds the largest singular value, which must start below 1.
            bound = 1.0 if iteration else math.sqrt(np.linalg.norm(room.gram_mirror.read()))
            ops.gram(gram, factor)
            a, b, c = NEWTON_SCHULZ
            ops.matrix_quadratic(gram, factor, a / bound, b / bound**3, c / bound**5)
            ops.batched_matmul(*((x, factor) if is_tall else (factor, x)), spare)
            x, spare = spare, x
        if x is not room.x:
            ops.copy(room.x, x)
        result: HostArray = room.x_mirror.read()[0]
        return result

    def _new_room(self, rows: int, columns: int) -> _Room:
        ops, side = self._ops, min(rows, columns)
        x, spare = (ops.zeros((1, rows, columns)) for _ in range(2))
        gram, factor = (ops.zeros((1, side, side)) for _ in range(2))
        return _Room(x, spare, gram, factor, ops.mirror(x), ops.mirror(gram))
