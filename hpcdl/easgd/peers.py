"""Sums and copies among workers, which can be called off when one of them is lost."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, Self

import numpy as np

from hpcdl.easgd.compression import Float32Codec, Int8Codec
from hpcdl.easgd.strategy import Member, Replica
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

    def is_called_off(self) -> bool:
        """Whether the server has sent an order, which ends the round."""

    def sum(self, values: HostArray) -> HostArray: ...

    def gather(self, row: HostArray) -> HostArray:
        """Every peer's row."""

    def transpose(self, rows: HostArray) -> HostArray:
        """Sends one row to each peer, and returns one from each."""

    def broadcast(self, values: HostArray, root: int) -> HostArray: ...

    def levels(self) -> tuple[Self | None, Self | None]:
        """This node's peers, and the nodes' first if it is one. On one node: None, and all."""


class PeerMember(Member):
    """Once its peers have left, its collectives do nothing, so that a step can run to its end."""

    peers: Peers

    def __init__(self, replica: Replica, codec: Float32Codec, outbox: HostArray) -> None:
        super().__init__(replica, codec, outbox)
        self.is_alone, self.sent_bytes = True, 0
        self._coded_sums: dict[tuple[int, int], _CodedSum] = {}

    def join(self, peers: Peers) -> None:
        self.peers, self.is_alone = peers, False
        self._coded_sums.clear()
        if self.codec.sends_changes:
            self._node, self._across = peers.levels()

    def close(self) -> None:
        """Once its peers have been closed."""

    def take_sent_bytes(self) -> int:
        """Those since the last call."""
        sent, self.sent_bytes = self.sent_bytes, 0
        return sent

    def sum_compressed(self, values: HostArray, key: int = 0) -> None:
        """In place. `key` names the buffer, whose rounding errors go with its next values."""
        if not self.codec.sends_changes:
            self.sum(values)
            return
        for start in range(0, len(values), PIECE):
            with self._with_peers():
                self._sum_coded(values[start : start + PIECE], (key, start))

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
