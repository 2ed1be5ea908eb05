"""Averaged gradients: the workers take every optimiser step together, as under DDP.

They average among themselves, and the centre is a copy of their weights from the last lease's end.
Each average starts with a roll call, which gives the workers' samples. A last roll call ends the
step. So a worker whose loop skips a batch can still answer the others, where DDP would hang.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest

from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.peers import PeerMember
from hpcdl.easgd.strategy import Centre, Replica, Strategy
from hpcdl.native.backends.base import HostArray


class Averager(Protocol):
    """A learner's part, which calls `begin_average` and `average` after each backward pass."""

    def regroup(self) -> None:
        """All peers call it when they have come together."""

    def stand_in(self) -> None:
        """Takes part in an average that the others have begun, with no gradients of its own."""

    def end_step(self) -> tuple[int, int]:
        """Returns the optimiser steps and the averages that it has made since the last call."""


class Roll(NamedTuple):
    """One worker's answer to a roll call."""

    averages_now: int = 0
    samples: int = 0
    steps: int = 0
    averages: int = 0
    leaves: int = 0
    fails: int = 0
    shared_bytes: int = 0


class StepEnd(NamedTuple):
    is_taken: bool  # by any worker's optimiser
    is_last: bool  # since a loop has been left, or has failed
    has_failed: bool
    source: int | None  # if the workers did different things: the peer to copy


@dataclass(frozen=True, kw_only=True)
class Gradients(Strategy):
    def centre(self, state: HostArray, codec: Float32Codec, members: int) -> Centre:
        return Centre(state, codec, members)

    def member(self, replica: Replica, codec: Float32Codec, outbox: HostArray) -> "GradientMember":
        return GradientMember(replica, codec, outbox)

    def describe(self, workers: int) -> str:
        return "averaged at every step"


class GradientMember(PeerMember):
    def __init__(self, replica: Replica, codec: Float32Codec, outbox: HostArray) -> None:
        super().__init__(replica, codec, outbox)
        self.samples = 0  # of its part of the step
        self.weight = 0.0  # of its gradients in the average that is under way
        self._thread = ThreadPoolExecutor(1, "hpcdl-gradients")
        self._pending: list[Future[None]] = []

    def start(self, state: HostArray) -> None:
        self.replica.load(state)

    def centre(self) -> HostArray:
        self.replica.download()
        return self.codec.uncompressed().pack(self.replica.downloaded(), self._outbox)

    def is_finite(self) -> bool:
        """Of the last `centre`."""
        return self.codec.ops.all_finite(self._outbox)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def in_background(self, work: Callable[[], None]) -> None:
        """Call `wait` before any other collective."""
        if self.peers.allows_threads:
            self._pending.append(self._thread.submit(work))
        else:
            work()

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    def begin_average(self) -> None:
        total = self._roll_call(Roll(averages_now=1, samples=self.samples))[:, 1].sum()
        self.weight = self.samples / max(int(total), 1)

    def average(self, gradients: HostArray, key: int = 0) -> None:
        """In place. `key` names the buffer, whose rounding errors go with its next values."""
        self.sum_compressed(self._weighted(gradients), key)

    def average_exactly(self, values: HostArray) -> None:
        self.sum(self._weighted(values))

    def end_step(self, averager: Averager, leaves: bool = False, fails: bool = False) -> StepEnd:
        steps, averages = averager.end_step()
        own = Roll(steps=steps, averages=averages, leaves=leaves, fails=fails)
        while (answers := self._roll_call(own))[:, 0].any():
            self.weight = 0.0
            averager.stand_in()
        rolls = [Roll(*each) for each in answers.tolist()]
        done, fails = [(each.steps, each.averages) for each in rolls], any(e.fails for e in rolls)
        source = done.index(max(done)) if len(set(done)) > 1 and not fails else None
        is_last = fails or self.is_alone or any(each.leaves for each in rolls)
        return StepEnd(max(done)[0] > 0, is_last, fails, source)

    def share(self, data: bytes) -> list[bytes]:
        """Between two averages: each peer's data, or no bytes from one that is not sharing."""
        sizes = self.gather(np.array(Roll(shared_bytes=len(data)), np.int64))[:, -1].copy()
        rows = self.gather(np.frombuffer(data.ljust(sizes.max(), b"\0"), np.uint8))
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=False)]

    def agree(self, state: HostArray) -> None:
        """Mends whatever part of the workers' states differs, which is mostly the statistics."""
        parts = np.split(state, [self.codec.split, self.codec.averaged])
        hashes = self.gather(np.array([xxh3_64_intdigest(each.data) for each in parts], np.uint64))
        differs = (hashes != hashes[0]).any(axis=0)
        for part in (part for part, its in zip(parts, differs, strict=True) if its):
            if part is parts[-1]:  # it has no average, and comes from the first
                part *= not self.peers.rank
            self.sum(part)
            part /= 1 if part is parts[-1] else self.peers.size
        if self.any_in_group(bool(differs.any()) and not self.is_alone):
            self.replica.load(state)

    def _roll_call(self, own: Roll) -> HostArray:
        """Meanwhile it answers those that `share` something, with nothing."""
        while (rolls := self.gather(np.array(own, np.int64)))[:, -1].any():
            self.gather(np.zeros(rolls[:, -1].max(), np.uint8))
        return rolls

    def _weighted(self, values: HostArray) -> HostArray:
        if self.weight:
            values *= np.float32(self.weight)
        else:
            values[...] = 0
        return values
