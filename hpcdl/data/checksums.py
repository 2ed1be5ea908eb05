"""Reads bytes from a shard, and verifies every block that it reads.

The manifest has one SHA-256 for each shard, which is too slow and too coarse to check on every
read. So a table beside it holds a fast hash of each block. The hashes are combined with the
SHA-256, so that the table cannot vouch for any other shard. A table that is missing or wrong is
rebuilt, as long as the shard still matches its SHA-256.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from hpcdl.data import HostArray
from hpcdl.data.manifest import Shard
from hpcdl.errors import UserError
from hpcdl.files import cache_folder, written_whole

CHECKSUMS = "checksums.bin"
BLOCK = 16 << 10
HASH = np.dtype("<u8")


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


def checksums_of(descriptor: int) -> tuple[str, HostArray]:
    """Return an open file's SHA-256 and its table of block hashes."""
    whole, hashes = hashlib.sha256(), list[int]()
    while piece := memoryview(os.pread(descriptor, 64 * BLOCK, len(hashes) * BLOCK)):
        whole.update(piece)
        hashes += (xxh3_64_intdigest(piece[at : at + BLOCK]) for at in range(0, len(piece), BLOCK))
    return whole.hexdigest(), _mixed(hashes, whole.hexdigest())


def _mixed(hashes: list[int], sha256: str) -> HostArray:
    return np.array(hashes, HASH) ^ HASH.type(int(sha256[:16], 16))


class CheckedFile:
    """A shard's file, whose reads raise an OSError if the data is damaged.

    `first_block` is where the shard's hashes start in the dataset's table.
    """

    def __init__(self, folder: Path, shard: Shard, first_block: int) -> None:
        self._shard, self._cached = shard, cache_folder("checksums") / shard.sha256
        self._table, count = np.empty(0, HASH), blocks_in(shard.bytes)
        for path, first in (self._cached, 0), (folder / CHECKSUMS, first_block):
            with suppress(OSError, ValueError):
                self._table = np.fromfile(path, HASH, count, offset=first * HASH.itemsize)
                break
        self._file = (folder / shard.file).open("rb", buffering=0)

    def close(self) -> None:
        self._file.close()

    def read(self, start: int, out: memoryview) -> None:
        """Read straight into the caller's memory, without holding the GIL."""
        if not self._read_and_verify(start, out):
            self._rebuild_table()
            if not self._read_and_verify(start, out):
                raise OSError("it does not give the same bytes twice")

    def _read_and_verify(self, start: int, out: memoryview) -> bool:
        stop = start + len(out)
        head = bytearray(start % BLOCK)
        tail = bytearray(max(min(-stop % BLOCK, self._shard.bytes - stop), 0))
        parts: list[bytearray | memoryview] = [head, out, tail]
        if os.preadv(self._file.fileno(), parts, start - len(head)) < sum(map(len, parts)):
            raise OSError("it has been truncated")
        blocks: list[bytes | memoryview] = [
            out[max(at, 0) : at + BLOCK] for at in range(-len(head), len(out), BLOCK)
        ]
        blocks[0] = b"".join([head, blocks[0]])
        blocks[-1] = b"".join([blocks[-1], tail])
        found = _mixed([*map(xxh3_64_intdigest, blocks)], self._shard.sha256)
        return np.array_equal(found, self._table[start // BLOCK : blocks_in(stop)])

    def _rebuild_table(self) -> None:
        sha256, self._table = checksums_of(self._file.fileno())
        if sha256 != self._shard.sha256:
            raise OSError("it is damaged or has been replaced, as it does not match its checksum")
        with suppress(UserError), written_whole(self._cached) as draft:  # for other ranks and runs
            self._table.tofile(draft)
