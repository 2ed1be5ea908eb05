"""Checks and reads a dataset's HDF5 files."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.manifest import Shard, checksum, read_manifest
from hpcdl.errors import UserError, some

MOST_OPEN_FILES = 64
PIECE_BYTES = 4 << 20  # the most that one read takes
GAP_BYTES = 16 << 10  # reading through a smaller gap is cheaper than skipping it
CURE = "Copy or import the dataset again."


class ShardStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = manifest = read_manifest(path)
        self.row_bytes = int(np.prod(manifest.schema.shape)) * np.dtype(manifest.dtype).itemsize
        self._starts = np.cumsum([0, *(shard.samples for shard in manifest.shards)])
        self._open_files: OrderedDict[int, h5py.File] = OrderedDict()
        self._lock = threading.Lock()  # a prefetch thread must not close a file under a reader

    def check(self, checksums: bool = False) -> None:
        """Names every shard that is missing or cut short, and on request any that has changed."""
        faults = [f for shard in self.manifest.shards if (f := self._fault(shard, checksums))]
        if faults:
            raise UserError(f"the dataset {self.path} is damaged: {some(faults, 5)}. {CURE}")

    def _fault(self, shard: Shard, checksums: bool) -> str | None:
        path = self.path / shard.file
        try:
            if (size := path.stat().st_size) != shard.bytes:
                return f"{shard.file} has {size:,} bytes instead of {shard.bytes:,}"
            if checksums and checksum(path) != shard.sha256:
                return f"{shard.file} does not match its checksum"
            with h5py.File(path, "r", locking=False) as file:
                if file["x"].shape != (shard.samples, *self.manifest.schema.shape):
                    return f"{shard.file} does not have the shape that the manifest gives"
        except FileNotFoundError:
            return f"{shard.file} is missing"
        except (OSError, KeyError) as error:
            return f"{shard.file} cannot be read ({error})"
        return None

    def read(self, column: str, rows: HostArray) -> HostArray:
        """The given rows of "x", "y" or "group". They must ascend, and are read in large pieces."""
        shards = np.searchsorted(self._starts, rows, side="right") - 1
        ends = (
            (np.diff(shards) > 0)
            | (np.diff(rows) > 1 + GAP_BYTES // self.row_bytes)
            | (np.diff(rows // max(1, PIECE_BYTES // self.row_bytes)) > 0)
        )
        cuts = [0, *(np.flatnonzero(ends) + 1).tolist(), len(rows)]
        out = None
        for start, stop in pairwise(cuts):
            local = rows[start:stop] - self._starts[shards[start]]
            with self._opened(int(shards[start])) as file:
                piece = file[column][local[0] : local[-1] + 1]
            if out is None:
                out = np.empty((len(rows), *piece.shape[1:]), piece.dtype)
            out[start:stop] = piece if len(piece) == len(local) else piece[local - local[0]]
        assert out is not None
        return out

    def close(self) -> None:
        with self._lock:
            while self._open_files:
                self._open_files.popitem()[1].close()

    @contextmanager
    def _opened(self, index: int) -> Iterator[h5py.File]:
        path = self.path / self.manifest.shards[index].file
        with self._lock:
            try:
                if index not in self._open_files:
                    # Shards never change, and many parallel file systems have no locks.
                    self._open_files[index] = h5py.File(path, "r", locking=False)
                self._open_files.move_to_end(index)
                if len(self._open_files) > MOST_OPEN_FILES:
                    self._open_files.popitem(last=False)[1].close()
                yield self._open_files[index]
            except (OSError, KeyError) as error:
                raise UserError(f"the shard {path} cannot be read ({error}). {CURE}") from error
