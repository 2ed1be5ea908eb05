"""From CTC's scores for each frame to a sequence of classes. Class 0 is the blank."""

import heapq
from collections import defaultdict

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.backends.reference.functions import log_softmax

NEGLIGIBLE = 1e-6  # a class less likely than this in a frame extends no prefix


def greedy(scores: HostArray) -> tuple[int, ...]:
    best = scores.argmax(axis=1)
    return tuple(best[(best != 0) & (np.diff(best, prepend=0) != 0)].tolist())


def prefix_beam(scores: HostArray, width: int) -> tuple[int, ...]:
    """The likeliest labelling that a beam finds, summing over the paths that spell each prefix."""
    # For each prefix: the probability of its paths that end in a blank, and of those that do not.
    beam: dict[tuple[int, ...], list[float]] = {(): [1.0, 0.0]}
    for frame in np.exp(log_softmax(scores.astype(np.float64))):
        likely = [int(each) + 1 for each in np.flatnonzero(frame[1:] > NEGLIGIBLE)]
        chance = frame.tolist()
        grown: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [0.0, 0.0])
        for prefix, (blank, spoken) in beam.items():
            grown[prefix][0] += (blank + spoken) * chance[0]
            if prefix:
                grown[prefix][1] += spoken * chance[prefix[-1]]
            for label in likely:
                before = blank if prefix[-1:] == (label,) else blank + spoken
                grown[(*prefix, label)][1] += before * chance[label]
        kept = heapq.nlargest(width, grown.items(), key=lambda item: sum(item[1]))
        top = sum(kept[0][1]) or 1.0  # rescaled at every frame, so that nothing underflows
        beam = {prefix: [blank / top, spoken / top] for prefix, (blank, spoken) in kept}
    return next(iter(beam))
