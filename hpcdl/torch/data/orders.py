"""Which samples of a map-style dataset make each batch: by hpcdl's shuffling, or a sampler's."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from hpcdl.data.plans import SamplePlan
from hpcdl.engine.protocol.messages import Lease
from hpcdl.errors import UserError
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.groups.splitting import Splitter, part_of
from hpcdl.torch.state.generators import Generators

T = TypeVar("T")
KEPT_EPOCHS = 2  # of a sampler, before its newest


class Key(NamedTuple):
    """One worker's part of a step, which has the batches `start` to `stop` of an epoch's plan."""

    epoch: int
    start: int
    stop: int
    part: int = 0
    parts: int = 1

    @classmethod
    def of(cls, lease: Lease, batch: int) -> Self:
        if lease.parts:
            return cls(lease.epoch, lease.start, lease.stop, lease.part, lease.parts)
        return cls(lease.epoch, batch, batch + 1)


class Request(NamedTuple):
    seed: int
    portions: list[Any]  # the samples of each
    counts: Sequence[bool] = ()  # for each portion: False if it only repeats another process's


def cut(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    """Into so many parts, or fewer if some would be empty."""
    ranges = (part_of(len(items), part, parts) for part in range(parts))
    return [items[each.start : each.stop] for each in ranges if each]


class BatchOrder(ABC):
    """A batch of the plan is trained in `portions`, one after the other.

    If it `is_total`, it is a whole step, for any number of workers.
    """

    def __init__(self, seed: int, portions: int, is_total: bool) -> None:
        self._seed, self._portions, self._is_total = seed, portions, is_total
        self.splitter: Splitter | None = None  # in a group, whose ranks split each batch

    def request(self, key: Key) -> Request:
        request = self._request(key)
        if not self.splitter:
            return request
        portions, counts = zip(*map(self.splitter.samples, request.portions), strict=True)
        both = [one and other for one, other in zip(counts, request.counts, strict=True)]
        return Request(request.seed ^ self.splitter.rank, list(portions), both)

    @abstractmethod
    def _request(self, key: Key) -> Request: ...

    @abstractmethod
    def span(self, epoch: int, batch: int) -> tuple[int, int]:
        """Where the span of this batch ends, and where its epoch does."""

    def after(self, key: Key, upcoming: tuple[int, int] | None, skipped: int = 0) -> Key:
        """What this worker most likely gets next, if others get `skipped` batches meanwhile."""
        epoch, start = key.epoch, key.stop + skipped
        if upcoming and start == self.span(epoch, key.start)[0]:
            epoch, start = upcoming
        while start >= (batches := self.span(epoch, 0)[1]):
            epoch, start = epoch + 1, start - batches
        stop = min(start + (1 if self._is_total else key.parts), self.span(epoch, start)[0])
        return key._replace(epoch=epoch, start=start, stop=stop)

    def _shared_out(self, key: Key, samples: Sequence[Any]) -> Request:
        own = part_of(len(samples), key.part, key.parts)
        portions = cut(samples[own.start : own.stop] or samples[:1], self._portions)
        return Request(self._seed_of(key), portions, [bool(own)] * len(portions))

    def _seed_of(self, key: Key) -> int:
        return zlib.crc32(f"{self._seed} {key.epoch} {key.start} {key.part}".encode())


class Order(BatchOrder):
    """Shuffled as the plan says."""

    def __init__(self, plan: SamplePlan, portions: int, is_total: bool = False) -> None:
        super().__init__(plan.seed, portions, is_total)
        self._plan = plan
        # The last batch borrows from the one before, as batchnorm fails on a lone sample.
        self._least = (
            plan.lanes // 2 if is_total else portions * min(plan.lanes // portions // 2, 2)
        )
        self._pool = lru_cache(maxsize=3)(self._shuffled)

    def _request(self, key: Key) -> Request:
        return self._shared_out(key, self._samples(key).tolist())

    def span(self, epoch: int, batch: int) -> tuple[int, int]:
        pool, batches = self._plan.pool_batches, self._plan.batches
        return min(batch - batch % pool + pool, batches), batches

    def _samples(self, key: Key) -> HostArray:
        plan, start, stop = self._plan, self._start(key.start), self._start(key.stop)
        pool, first = divmod(start, plan.pool_batches * plan.lanes)
        samples = self._pool(key.epoch, pool)[first : first + stop - start]
        if missing := stop - start - len(samples):  # it has borrowed from the pool before its own
            samples = np.append(samples, self._pool(key.epoch, pool + 1)[:missing])
        return samples

    def _start(self, batch: int) -> int:
        plan = self._plan
        is_last = 0 < batch == plan.batches - 1
        return min(batch * plan.lanes, plan.samples - self._least * is_last)

    def _shuffled(self, epoch: int, pool: int) -> HostArray:
        items = self._plan.items(*self._plan.pool_of(epoch, pool * self._plan.pool_batches))
        return np.asarray(items[self._plan.order(epoch, pool)])


class SamplerOrder(BatchOrder):
    """As a `DataLoader` would draw them in one process. Its batches are dealt out in turn.

    Args:
        count: The loader's batches in one of the plan's.
    """

    def __init__(
        self, loader: DataLoader[Any], seed: int, count: int, portions: int, is_total: bool
    ) -> None:
        super().__init__(seed, portions, is_total)
        self._count = count
        self._sampler: Any = (
            loader.batch_sampler if loader.batch_sampler is not None else loader.sampler
        )
        self._generators = Generators.of({"sampler": self._sampler})
        self._states = self._first_states = self._generators.states()
        inner = self._sampler.sampler if type(self._sampler) is BatchSampler else self._sampler
        is_stock = type(inner) in (RandomSampler, SequentialSampler)
        # Any other may carry something over from one epoch to the next, so none is left out.
        self._may_skip = is_stock and not getattr(inner, "generator", None)
        self._drawn: dict[int, list[Any]] = {}
        self._lengths: dict[int, int] = {}
        self.least_samples = 1  # for each worker, if an epoch's last batches are shared out anew
        self.fixed_batches: int | None = None  # of the plan, if each epoch must have as many

    def batches(self, epoch: int) -> int:
        """Of the plan."""
        return -(-(self._lengths.get(epoch) or len(self.epoch(epoch))) // self._count)

    def _request(self, key: Key) -> Request:
        if self.fixed_batches not in (None, count := self.batches(key.epoch)):
            raise UserError(
                f"the sampler gives {count} steps in epoch {key.epoch}, and {self.fixed_batches} "
                "in the first, but trainers and groups need the same number. Have it drop the "
                "extra ones."
            )
        step = self.epoch(key.epoch)[key.start * self._count : key.stop * self._count]
        # Any other sampler's batches may be put together with care, and so are never cut.
        is_short = (
            type(self._sampler) is BatchSampler and len(step) <= (key.parts - 1) * self._count
        )
        if self._is_total or (is_short and sum(map(len, step)) >= self.least_samples * key.parts):
            return self._shared_out(key, [index for batch in step for index in batch])
        own = step[key.part * self._count :][: self._count]
        return Request(self._seed_of(key), own or step[:1], [bool(own)] * (len(own) or 1))

    def span(self, epoch: int, batch: int) -> tuple[int, int]:
        return self.batches(epoch), self.batches(epoch)

    def epoch(self, epoch: int) -> list[Any]:
        """The indices of each of the loader's batches."""
        if epoch not in self._drawn:
            first = max(self._drawn, default=-1) + 1
            if first > epoch:  # a lease from long ago has been given again
                first, self._states, self._drawn = 0, self._first_states, {}
            for each in range(epoch if self._may_skip else first, epoch + 1):
                self._drawn = {k: v for k, v in self._drawn.items() if k >= each - KEPT_EPOCHS}
                self._drawn[each] = self._draw(each)
                self._lengths[each] = len(self._drawn[each])
        return self._drawn[epoch]

    def _draw(self, epoch: int) -> list[Any]:
        with self._generators.borrowed():
            self._generators.restore(self._states)
            Generators().seed(zlib.crc32(f"{self._seed} {epoch}".encode()))
            for each in self._sampler, getattr(self._sampler, "sampler", None):
                if hasattr(each, "set_epoch"):
                    each.set_epoch(epoch)  # type: ignore[union-attr]
            batches = [copy(batch) for batch in self._sampler]  # it may refill one list
            self._states = self._generators.states()
        return batches
