"""One `Source` for each kind of data that `elastic` takes."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import ExitStack, suppress
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    default_collate,
    default_convert,
)
from xxhash import xxh3_64_intdigest

from hpcdl.checkpoint.fingerprint import Fingerprint
from hpcdl.config import Config
from hpcdl.data.dataset import Dataset
from hpcdl.data.plans import CountedPlan, SamplePlan, Spans
from hpcdl.engine.job import ENDLESS, Job, Part
from hpcdl.engine.protocol.messages import Lease
from hpcdl.errors import UserError
from hpcdl.torch.batches import Portion, as_tensors, in_portions
from hpcdl.torch.data.loader import Prefetcher, Reader
from hpcdl.torch.data.orders import BatchOrder, Key, Order, SamplerOrder, cut
from hpcdl.torch.data.probes import batch_length, column_facts, sample_facts
from hpcdl.torch.data.stream import Stream
from hpcdl.torch.groups.group import own_group
from hpcdl.torch.groups.splitting import Splitter, dealt, part_of
from hpcdl.torch.reach import variables
from hpcdl.torch.state.generators import Generators
from hpcdl.training.feed import Feed


class Data(NamedTuple):
    """The arguments of `elastic` that say what to train on."""

    dataset: Any
    batch_size: int | None = None
    collate_fn: Callable[[Any], Any] | None = None
    num_workers: int = 0
    accumulate: int = 1

    @property
    def is_stored(self) -> bool:
        """Whether the dataset is one of hpcdl's."""
        return isinstance(self.dataset, str | os.PathLike)

    def with_batch_size(self, size: int) -> "Data":
        if isinstance(self.dataset, DataLoader) and size != self.batch_size:
            raise UserError("batch.size has no effect on a DataLoader. Change its batch_size.")
        return self._replace(batch_size=size)

    def of_loader(self) -> "Data":
        """With a `DataLoader`'s own settings, which must not be contradicted."""
        if not isinstance(loader := self.dataset, DataLoader):
            return self
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        has_other = self.collate_fn not in (None, loader.collate_fn)
        if has_other or (size and self.batch_size not in (None, size)):
            raise UserError("the DataLoader has its own batch_size and collate_fn. Leave them out.")
        processes = self.num_workers or loader.num_workers
        return Data(loader, size, loader.collate_fn, processes, self.accumulate)


def is_indexed(dataset: Any) -> bool:
    is_map = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return is_map and not isinstance(dataset, IterableDataset)


def source_of(data: Data, config: Config, is_split: bool = True) -> "Source":
    """Raises a UserError if the data is of no kind that can be trained on.

    If it `is_split`, the ranks of a group each get a part of the worker's batch.
    """
    source = _source_of(data, config)
    source.is_split = is_split and own_group().size > 1
    return source


def _source_of(data: Data, config: Config) -> "Source":
    dataset = data.dataset
    if dataset is None:
        return StepNumbers(data, config)
    if data.is_stored:
        return Stored(data, config)
    if isinstance(dataset, DataLoader):
        for sampler in dataset.sampler, getattr(dataset.batch_sampler, "sampler", None):
            if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
                raise UserError(
                    "the DataLoader has a DistributedSampler, but hpcdl shares out the batches "
                    "itself. Use shuffle=True in its place."
                )
        is_plain = type(dataset).__iter__ is DataLoader.__iter__
        if is_plain and isinstance(dataset.dataset, IterableDataset):
            return Streamed(data._replace(dataset=dataset.dataset), config, dataset.drop_last)
        with suppress(TypeError):  # a sampler of no length may have no end
            if is_plain and len(dataset) >= 0:
                return Sampled(data, config)
        return Streamed(Data(dataset, accumulate=data.accumulate), config)
    if isinstance(dataset, dict) and all(isinstance(key, str) for key in dataset):
        raise UserError(f"the dataset is a dict. Give one of its splits: {', '.join(dataset)}.")
    if is_indexed(dataset):
        return Indexed(data, config)
    if isinstance(dataset, Iterable):
        return Streamed(data, config)
    raise UserError(f"the dataset is a {type(dataset).__name__}, neither indexed nor iterable.")


