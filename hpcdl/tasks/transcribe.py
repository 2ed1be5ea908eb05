"""A text per utterance, learnt by CTC."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

import numpy as np
from rapidfuzz.distance import Levenshtein

from hpcdl.data.batchers import Batch
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import Array, Backend, HostArray, Padding, Transcripts
from hpcdl.native.backends.reference.functions import log_softmax
from hpcdl.native.layers.base import Capacity, Pass
from hpcdl.tasks.base import Metrics, Targets, Task

EXAMPLES = 3
NEGLIGIBLE = 1e-6  # the beam search skips characters that are less likely than this


def frames_needed(text: str) -> int:
    """Counts a frame for each character, and one for the blank between repeated characters."""
    return max(1, len(text) + sum(a == b for a, b in pairwise(text)))


class Transcribe(Task):
    """Outputs are one matrix of scores per utterance. As in PyTorch, its loss is per character."""

    criteria: ClassVar = "cer", "wer", "loss"
    losses = ("ctc",)

    def __init__(self, alphabet: Sequence[str], beam: int = 1, longest_text: int = 1) -> None:
        self._alphabet, self._beam, self._longest_text = ["", *alphabet], beam, max(longest_text, 1)
        self._numbers = {character: number for number, character in enumerate(self._alphabet)}
        self.outputs = len(self._alphabet)

    def new_targets(self, ops: Backend, capacity: Capacity) -> Targets:
        self._workspace = ops.zeros((2 * capacity.rows * (2 * self._longest_text + 1),))
        labels = ops.zeros((capacity.lanes, self._longest_text), np.int32)
        return labels, ops.zeros((capacity.lanes,), np.int32), ops.zeros((capacity.lanes,))

    def encode(self, batch: Batch, targets: Sequence[HostArray]) -> None:
        labels, counts, weights = targets
        counts[...] = weights[...] = 0
        for lane, numbers in enumerate(map(self._labels_of, batch.texts)):
            labels[lane, : len(numbers)], counts[lane] = numbers, len(numbers)
            weights[lane] = 1 / (max(len(numbers), 1) * len(batch.texts))

    def loss(
        self, ops: Backend, outputs: Array, at: Pass, targets: Targets, losses: Array, delta: Array
    ) -> None:
        assert at.padding
        labels, counts, weights = targets
        transcripts = Transcripts(labels, counts)
        ops.ctc_loss(outputs, at.padding, transcripts, weights, losses, delta, self._workspace)

    def tally(self, outputs: Sequence[HostArray], labels: Sequence[str]) -> HostArray:
        """Returns seven sums over the utterances.

        They are the count; the count with a defined loss, and that loss; the edits and the length
        in characters; and the edits and the length in words.
        """
        total = np.zeros(7)
        for scores, truth, prediction in zip(outputs, labels, self.decode(outputs), strict=True):
            fits = len(scores) >= frames_needed("".join(c for c in truth if c in self._numbers))
            characters = Levenshtein.distance(truth, prediction), len(truth)
            words = Levenshtein.distance(truth.split(), prediction.split()), len(truth.split())
            total += 1, fits, self._loss_of(scores, truth) if fits else 0, *characters, *words
        return total

    def metrics(self, tally: HostArray, ranked: HostArray | None = None) -> Metrics:
        loss, cer, wer = (tally[[2, 3, 5]] / np.maximum(tally[[1, 4, 6]], 1)).tolist()
        return {"samples": int(tally[0]), "loss": loss, "cer": cer, "wer": wer}

    def decode(self, outputs: Sequence[HostArray]) -> HostArray:
        paths = (greedy(s) if self._beam == 1 else prefix_beam(s, self._beam) for s in outputs)
        texts = ("".join(self._alphabet[number] for number in path) for path in paths)
        return np.array([" ".join(text.split()) for text in texts], object)

    def probabilities(self, outputs: Sequence[HostArray]) -> HostArray:
        """Returns each decoded text's probability, summed over all the paths that spell it."""
        pairs = zip(outputs, self.decode(outputs), strict=True)
        losses = [self._loss_of(scores, text) * max(len(text), 1) for scores, text in pairs]
        return np.asarray(np.exp(-np.array(losses))[:, None])

    def examples(
        self, outputs: Sequence[HostArray], labels: Sequence[str]
    ) -> list[tuple[str, str]]:
        return list(zip(labels, self.decode(outputs[:EXAMPLES]), strict=False))

    def _labels_of(self, text: str) -> list[int]:
        """Characters that the training texts lacked are left out."""
        return [self._numbers[character] for character in text if character in self._numbers]

    def _loss_of(self, scores: HostArray, text: str) -> float:
        numbers, loss = self._labels_of(text), np.zeros(1, np.float32)
        labels = np.array([numbers or [0]], np.int32)
        host_backend().ctc_loss(
            scores,
            Padding(np.array([len(scores)], np.int32), len(scores)),
            Transcripts(labels, np.array([len(numbers)], np.int32)),
            np.array([1 / labels.size], np.float32),
            loss,
            np.empty_like(scores),
            np.empty(2 * len(scores) * (2 * labels.size + 1), np.float32),
        )
        return float(loss[0])


def greedy(scores: HostArray) -> tuple[int, ...]:
    best = scores.argmax(axis=1)
    return tuple(best[(best != 0) & (np.diff(best, prepend=0) != 0)].tolist())


def prefix_beam(scores: HostArray, width: int) -> tuple[int, ...]:
    """Returns the most likely labels that a beam search finds, summing each prefix's paths."""
    # For each prefix: the probability of its paths that end in a blank, and of those that do not.
    beam: dict[tuple[int, ...], list[float]] = {(): [1.0, 0.0]}
    for frame in np.exp(log_softmax(scores.astype(np.float64))):
        likely = [int(each) + 1 for each in np.flatnonzero(frame[1:] > NEGLIGIBLE)]
        probability = frame.tolist()
        grown: dict[tuple[int, ...], list[float]] = defaultdict(lambda: [0.0, 0.0])
        for prefix, (blank, spoken) in beam.items():
            grown[prefix][0] += (blank + spoken) * probability[0]
            if prefix:
                grown[prefix][1] += spoken * probability[prefix[-1]]
            for label in likely:
                before = blank if prefix[-1:] == (label,) else blank + spoken
                grown[(*prefix, label)][1] += before * probability[label]
        kept = heapq.nlargest(width, grown.items(), key=lambda item: sum(item[1]))
        top = sum(kept[0][1]) or 1.0  # rescaled at every frame, so that nothing underflows
        beam = {prefix: [blank / top, spoken / top] for prefix, (blank, spoken) in kept}
    return next(iter(beam))
