"""What a task is."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from hpcdl.config import LossSettings, SettingError
from hpcdl.data.batchers import Batch
from hpcdl.errors import suggest
from hpcdl.native.backends.base import Array, Backend, HostArray
from hpcdl.native.layers.base import Capacity, Pass
from hpcdl.tasks.ranking import merged

Metrics: TypeAlias = dict[str, Any]

MOST_DETAILED, MOST_RANKED_COLUMNS = 100, 1000  # classes or targets
_DETAIL = re.compile(r"(f1|auroc|average_precision|dice|iou|mse|mae|r2):(.*)", re.DOTALL)


def as_detail(key: str) -> tuple[str, str] | None:
    """The metric and the name, if it is of one class or target."""
    return (found[1], found[2]) if (found := _DETAIL.fullmatch(key)) else None


class Task(ABC):
    """Loss, decoding and metrics for one kind of label.

    Metrics come from a tally: a float64 vector of counts and sums. The tallies of any parts of a
    dataset add up to the tally of the whole, so ranks can share the scoring.
    """

    criteria: ClassVar[tuple[str, ...]]  # that can choose the best model, the default first
    detailed: ClassVar[tuple[str, ...]] = ()  # those given for each of `names` too, as "mae:price"
    losses: tuple[str, ...]  # the default first
    outputs: int
    names: Sequence[str] = ()  # of its classes or targets
    ranked_columns = 0  # of each sample's scores, in a ranking
    loss_name, label_smoothing, huber_width = "", 0.0, 1.0  # in training; see `configure`

    def configure(self, settings: LossSettings) -> None:
        """Chooses the training loss. Refuses one that does not suit this task."""
        name, options = settings.name or self.losses[0], dict(settings.options or {})
        if name not in self.losses:
            raise SettingError(
                "loss.name",
                f"is {name!r}, which is no loss for this dataset. {suggest(name, self.losses)}",
            )
        width = options.pop("delta", 1.0) if name == "huber" else 1.0
        if options or type(width) not in (int, float) or not 0 < width < 1e30:
            takes = "only a delta above 0" if name == "huber" else "none"
            raise SettingError(
                "loss.options", f"do not fit the loss {name!r}, which takes {takes}."
            )
        self.loss_name, self.huber_width = name, float(width)
        self.label_smoothing = settings.label_smoothing

    def all_criteria(self) -> list[str]:
        names = self.names if 1 < len(self.names) <= MOST_DETAILED else ()
        return [*self.criteria, *(f"{each}:{name}" for each in self.detailed for name in names)]

    @abstractmethod
    def new_targets(self, ops: Backend, capacity: Capacity) -> tuple[Array, ...]:
        """Arrays for a batch's targets. The last holds the weight of each of its losses."""

    @abstractmethod
    def encode(self, batch: Batch, targets: Sequence[HostArray]) -> None:
        """Writes a batch's labels as `loss` takes them. The weights make its losses a mean."""

    @abstractmethod
    def loss(
        self,
        ops: Backend,
        outputs: Array,
        at: Pass,
        targets: Sequence[Array],
        losses: Array,
        delta: Array,
    ) -> None:
        """Fills the leading `losses`, and the gradient of their sum."""

    @abstractmethod
    def tally(self, outputs: Any, labels: Any) -> HostArray: ...

    @abstractmethod
    def metrics(self, tally: HostArray, ranked: HostArray | None = None) -> Metrics: ...

    def ranking(self, outputs: Any, labels: Any) -> HostArray:
        """What AUROC and average precision need, if it has `ranked_columns`."""
        raise NotImplementedError

    def total_metrics(self, tally: HostArray, rankings: Sequence[HostArray]) -> Metrics:
        return self.metrics(tally, merged(rankings) if rankings else None)

    def _means(self, by_name: Mapping[str, HostArray], only: int | None = None) -> Metrics:
        """Over the names, or of `only` one. NaN is where a metric is not defined."""
        chosen = {k: v if only is None else v[only : only + 1] for k, v in by_name.items()}
        return {k: float(np.nanmean(v)) for k, v in chosen.items() if not np.isnan(v).all()}

    def _details(self, by_name: Mapping[str, HostArray]) -> Metrics:
        return {
            f"{metric}:{name}": value
            for metric, values in (by_name.items() if 1 < len(self.names) <= MOST_DETAILED else ())
            for name, value in zip(self.names, values.tolist(), strict=True)
            if not math.isnan(value)
        }

    @abstractmethod
    def decode(self, outputs: Any) -> HostArray:
        """Predictions in the user's own labels or units."""

    def probabilities(self, outputs: Any) -> HostArray:
        """One row for each prediction: of each class, or of the decoded text, or else empty."""
        return np.empty((len(outputs), 0))

    def brief(self, tally: HostArray) -> HostArray:
        """As much of a tally as the rates need."""
        return tally

    def examples(self, outputs: Any, labels: Any) -> list[tuple[str, str]]:
        """A few truths beside their predictions, where those are worth reading."""
        return []


def row_weights(batch: Batch) -> HostArray:
    """Each row's own, or 1. Padding has 0."""
    weights = np.ones(len(batch.x), np.float32) if batch.weights is None else batch.weights
    if batch.lengths is None:
        return weights
    steps = np.arange(len(batch.x) // len(batch.lengths))
    return np.asarray(weights * (steps[:, None] < batch.lengths).ravel())


def ratio(top: HostArray, bottom: HostArray) -> HostArray:
    """NaN where there is nothing to divide by."""
    return np.asarray(top / np.where(bottom > 0, bottom, np.nan))