class Source(ABC):
    """Every rank makes one. Only a worker opens it."""

    caveat: str | None = None  # why rounds are not known to suit it
    is_split = False

    def __init__(self, data: Data, config: Config) -> None:
        self._data, self._config, self._is_total = data, config, bool(config.batch.total)
        self.notices: list[str] = []

    @abstractmethod
    def part(self) -> Part: ...

    @abstractmethod
    def portions(self, lease: Lease, batch: int) -> list[Portion]:
        """In a shared step the loop must run, so a worker with no samples repeats another's."""

    def plan(self) -> Spans | None:
        return None

    def fingerprint(self) -> Fingerprint:
        """What all ranks compare."""
        return {}

    def contents(self) -> Fingerprint:
        """What rank 0 also compares when the run resumes."""
        return {}

    def first_sample(self) -> Any:
        return None

    def watched(self) -> Mapping[str, Any]:
        """The objects that a loop could change."""
        return {}

    def start_processes(self, pins: bool, cleanup: ExitStack) -> None:  # noqa: B027
        """Before MPI starts."""

    def stop_processes(self) -> bool:
        """Returns whether there were any."""
        return False

    def open(self, job: Job, cleanup: ExitStack) -> None:  # noqa: B027
        pass

    def fix_length(self) -> None:  # noqa: B027
        """From now on, it refuses an epoch of another length than the first."""

    def epoch(self, leased: int) -> int:
        return leased

    def tree(self) -> Any:
        """Its place, if the leases do not give that."""
        return None

    def restore(self, tree: Any) -> None:  # noqa: B027
        pass

    def _splitter_for(self, job: Job) -> Splitter | None:
        return Splitter(*own_group()[:2], job.least_samples) if self.is_split else None

    def _batches_in_total(self) -> int:
        """Of a loader that makes its own batches: those in one of the plan's."""
        total, size = self._config.batch.total, self._data.batch_size
        if total and (not size or total % size):
            raise UserError(f"batch.total is {total}, and needs a batch_size that divides it.")
        return total // size if total and size else self._data.accumulate


class StepNumbers(Source):
    """For a loop that draws its own batches."""

    caveat = "the loop draws its own batches"

    def part(self) -> Part:
        if not self._config.train.steps or self._is_total:
            raise UserError("with no dataset, give a budget in `steps`, and no batch.total.")
        return Part(ENDLESS * self._config.batch.size, ENDLESS, batches=ENDLESS)

    def portions(self, lease: Lease, batch: int) -> list[Portion]:
        number = min(lease.run_step_at(batch), lease.run_steps - 1)
        return [Portion(number, self._data.batch_size or 1)] * self._data.accumulate


class Stored(Source):
    def part(self) -> Part:
        with Dataset(self._data.dataset) as dataset:
            return Part.of(dataset)

    def fingerprint(self) -> Fingerprint:
        with Dataset(self._data.dataset) as dataset:
            return {"the dataset's checksum": dataset.fingerprint()[:12]}

    def open(self, job: Job, cleanup: ExitStack) -> None:
        self._feed, self._schema = Feed(job, cleanup), job.spec.schema

    def portions(self, lease: Lease, batch: int) -> list[Portion]:
        # Each batch is cut up among the workers that it falls to.
        indices, parts = self._feed.indices(lease, batch), lease.parts or 1
        place, number = divmod(lease.part, len(indices))
        sharers = len(range(number, parts, len(indices)))
        tensors = as_tensors(self._feed.batcher.batch(lease.epoch, indices[number]), self._schema)
        self._feed.read_ahead(lease, batch)
        portions = in_portions(tensors, sharers * self._data.accumulate * own_group().size)
        own = portions[place::sharers] or [portions[0]._replace(samples=0)]
        return [each if counts else each._replace(samples=0) for each, counts in dealt(own)]


