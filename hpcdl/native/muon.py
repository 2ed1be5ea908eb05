"""Muon: momentum that is made nearly orthogonal, so that a matrix learns in all its directions.

The arithmetic is that of torch.optim.Muon with "match_rms_adamw", so AdamW's rates suit it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hpcdl.native.backends.base import NEWTON_SCHULZ, Array, Backend, Shape

NEWTON_SCHULZ_STEPS = 5


def muon_gain(rows: int, columns: int) -> float:
    """Returns the factor that scales an orthogonal matrix to the size of a typical AdamW step."""
    return 0.2 * math.sqrt(max(rows, columns))


def hidden_matrices(parameters: Mapping[str, Shape]) -> list[str]:
    """Returns the names of Muon's weights: all matrices and filters except the output layer's."""
    weights = {k: v for k, v in parameters.items() if "weight" in k.split(".")[-1] and v[1:]}
    return [k for k, v in list(weights.items())[:-1] if 1 < v[0] < math.prod(v)]


class _Batch(NamedTuple):
    """Matrices of one shape."""

    starts: Array
    directions: Array
    spare: Array
    gram: Array
    factor: Array


class Muon:
    """Trains `matrices` in a flat buffer, each given by its offset and shape. A filter is a row."""

    def __init__(
        self, ops: Backend, matrices: Iterable[tuple[int, Shape]], dtype: DTypeLike | None
    ) -> None:
        by_shape = defaultdict(list)
        for start, shape in matrices:
            by_shape[shape[0], math.prod(shape[1:])].append(start)
        shapes = [(len(starts), *shape) for shape, starts in by_shape.items()]
        squares = [(count, min(sides), min(sides)) for count, *sides in shapes]
        # The batches run one after another, so they share their working memory.
        views = []
        for kind in shapes, shapes, squares, squares:
            memory = ops.zeros((max(map(math.prod, kind), default=0),), dtype)
            views.append([memory[: math.prod(shape)].reshape(*shape) for shape in kind])
        self._ops, self._batches = ops, []
        for starts, *arrays in zip(by_shape.values(), *views, strict=True):
            self._batches.append(_Batch(ops.zeros((len(starts),), np.int64), *arrays))
            ops.mirror(self._batches[-1].starts).write(np.array(starts))

    def step(
        self,
        parameters: Array,
        gradients: Array,
        velocity: Array,
        scalars: Array,
        momentum: float,
        decay: float,
        rounded: Array | None,
    ) -> None:
        ops = self._ops
        for batch in self._batches:
            ops.muon_direction(gradients, velocity, scalars, *batch[:2], momentum)
            directions, gain = self._orthogonal(batch), muon_gain(*batch.directions.shape[1:])
            ops.muon_update(parameters, scalars, batch.starts, directions, gain, decay, rounded)

    def _orthogonal(self, batch: _Batch) -> Array:
        """Repeats x = (a + b G + c G G) x, where G is the smaller of x's two Gram matrices."""
        ops, (_, x, spare, gram, factor) = self._ops, batch
        is_tall = x.shape[1] > x.shape[2]
        for _ in range(NEWTON_SCHULZ_STEPS):
            ops.gram(x, gram, is_tall)
            ops.gram(gram, factor)
            ops.matrix_quadratic(gram, factor, *NEWTON_SCHULZ)
            ops.batched_matmul(*((x, factor) if is_tall else (factor, x)), spare)
            x, spare = spare, x
        return x
