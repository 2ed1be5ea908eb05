"""Gathering, normalising and augmenting a batch in NumPy."""

import numpy as np

from hpcdl.native.backends.base import Array, Pick
from hpcdl.native.backends.reference.functions import store


def gather(pool: Array, picks: Array, mean: Array, deviation: Array, clip: float, x: Array) -> None:
    source, scaling, neighbour, delay = picks.T[: Pick.DOWN]
    rows = pool[source].reshape(len(x), -1).astype(np.float32)
    for row in np.flatnonzero(delay):
        pair = [pool[neighbour[row]].ravel(), rows[row]][:: np.sign(delay[row])]
        rows[row] = np.concatenate(pair)[-delay[row] % rows.shape[1] :][: rows.shape[1]]
    rows = rows.reshape(len(x), -1, mean.shape[1])
    rows = (rows - mean[scaling, None]) / deviation[scaling, None]
    store(x, (rows.clip(-clip, clip) if clip else rows).reshape(x.shape))
    for row in np.flatnonzero(picks[:, Pick.DOWN : Pick.CUT_TOP].any(axis=1)):
        move_image(x[row], *picks[row, Pick.DOWN : Pick.CUT_TOP])
    for row in np.flatnonzero(picks[:, Pick.CUT_SIDE]):
        top, left, side = picks[row, Pick.CUT_TOP :]
        x[row, max(top, 0) : max(top + side, 0), max(left, 0) : max(left + side, 0)] = 0
    x[source < 0] = 0


def move_image(image: Array, down: int, right: int, flip: int, fill: float = 0) -> None:
    original = (image[:, ::-1] if flip else image).copy()
    target, source = zip(*map(_overlap, (down, right), image.shape), strict=True)
    image[...] = fill
    image[target] = original[source]


def _overlap(shift: int, size: int) -> tuple[slice, slice]:
    kept = max(size - abs(shift), 0)
    front, back = slice(0, kept), slice(size - kept, size)
    return (back, front) if shift > 0 else (front, back)
