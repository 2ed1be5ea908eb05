"""Averaged gradients: the workers take every optimiser step together, as under DDP.

They average among themselves, and the centre is a copy of their weights from the last lease's end.
Each average starts with a roll call, which gives the workers' samples. A last roll call ends the
step. So a worker whose loop skips a batch can still answer the others, where DDP would hang.
"""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from hpcdl.easgd.compression import Float32Codec, Int8Codec
from hpcdl.easgd.strategy import Centre, Member, Replica, Strategy
from hpcdl.errors import PeersLeft
from hpcdl.native.backends.base import HostArray
from hpcdl.native.backends.reference.exchanges import CODED_BLOCK

PIECE = 1 << 23  # floats in one collective, which bounds the memory for its result


class Peers(Protocol):
    """Collectives. A result is valid until the next call, and any call may raise `PeersLeft`."""

    rank: int
    size: int
    allows_threads: bool

    def tell_server(self) -> None:
        """That this rank lives, though it is taking long."""

    def sum(self, values: HostArray) -> HostArray: ...

    def gather(self, row: HostArray) -> HostArray:
        """Every peer's row."""

    def transpose(self, rows: HostArray) -> HostArray:
        """Sends one row to each peer, and returns one from each."""

    def broadcast(self, values: HostArray, root: int) -> HostArray: ...

    def levels(self) -> tuple[Self | None, Self | None]:
        """This node's peers, and the nodes' first if it is one. On one node: None, and all."""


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


class GradientMember(Member):
    """Once its peers have left, its collectives do nothing, so that a step can run to its end."""

    peers: Peers

    def __init__(self, replica: Replica, codec: Float32Codec, outbox: HostArray) -> None:
        super().__init__(replica, codec, outbox)
        self.samples = 0  # of its part of the step
        self.weight = 0.0  # of its gradients in the average that is under way
        self.is_alone, self.sent_bytes = True, 0
        self._thread = ThreadPoolExecutor(1, "hpcdl-gradients")
        self._pending: list[Future[None]] = []
        self._coded_sums: dict[tuple[int, int], _CodedSum] = {}

    def join(self, peers: Peers) -> None:
        self.peers, self.is_alone = peers, False
        self._coded_sums.clear()
        if self.codec.sends_changes:
            self._node, self._across = peers.levels()

    def start(self, state: HostArray) -> None:
        self.replica.load(state)

    def centre(self) -> HostArray:
        self.replica.download()
        return self.codec.uncompressed().pack(self.replica.downloaded(), self._outbox)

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
        if not self.codec.sends_changes:
            self.average_exactly(gradients)
            return
        for start in range(0, len(gradients), PIECE):
            piece = self._weighted(gradients[start : start + PIECE])
            with self._with_peers():
                self._sum_coded(piece, (key, start))

    def average_exactly(self, values: HostArray) -> None:
        self.sum(self._weighted(values))

    def sum(self, values: HostArray) -> None:
        """In place, and never compressed."""
        for start in range(0, len(values), PIECE):
            with self._with_peers():
                self._check_peers()
                values[start : start + PIECE] = self.peers.sum(values[start : start + PIECE])
        self.sent_bytes += 2 * values.nbytes

    def gather(self, row: HostArray) -> HostArray:
        with self._with_peers():
            self._check_peers()
            return self.peers.gather(row)
        return row[None]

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
        if differs.any() and not self.is_alone:
            self.replica.load(state)

    def copy_from(
        self, source: int, own_arrays: Callable[[], dict[str, HostArray]]
    ) -> dict[str, HostArray] | None:
        """Returns the arrays of the peer `source`, on every other peer."""
        packed, is_source = io.BytesIO(), self.peers.rank == source
        if is_source:
            np.savez(packed, **own_arrays())  # type: ignore[arg-type]
        size = int(self.gather(np.array([packed.tell()])).max())
        data = np.frombuffer(packed.getbuffer(), np.uint8) if is_source else np.empty(size, "u1")
        with self._with_peers():
            self._check_peers()
            pieces = (data[start : start + PIECE] for start in range(0, size, PIECE))
            received = b"".join(self.peers.broadcast(each, source).tobytes() for each in pieces)
            self.sent_bytes += 0 if is_source else size
            return None if is_source else dict(np.load(io.BytesIO(received)))
        return None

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

    def _sum_coded(self, values: HostArray, key: tuple[int, int]) -> None:
        """A node's gradients are summed first, so that one copy of them leaves it."""
        self._check_peers()
        if self._node:
            values[...] = self._node.sum(values)
        if self._across:
            if key not in self._coded_sums:
                self._coded_sums[key] = _CodedSum(self.codec, len(values), self._across.size)
            self.sent_bytes += self._coded_sums[key].sum(values, self._across)
        if self._node:
            values[...] = self._node.broadcast(values, 0)

    def _check_peers(self) -> None:
        if self.is_alone:
            raise PeersLeft

    @contextmanager
    def _with_peers(self) -> Iterator[None]:
        try:
            yield
        except PeersLeft:
            self.is_alone = True


class _CodedSum:
    """Each peer sums one shard. Sums come back in 8 bits, as 4 would cost accuracy there."""

    def __init__(self, like: Float32Codec, floats: int, peers: int) -> None:
        shard = -(-floats // (peers * CODED_BLOCK)) * CODED_BLOCK
        self._up = [type(like)(like.ops, shard, shard) for _ in range(peers)]
        self._down = Int8Codec(like.ops, shard, shard)
        self._shards: HostArray = like.ops.zeros((peers, shard))

    def sum(self, values: HostArray, peers: Peers) -> int:
        """In place. Returns the bytes that went up and came down."""
        shards, flat = self._shards, self._shards.reshape(-1)
        flat[: len(values)] = values
        sent = np.stack([up.pack_sum(shard) for up, shard in zip(self._up, shards, strict=True)])
        shards[...] = 0
        for payload in peers.transpose(sent):
            self._up[0].add_sum(payload, shards[0])
        sums = peers.gather(self._down.pack_sum(shards[0]))
        shards[0] = 0
        for payload, shard in zip(sums, shards, strict=True):
            self._down.add_sum(payload, shard)
        values[...] = flat[: len(values)]
        flat[len(values) :] = 0
        return sent.nbytes + sums.nbytes