class Indexed(Source):
    """A map-style dataset, which hpcdl shuffles."""

    _order: BatchOrder

    def __init__(self, data: Data, config: Config) -> None:
        super().__init__(data, config)
        loader = data.dataset if isinstance(data.dataset, DataLoader) else None
        self._dataset: Any = data.dataset if loader is None else loader.dataset
        self._collates = loader is None or loader.batch_sampler is not None
        self._on_start = getattr(loader, "worker_init_fn", None)
        self._reader = Reader(self._dataset, data.collate_fn or default_collate, self._collates)
        self._prefetcher: Prefetcher | None = None
        if not len(data.dataset):
            raise UserError("the dataset is empty.")
        if loader is None and not (data.batch_size or self._is_total):
            raise UserError("give a batch_size, or a DataLoader in place of the dataset.")

    def part(self) -> Part:
        return Part(len(self._dataset), len(self._dataset))

    def fingerprint(self) -> Fingerprint:
        return sample_facts(self._dataset, self._reader.generators)

    def contents(self) -> Fingerprint:
        return column_facts(self._dataset)

    def first_sample(self) -> Any:
        with self._reader.generators.borrowed():
            return self._dataset[0]

    def watched(self) -> Mapping[str, Any]:
        return {"dataset": self._dataset, "collate_fn": self._data.collate_fn}

    def start_processes(self, pins: bool, cleanup: ExitStack) -> None:
        if processes := self._data.num_workers:
            self._prefetcher = Prefetcher(self._reader, processes, pins, self._on_start)
            cleanup.callback(self.stop_processes)

    def stop_processes(self) -> bool:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            prefetcher.close()
        return bool(prefetcher)

    def open(self, job: Job, cleanup: ExitStack) -> None:
        self._length = len(self._dataset) if isinstance(self._dataset, Sized) else None
        if not job.train.batches:
            plan = job.plan()
            assert isinstance(plan, SamplePlan)
            self._order = Order(plan, self._data.accumulate, self._is_total)
        self._splitter = self._splitter_for(job)
        self._order.splitter = self._splitter if self._collates else None
        if self._prefetcher:
            turns = len(job.workers) if job.deals_in_order else 1
            self._prefetcher.follow(self._order, turns, job.scaled_settings().tau)

    def portions(self, lease: Lease, batch: int) -> list[Portion]:
        if self._length is not None and len(self._dataset) != self._length:
            raise UserError(
                f"the dataset's length has changed from {self._length:,} to "
                f"{len(self._dataset):,}, but the run's epochs were planned at its start. Use a "
                "stream with a budget in steps, or a new run for each dataset."
            )
        request = self._order.request(key := Key.of(lease, batch))
        ahead = self._prefetcher
        batches = ahead.read(lease, key) if ahead else self._reader.read(request.portions)
        lengths = map(len, request.portions) if self._collates else map(batch_length, batches)
        facts = zip(batches, lengths, request.counts, strict=True)
        portions = [Portion(each, length if counts else 0) for each, length, counts in facts]
        return portions if self._collates else _split(portions, self._splitter)


