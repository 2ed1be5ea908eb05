"""What a task is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeAlias

from hpcdl.backends.base import Array, Backend, HostArray

Metrics: TypeAlias = dict[str, Any]


class Task(ABC):
    """Loss, decoding and metrics for one kind of label.

    Metrics come from a tally: a float64 vector of counts and sums. The tallies of any parts of a
    dataset add up to the tally of the whole, so ranks can share the scoring.
    """

    # The metrics that can choose the best model, the default first: +1 if higher is better.
    criteria: ClassVar[dict[str, int]]
    outputs: int

    @abstractmethod
    def new_targets(self, ops: Backend, rows: int) -> Array:
        """An array for a batch's targets."""

    @abstractmethod
    def encode(self, labels: HostArray, out: HostArray) -> None:
        """Writes stored labels as the loss takes them."""

    @abstractmethod
    def loss(
        self, ops: Backend, outputs: Array, targets: Array, losses: Array, delta: Array
    ) -> None:
        """Each row's loss, and the gradient of their mean."""

    @abstractmethod
    def tally(self, outputs: HostArray, labels: HostArray) -> HostArray: ...

    @abstractmethod
    def metrics(self, tally: HostArray) -> Metrics: ...

    @abstractmethod
    def decode(self, outputs: HostArray) -> HostArray:
        """Predictions in the user's own labels or units."""
