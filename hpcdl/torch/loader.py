"""Batches of a map-style PyTorch dataset, in the order of the leases."""

import random
import signal
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from hpcdl.checkpoint.fingerprint import Fingerprint
from hpcdl.data.plans import SamplePlan
from hpcdl.engine.protocol.messages import Lease
from hpcdl.errors import UserError
from hpcdl.launch.preemption import STOP_SIGNALS
from hpcdl.mpi.launcher import end_with_parent
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.batches import Portion
from hpcdl.torch.tensors import sums

_Request: TypeAlias = tuple[int, list[list[int]]]  # a seed, and each portion's samples

PROBES = 8  # samples that are compared between ranks


class Key(NamedTuple):
    """One worker's part of a step, which has the batches `start` to `stop` of an epoch's plan."""

    epoch: int
    start: int
    stop: int
    part: int = 0
    parts: int = 1


def check_dataset(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise UserError("elastic makes its own batches. Give it the DataLoader's dataset.")
    is_map = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not is_map:
        raise UserError(
            f"the dataset is a {kind}, and cannot be indexed. To train on each sample once, "
            "elastic needs one with __len__ and __getitem__."
        )
    if not len(dataset):
        raise UserError("the dataset is empty.")


class Order:
    """The samples of each batch of a plan, in `portions` that are trained one after the other."""

    def __init__(self, plan: SamplePlan, portions: int, is_total: bool = False) -> None:
        """If it `is_total`, a batch of the plan is a whole step, for any number of workers."""
        self._plan, self._portions, self._is_total = plan, portions, is_total
        # The last batch borrows from the one before, as batchnorm fails on a lone sample.
        self._least = (
            plan.lanes // 2 if is_total else portions * min(plan.lanes // portions // 2, 2)
        )
        self._pool = lru_cache(maxsize=3)(self._shuffled)

    def request(self, key: Key) -> _Request:
        """A worker for which the step has no samples is given one of another's."""
        samples = self._samples(key)
        own = np.array_split(samples, key.parts)[key.part] if key.parts > 1 else samples
        portions = np.array_split(own, self._portions) if self._portions > 1 else [own]
        seed = zlib.crc32(f"{self._plan.seed} {key.epoch} {key.start}".encode()) ^ key.part
        return seed, [each.tolist() for each in portions if len(each)] or [samples[:1].tolist()]

    def is_repeat(self, key: Key) -> bool:
        return key.part >= self._start(key.stop) - self._start(key.start)

    def after(self, key: Key, upcoming: tuple[int, int] | None) -> Key:
        """What this worker most likely gets next."""
        plan, epoch, start = self._plan, key.epoch, key.stop
        if start == plan.batches or start % plan.pool_batches == 0:
            epoch, start = upcoming or ((epoch, start) if start < plan.batches else (epoch + 1, 0))
        pool_end = min(start - start % plan.pool_batches + plan.pool_batches, plan.batches)
        stop = min(start + (1 if self._is_total else key.parts), pool_end)
        return key._replace(epoch=epoch, start=start, stop=stop)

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


class Loader:
    """Make it before MPI starts: its processes are forked at once, and last the whole run.

    They read ahead of the leases, by guessing that the next one goes on where this one ends.
    """

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any] | None, processes: int, pins: bool
    ) -> None:
        self._reader = _Reader(dataset, collate or default_collate)
        self._asked: deque[Key | None] = deque()
        self._next: Key | None = None
        self._upcoming: tuple[int, int] | None = None
        self._loaded: Iterator[list[Any]] | None = None
        if processes:
            loader: DataLoader[Any] = DataLoader(
                self._reader,  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._requests(),
                num_workers=processes,
                collate_fn=list,
                pin_memory=pins,
                worker_init_fn=_detach,
                multiprocessing_context="fork",  # any other would run the whole script again
                generator=torch.Generator(),
            )
            self._loaded = iter(loader)

    def follow(self, order: Order) -> None:
        self._order = order

    def portions(self, lease: Lease, batch: int) -> list[Portion]:
        key = Key(lease.epoch, batch, batch + 1)
        if lease.parts:
            key = Key(lease.epoch, lease.start, lease.stop, lease.part, lease.parts)
        _, samples = self._order.request(key)
        if self._loaded is None:
            batches = self._reader.read(samples)
        else:
            self._upcoming = lease.upcoming
            if key not in self._asked:
                self._next = key
            batches = next(self._loaded)
            while self._asked.popleft() != key:
                batches = next(self._loaded)
        counts = [0] if self._order.is_repeat(key) else [*map(len, samples)]
        return [Portion(*each) for each in zip(batches, counts, strict=True)]

    def close(self) -> None:
        if self._loaded is not None:
            self._loaded._shutdown_workers()  # type: ignore[attr-defined]

    def _requests(self) -> Iterator[_Request]:
        while True:
            self._asked.append(key := self._next)
            self._next = key and self._order.after(key, self._upcoming)
            yield self._order.request(key) if key else (0, [])


class _Reader:
    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, request: _Request) -> list[Any]:
        """In a loader's process. Augmentation follows from the batch, and not from the process."""
        _seed_all(request[0])
        return self.read(request[1])

    def read(self, portions: list[list[int]]) -> list[Any]:
        dataset = self._dataset
        many = getattr(dataset, "__getitems__", None) or (lambda its: [dataset[i] for i in its])
        return [self._collate(many(samples)) for samples in portions]


def _detach(_: int) -> None:
    """Launchers signal every process of a job, and only the rank itself may act on that."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    end_with_parent()  # or a launcher would wait for it, after its rank was killed


def first_sample(dataset: Any) -> Any:
    """Reading it leaves the generators of random numbers as they are."""
    with _seeded(0):
        return dataset[0]


def dataset_fingerprint(dataset: Any) -> Fingerprint:
    """Its length, and a few samples. Parts that differ between two readings are left out."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, PROBES).astype(int)).tolist()
    readings = []
    for _ in range(2):
        with _seeded(0):
            readings.append({index: dict(_leaves(dataset[index])) for index in indices})
    first, second = readings
    varying = {k for i in indices for k, values in first[i].items() if second[i].get(k) != values}
    facts: Fingerprint = {"the dataset's length": str(len(dataset))}
    for index, leaves in first.items():
        facts |= {f"dataset[{index}]{k}": None if k in varying else v for k, v in leaves.items()}
    return facts


def _leaves(sample: Any, path: str = "") -> Iterator[tuple[str, list[float]]]:
    if isinstance(sample, Mapping):
        for key, value in sample.items():
            yield from _leaves(value, f"{path}[{key!r}]")
    elif isinstance(sample, tuple):
        for index, value in enumerate(sample):
            yield from _leaves(value, f"{path}[{index}]")
    elif isinstance(sample, list):  # its length may be random too
        parts = [values for each in sample for _, values in _leaves(each)]
        yield path, [sum(each[0] for each in parts), sum(each[1] for each in parts)]
    elif isinstance(sample, torch.Tensor):
        yield path, sums(sample.to_dense())
    elif isinstance(sample, str):
        yield path, [len(sample), zlib.crc32(sample.encode(errors="replace")) % 997]
    elif isinstance(sample, int | float) or hasattr(sample, "__array_interface__"):  # or an image
        array = np.asarray(sample)
        array = array if array.dtype.kind in "biufc" else np.zeros(1)
        yield path, sums(torch.from_numpy(np.array(array.real, np.float32).reshape(-1)))


def _seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    python, numpy, pytorch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    _seed_all(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)
