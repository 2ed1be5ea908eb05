"""A worker's batches for a lease, step by step."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from hpcdl.data.batchers import Batch
from hpcdl.engine.job import Job
from hpcdl.engine.protocol.messages import Lease
from hpcdl.engine.protocol.worker import Step


class Work(NamedTuple):
    """One optimiser step."""

    batches: list[Batch]
    rate: float
    data_seconds: float

    def shares(self) -> list[float]:
        """Of each batch in the step's gradient."""
        total = sum(each.samples for each in self.batches)
        return [each.samples / total for each in self.batches]

    def records(self) -> list[Step]:
        """One for each batch, whose loss is yet to come."""
        seconds = self.data_seconds / len(self.batches)
        return [Step(each.samples, None, self.rate, seconds) for each in self.batches]


class Feed:
    def __init__(self, job: Job, cleanup: ExitStack, gathers: bool = True) -> None:
        self.batcher = job.open_batcher(cleanup, gathers)
        self._steps, self._rate = job.steps(), job.learning_rates()

    def work(self, lease: Lease) -> Iterator[Work]:
        for step in range(lease.start, lease.stop):
            asked, indices = time.perf_counter(), self._steps.batches(lease.epoch, step)
            batches = [self.batcher.batch(lease.epoch, index) for index in indices]
            yield Work(batches, self._rate(lease.progress_at(step)), time.perf_counter() - asked)

    def read_ahead(self, lease: Lease) -> None:
        """Starts to read the pool of the lease after it."""
        if upcoming := lease.upcoming:
            self.batcher.prefetch(upcoming[0], self._steps.batches(*upcoming).start)
