"""Several labels at once, of which a sample or pixel may have any."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from hpcdl.native.backends.base import HostArray
from hpcdl.tasks.base import MOST_RANKED_COLUMNS, Metrics, ratio
from hpcdl.tasks.pointwise import Pointwise
from hpcdl.tasks.ranking import RANKED, areas, ranking


class Multilabel(Pointwise):
    """Outputs are log-odds, and a label is predicted where they are above 0."""

    criteria: ClassVar = "loss", "accuracy", "macro_f1", "dice", "iou", *RANKED
    detailed: ClassVar = "f1", *RANKED
    losses = ("binary",)

    def __init__(
        self, names: Sequence[str], outputs: int, positive_weights: Sequence[float] = ()
    ) -> None:
        self.names, self.outputs = names, outputs
        self.ranked_columns = outputs if len(names) == outputs <= MOST_RANKED_COLUMNS else 0
        weights = np.resize(positive_weights or [1.0], outputs)
        self._positives = np.where(weights > 0, weights, np.nan)  # 0 would make it a negative

    def write_targets(self, y: HostArray, out: HostArray) -> None:
        out[...] = np.where(y > 0, self._positives, y)

    def tally(self, outputs: HostArray, labels: HostArray) -> HostArray:
        """Returns the samples, the loss, and four counts for each label.

        They are the true positives, and the true, predicted and known labels.
        """
        known, truth = ~np.isnan(labels), labels == 1
        predictions = (outputs > 0) & known
        loss = np.logaddexp(0, np.where(truth, -outputs, outputs)[known], dtype=np.float64).sum()
        counts = map(self._by_name, (truth & predictions, truth, predictions, known))
        return np.concatenate(([known.any(axis=1).sum(), loss], *counts))

    def ranking(self, outputs: HostArray, labels: HostArray) -> HostArray:
        return ranking(outputs.astype(np.float64), labels == 1, ~np.isnan(labels))

    def metrics(self, tally: HostArray, ranked: HostArray | None = None) -> Metrics:
        hits, true, predicted, known = tally[2:].reshape(4, -1)
        either, both, count = (true + predicted).sum(), hits.sum(), max(known.sum(), 1)
        f1 = ratio(2 * hits, true + predicted)
        by_label = {} if ranked is None else areas(ranked, self.outputs)
        return {
            "samples": int(tally[0]),
            "loss": float(tally[1] / count),
            "accuracy": float(1 - (either - 2 * both) / count),
            **self._means({"macro_f1": f1}),
            **self._means({"dice": ratio(2 * both, either), "iou": ratio(both, either - both)}),
            **self._means(by_label),
            **self._details({"f1": f1} | by_label),
        }

    def probabilities(self, outputs: HostArray) -> HostArray:
        return np.asarray(np.exp(-np.logaddexp(0, -outputs, dtype=np.float64)))

    def decode(self, outputs: HostArray) -> HostArray:
        return (outputs > 0).astype(np.int8)
