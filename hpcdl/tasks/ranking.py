"""AUROC and average precision, from counts that merge exactly across ranks.

A ranking has one row for each distinct class, score and true label. The row holds a key that packs
those three, and a count. Scores are log-odds, rounded to `STEP` and clipped to `LIMIT`.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hpcdl.native.backends.base import HostArray

RANKED = "auroc", "average_precision"
STEP, LIMIT = 2.0**-16, 128
COLUMN_SHIFT = 26  # bits, for the score and the truth


def is_ranked(metric: str | None) -> bool:
    """Returns whether a metric needs a ranking, as "auroc" and "auroc:fraud" do."""
    return str(metric).partition(":")[0] in RANKED


def ranking(log_odds: HostArray, truth: HostArray, is_known: HostArray | bool = True) -> HostArray:
    """Builds a ranking from matrices with a column for each class."""
    levels = np.rint((np.nan_to_num(log_odds).clip(-LIMIT, LIMIT) + LIMIT) / STEP)
    keys = np.arange(truth.shape[1]) << COLUMN_SHIFT | levels.astype(np.int64) << 1 | truth
    known = keys[np.broadcast_to(is_known, keys.shape)]
    return np.column_stack(np.unique(known, return_counts=True))


def merged(rankings: Sequence[HostArray]) -> HostArray:
    keys, counts = np.concatenate(rankings).T
    distinct, places = np.unique(keys, return_inverse=True)
    return np.column_stack([distinct, np.bincount(places, counts).astype(np.int64)])


def areas(ranked: HostArray, columns: int) -> dict[str, HostArray]:
    """Returns both metrics for each column, or NaN if it lacks positives or negatives."""
    result = np.full((len(RANKED), columns), np.nan)
    bounds = np.searchsorted(ranked[:, 0], np.arange(columns + 1) << COLUMN_SHIFT)
    for column, (start, stop) in enumerate(pairwise(bounds)):
        keys, counts = ranked[start:stop][::-1].T
        ends = np.flatnonzero(np.diff(keys >> 1, append=-1))  # of each run of equal scores
        hits, false_alarms = (np.cumsum(counts * (keys & 1 == truth))[ends] for truth in (1, 0))
        if len(ends) and hits[-1] and false_alarms[-1]:
            recall, fallout = (
                np.append(0, hits / hits[-1]),
                np.append(0, false_alarms / false_alarms[-1]),
            )
            precision = hits / np.maximum(hits + false_alarms, 1)
            result[:, column] = np.trapezoid(recall, fallout), (np.diff(recall) * precision).sum()
    return dict(zip(RANKED, result, strict=True))
