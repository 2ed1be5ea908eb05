"""Reads the batches of a map-style dataset, in this process or ahead of time in others."""

import signal
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from hpcdl.engine.protocol.messages import Lease
from hpcdl.launch.preemption import STOP_SIGNALS
from hpcdl.mpi.launcher import end_with_parent
from hpcdl.torch.data.orders import BatchOrder, Key, Request
from hpcdl.torch.state.generators import Generators


class Reader:
    """Unless it `collates`, each of a sampler's indices stands for a whole batch."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], collates: bool = True) -> None:
        self._dataset, self._collate, self._collates = dataset, collate, collates
        self.generators = Generators.of({"dataset": dataset, "collate_fn": collate})

    def __getitem__(self, request: Request) -> list[Any]:
        """In a loader's process. Augmentation follows from the batch, and not from the process."""
        self.generators.seed(request.seed)
        return self.read(request.portions)

    def read(self, portions: list[Any]) -> list[Any]:
        dataset = self._dataset
        many = getattr(dataset, "__getitems__", None) or (lambda its: [dataset[i] for i in its])
        fetch = many if self._collates else dataset.__getitem__
        return [self._collate(fetch(samples)) for samples in portions]


class Prefetcher:
    """Make it before MPI starts: its processes are forked at once, and last the whole run.

    They read ahead of the leases, by guessing how the next one follows from this one.
    """

    def __init__(
        self, reader: Reader, processes: int, pins: bool, on_start: Callable[[int], None] | None
    ) -> None:
        self._asked: deque[Key | None] = deque()
        self._next: Key | None = None
        loader: DataLoader[Any] = DataLoader(
            reader,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._requests(),
            num_workers=processes,
            collate_fn=list,
            pin_memory=pins,
            worker_init_fn=partial(_detach, on_start),
            multiprocessing_context="fork",  # any other would run the whole script again
            generator=torch.Generator(),
        )
        self._loaded = iter(loader)

    def follow(self, order: BatchOrder, turns: int, tau: int) -> None:
        """`turns` is how many workers get `tau` batches each in turn, if they are dealt so."""
        self._order, self._tau, self._skipped = order, tau, (turns - 1) * tau

    def read(self, lease: Lease, key: Key) -> list[Any]:
        self._upcoming = lease.upcoming
        if key not in self._asked:
            self._next, self._left_in_turn = key, lease.stop - key.start
        batches: list[Any] = next(self._loaded)
        while self._asked.popleft() != key:
            batches = next(self._loaded)
        return batches

    def close(self) -> None:
        self._loaded._shutdown_workers()  # type: ignore[attr-defined]

    def _requests(self) -> Iterator[Request]:
        while True:
            self._asked.append(key := self._next)
            if not key:
                yield Request(0, [])
                continue
            request, self._left_in_turn = self._order.request(key), self._left_in_turn - 1
            skipped = 0 if self._left_in_turn else self._skipped
            self._next = self._order.after(key, self._upcoming, skipped)
            self._left_in_turn = self._left_in_turn or self._tau
            yield request


def _detach(on_start: Callable[[int], None] | None, number: int) -> None:
    """Launchers signal every process of a job, and only the rank itself may act on that."""
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    end_with_parent()  # or a launcher would wait for it, after its rank was killed
    if on_start:
        on_start(number)