class Sampled(Indexed):
    """A `DataLoader` of a map-style dataset, with its own sampler and collation."""

    _order: SamplerOrder

    def __init__(self, data: Data, config: Config) -> None:
        super().__init__(data, config)
        sizes = self._batches_in_total(), data.accumulate, self._is_total
        self._order = SamplerOrder(data.dataset, config.train.seed, *sizes)
        first = self._order.epoch(0)
        samples = sum(map(len, first)) if self._collates else len(first)
        self._part = Part(samples, samples, batches=self._order.batches(0))
        self._checksum = xxh3_64_intdigest(ascii(first[:: len(first) // 1000 + 1]).encode())
        # A sampler may also give keys of its own kind.
        is_sized = isinstance(self._dataset, Sized)
        self._has_numbers = is_sized and self._collates and isinstance(first[0][0], Integral)

    def part(self) -> Part:
        return self._part

    def open(self, job: Job, cleanup: ExitStack) -> None:
        super().open(job, cleanup)
        self._order.least_samples = job.least_samples * self._data.accumulate
        if job.groups:  # their server has no sampler to ask
            self.fix_length()

    def fix_length(self) -> None:
        self._order.fixed_batches = self._part.batches

    def plan(self) -> Spans:
        return CountedPlan(self._order.batches)

    def fingerprint(self) -> Fingerprint:
        return (super().fingerprint() if self._has_numbers else {}) | {
            "the sampler": self._checksum
        }

    def contents(self) -> Fingerprint:
        return super().contents() if self._has_numbers else {}

    def first_sample(self) -> Any:
        return super().first_sample() if self._has_numbers else None

    def watched(self) -> Mapping[str, Any]:
        loader = self._data.dataset
        return {**super().watched(), "sampler": loader.sampler, "samplers": loader.batch_sampler}


class Streamed(Source):
    """An iterable of samples, or of whole batches if it is given no batch size."""

    def __init__(self, data: Data, config: Config, drops_last: bool = False) -> None:
        super().__init__(data, config)
        generators = Generators.of({"dataset": data.dataset, **variables()})
        self._stream = Stream(data.dataset, generators, config.train.seed)
        usual = default_collate if data.batch_size else default_convert
        self._collate: Callable[[Any], Any] = data.collate_fn or usual
        self._items = config.batch.size if data.batch_size else self._batches_in_total()
        self._drops_last, self.notices = drops_last, self._stream.notices
        if data.num_workers:
            self.notices.append("A stream is read by each worker itself, without num_workers.")

    @cached_property
    def _length(self) -> int:
        """The items that an epoch trains on. With a budget in steps, one pass follows another."""
        if self._config.train.steps:
            return ENDLESS * self._items
        self._stream.length = length = self._stream.count()
        return length - (length % (self._data.batch_size or 1) if self._drops_last else 0)

    def part(self) -> Part:
        batches = math.ceil(self._length / self._items)
        return Part(self._length, self._length, batches=batches, is_stream=True)

    def fingerprint(self) -> Fingerprint:
        return self._stream.facts | {"the dataset's length": str(self._length // self._items)}

    def first_sample(self) -> Any:
        return self._stream.first if self._data.batch_size else None

    def watched(self) -> Mapping[str, Any]:
        return {"dataset": self._data.dataset, "collate_fn": self._data.collate_fn}

    def open(self, job: Job, cleanup: ExitStack) -> None:
        """It reads up to its place now, as that may take longer than a lease may."""
        self._splitter, (epoch, batch, *_) = self._splitter_for(job), job.position
        self._place = epoch * (self._stream.length or 0) + batch * self._items
        if not job.optimizers_from:
            self._stream.read(self._place, self._place)

    def portions(self, lease: Lease, batch: int) -> list[Portion]:
        key = Key.of(lease, batch)
        start, stop = (min(each * self._items, self._length) for each in (key.start, key.stop))
        own = range(stop - start)[key.part * self._items :][: self._items]
        if self._data.batch_size:
            own = part_of(stop - start, key.part, key.parts)
        start += key.epoch * (self._stream.length or 0)
        items = self._stream.read(start + own.start, start + own.stop) if own else None
        items = items or self._stream.read(start, start + 1)
        if not self._data.batch_size:
            batches = map(self._collate, items)
            return _split(
                [Portion(e, batch_length(e) if own else 0) for e in batches], self._splitter
            )
        split = (self._splitter or Splitter(0, 1, 1)).samples
        parts = map(split, cut(items, self._data.accumulate))
        return [Portion(self._collate(e), len(e) if own and counts else 0) for e, counts in parts]

    def epoch(self, leased: int) -> int:
        return self._stream.epoch if self._config.train.steps else leased

    def tree(self) -> Any:
        return self._stream.tree()

    def restore(self, tree: Any) -> None:
        self._stream.restore(tree, self._place)


def _split(portions: list[Portion], splitter: Splitter | None) -> list[Portion]:
    """Of batches that came ready-made."""
    return [splitter.portion(e, batch_length(e.batch)) for e in portions] if splitter else portions
