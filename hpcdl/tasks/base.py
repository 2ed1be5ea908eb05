"""What a task is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from hpcdl.backends.base import Array, Backend, HostArray
from hpcdl.data.batchers import Batch
from hpcdl.nn.layers.base import Capacity, Pass

Metrics: TypeAlias = dict[str, Any]


class Task(ABC):
    """Loss, decoding and metrics for one kind of label.

    Metrics come from a tally: a float64 vector of counts and sums. The tallies of any parts of a
    dataset add up to the tally of the whole, so ranks can share the scoring.
    """

    # The metrics that can choose the best model, the default first: +1 if higher is better.
    criteria: ClassVar[dict[str, int]]
    loss_name: ClassVar[str]
    outputs: int
    label_smoothing = 0.0  # in the training loss of classes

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
    def metrics(self, tally: HostArray) -> Metrics: ...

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


def real_rows(batch: Batch) -> HostArray:
    """For each of the batch's rows, whether it is not padding."""
    if batch.lengths is None:
        return np.full(len(batch.x), True)
    steps = np.arange(len(batch.x) // len(batch.lengths))
    return np.asarray(steps[:, None] < batch.lengths).ravel()
