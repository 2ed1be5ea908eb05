"""The base class of tasks."""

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
Targets: TypeAlias = Sequence[Array]

MOST_DETAILED, MOST_RANKED_COLUMNS = 100, 1000  # classes or targets
_DETAIL = re.compile(r"(f1|auroc|average_precision|dice|iou|mse|mae|r2):(.*)", re.DOTALL)


def as_detail(key: str) -> tuple[str, str] | None:
    """Splits a key such as "mae:price" into metric and name. Other keys give None."""
    return (found[1], found[2]) if (found := _DETAIL.fullmatch(key)) else None


class Task(ABC):
    """Loss, decoding and metrics for one kind of label.

    Metrics come from a tally: a float64 vector of counts and sums. The tallies of any parts of a
    dataset add up to the tally of the whole, so ranks can share the scoring.
    """

    criteria: ClassVar[tuple[str, ...]]  # metrics that can select the best model, the default first
    detailed: ClassVar[tuple[str, ...]] = ()  # also reported per name, as "mae:price"
    losses: tuple[str, ...]  # the default first
    outputs: int
    names: Sequence[str] = ()  # of its classes or targets
    ranked_columns = 0  # how many of a sample's scores go into a ranking
    loss_name, label_smoothing, huber_width = "", 0.0, 1.0  # in training; see `configure`

    def configure(self, settings: LossSettings) -> None:
        """Chooses the training loss. Refuses one that does not suit this task."""
        name, options = settings.name or self.losses[0], dict(settings.options or {})
        if name not in self.losses:
            raise SettingError(
                "loss.name",
                f"is {name!r}, which is not a loss for this dataset. {suggest(name, self.losses)}",
            )
        width = options.pop("delta", 1.0) if name == "huber" else 1.0
        if options or type(width) not in (int, float) or not 0 < width < 1e30:
            takes = "only a delta above 0" if name == "huber" else "none"
            raise SettingError(
                "loss.options", f"do not fit the loss {name!r}, which takes {takes}."
            )
        self.loss_name, self.huber_width = name, float(width)
        self.label_smoothing = settings.label_smoothing

    @property
    def _has_details(self) -> bool:
        return 1 < len(self.names) <= MOST_DETAILED

    def all_criteria(self) -> list[str]:
        names = self.names if self._has_details else ()
        return [*self.criteria, *(f"{each}:{name}" for each in self.detailed for name in names)]

    @abstractmethod
    def new_targets(self, ops: Backend, capacity: Capacity) -> Targets:
        """Allocates the arrays for a batch's targets. The last holds the weight of each loss."""

    @abstractmethod
    def encode(self, batch: Batch, targets: Sequence[HostArray]) -> None:
        """Writes a batch's labels to `targets`, with weights that make the summed loss a mean."""

    @abstractmethod
    def loss(
        self, ops: Backend, outputs: Array, at: Pass, targets: Targets, losses: Array, delta: Array
    ) -> None:
        """Fills the start of `losses`, and writes the gradient of their sum to `delta`."""

    @abstractmethod
    def tally(self, outputs: Any, labels: Any) -> HostArray: ...

    @abstractmethod
    def metrics(self, tally: HostArray, ranked: HostArray | None = None) -> Metrics: ...

    def ranking(self, outputs: Any, labels: Any) -> HostArray:
        """Returns the counts for AUROC and average precision.

        Only tasks with `ranked_columns` do.
        """
        raise NotImplementedError

    def total_metrics(self, tally: HostArray, rankings: Sequence[HostArray]) -> Metrics:
        return self.metrics(tally, merged(rankings) if rankings else None)

    def _means(self, by_name: Mapping[str, HostArray], only: int | None = None) -> Metrics:
        """Averages each metric over the names, or takes the one at `only`. NaN means undefined."""
        chosen = {k: v if only is None else v[only : only + 1] for k, v in by_name.items()}
        return {k: float(np.nanmean(v)) for k, v in chosen.items() if not np.isnan(v).all()}

    def _details(self, by_name: Mapping[str, HostArray]) -> Metrics:
        if not self._has_details:
            return {}
        return {
            f"{metric}:{name}": value
            for metric, values in by_name.items()
            for name, value in zip(self.names, values.tolist(), strict=True)
            if not math.isnan(value)
        }

    @abstractmethod
    def decode(self, outputs: Any) -> HostArray:
        """Returns predictions in the user's own labels or units."""

    def probabilities(self, outputs: Any) -> HostArray:
        """Returns a row for each prediction: a column per class, one for a text, or none."""
        return np.empty((len(outputs), 0))

    def brief(self, tally: HostArray) -> HostArray:
        """Returns the part of a tally that the scalar metrics need."""
        return tally

    def examples(self, outputs: Any, labels: Any) -> list[tuple[str, str]]:
        """Returns a few pairs of true and predicted texts, if the task has texts."""
        return []


def row_weights(batch: Batch) -> HostArray:
    """Returns each row's weight, which is 1 by default and 0 for padding."""
    weights = np.ones(len(batch.x), np.float32) if batch.weights is None else batch.weights
    if batch.lengths is None:
        return weights
    steps = np.arange(len(batch.x) // len(batch.lengths))
    return np.asarray(weights * (steps[:, None] < batch.lengths).ravel())


def ratio(top: HostArray, bottom: HostArray) -> HostArray:
    """Divides, and gives NaN where `bottom` is not positive."""
    return np.asarray(top / np.where(bottom > 0, bottom, np.nan))
