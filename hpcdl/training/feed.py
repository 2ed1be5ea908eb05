"""A worker's batches of an hpcdl dataset, and the base of the learners that hpcdl's loop trains."""

from abc import ABC, abstractmethod
from contextlib import ExitStack, closing

from msgspec.structs import replace as changed

from hpcdl.data.batchers import BATCHERS, Batch
from hpcdl.engine.job import Job
from hpcdl.engine.protocol.messages import Lease
from hpcdl.engine.protocol.worker import Step
from hpcdl.native.optimizer import rate_factor


class Feed:
    def __init__(self, job: Job, cleanup: ExitStack, gathers: bool = True) -> None:
        """Unless it `gathers`, a batch only says which rows the device must gather."""
        config, dataset = job.config, cleanup.enter_context(job.train.open(job.spec.schema))
        kind, scaling = BATCHERS[config.batch.batcher], job.spec.input_scaling
        batcher = kind(dataset, job.plan(), scaling, config.augment, gathers)
        self.batcher, self._steps = cleanup.enter_context(closing(batcher)), job.steps()

    def batches(self, lease: Lease, step: int) -> list[Batch]:
        """Of a shared step, this worker's part."""
        indices = self.indices(lease, step)
        if lease.parts:
            first, stop = (
                -(-len(indices) * n // lease.parts) for n in (lease.part, lease.part + 1)
            )
            indices = indices[first:stop]
        batches = [self.batcher.batch(lease.epoch, index) for index in indices]
        self.read_ahead(lease, step)
        return batches

    def indices(self, lease: Lease, step: int) -> range:
        """The batches of a step, whoever trains on them."""
        last = lease.stop - 1 if lease.parts else step
        first, last_batches = (self._steps.batches(lease.epoch, each) for each in (step, last))
        return range(first.start, last_batches.stop)

    def read_ahead(self, lease: Lease, step: int) -> None:
        """At a lease's last step, starts to read the pool of the next lease."""
        if lease.upcoming and step == lease.start + lease.count - 1:
            self.batcher.prefetch(lease.upcoming[0], self._steps.batches(*lease.upcoming).start)


class ConfigLearner(ABC):
    """Takes each step itself, with the config's optimiser and schedule."""

    _feed: Feed  # a tester has none

    def __init__(self, job: Job) -> None:
        scaled = job.scaled_settings()
        self._peak, self._schedule = scaled.lr, changed(job.config.schedule, warmup=scaled.warmup)

    def batches(self, lease: Lease, step: int) -> list[Batch]:
        return self._feed.batches(lease, step)

    def cut_step_short(self) -> bool:
        return False

    @abstractmethod
    def train(self, step: Step) -> None:
        """Forward, backward and update. On a GPU it may only queue them."""

    def _rate(self, step: Step) -> float:
        return self._peak * rate_factor(self._schedule, step.progress)


def shares(batches: list[Batch]) -> list[float]:
    """The weight of each batch in its step's gradient."""
    total = sum(each.samples for each in batches)
    return [each.samples / total for each in batches]
