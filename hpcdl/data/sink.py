"""Writes rows into a folder of shards of a fixed size."""

import io
from pathlib import Path

import h5py
import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.checksums import CHECKSUMS, checksums_of
from hpcdl.data.manifest import FORMAT, Shard
from hpcdl.errors import UserError

SHARD_VERSION = 1  # changing it changes the checksums, by which runs recognise their data
Columns = dict[str, HostArray]  # arrays of equal length, by their names in a shard


class ShardSink:
    """Builds each shard in memory, since HDF5 does not recover cleanly from a full disk."""

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self.buffers: Columns = {}  # the shard being filled
        self._filled = 0
        self._sizes: list[int] = []

    def append(self, columns: Columns) -> None:
        if not self.buffers:
            row_bytes = sum(np.prod(v.shape[1:], dtype=int) * v.itemsize for v in columns.values())
            rows = max(1, self._shard_bytes // row_bytes)
            self.buffers = {k: np.empty((rows, *v.shape[1:]), v.dtype) for k, v in columns.items()}
        if _layout(columns) != _layout(self.buffers):
            raise UserError(
                f"these rows have {_layout(columns)}, but those before them have "
                f"{_layout(self.buffers)}. All rows need the same shapes and types."
            )
        done, capacity = 0, len(self.buffers["x"])
        while count := min(len(columns["x"]) - done, capacity - self._filled):
            for name, values in columns.items():
                self.buffers[name][self._filled :][:count] = values[done : done + count]
            done += count
            self._filled += count
            if self._filled == capacity:
                self._write()

    def position(self) -> tuple[int, int]:
        return len(self._sizes), self._filled

    def rewind(self, shards: int, filled: int) -> None:
        """Remove everything that was appended after an earlier `position`."""
        if len(self._sizes) > shards:
            with self._path(shards).open("rb") as raw, h5py.File(raw, "r") as file:
                for name, values in self.buffers.items():
                    values[:filled] = file[name][:filled]
        while len(self._sizes) > shards:
            self._sizes.pop()
            self._path(len(self._sizes)).unlink()
        self._filled = filled
        if not shards and not filled:
            self.buffers = {}

    def finish(self, renumbered: HostArray | None) -> tuple[tuple[Shard, ...], tuple[int, ...]]:
        """Give the classes their final numbers, and return the shards and each class's count."""
        self._write()
        counts = np.zeros(0 if renumbered is None else len(renumbered), np.int64)
        shards = []
        for index, rows in enumerate(self._sizes):
            path = self._path(index)
            if renumbered is not None:
                with path.open("r+b") as raw, h5py.File(raw, "r+") as file:
                    file["y"][...] = labels = np.append(renumbered, -1)[file["y"][...]]
                counts += np.bincount(labels[labels >= 0], minlength=len(counts))
            with path.open("rb") as done, (self._folder / CHECKSUMS).open("ab") as tables:
                sha256, table = checksums_of(done.fileno())
                tables.write(table.data)
            shards.append(Shard(path.name, rows, path.stat().st_size, sha256))
        return tuple(shards), tuple(counts.tolist())

    def _path(self, index: int) -> Path:
        return self._folder / f"shard-{index:05d}.h5"

    def _write(self) -> None:
        if not self._filled:
            return
        image = io.BytesIO()
        with h5py.File(image, "w") as file:
            file.attrs.update(format=FORMAT, version=SHARD_VERSION)
            for name, values in self.buffers.items():
                file[name] = values[: self._filled]
        self._path(len(self._sizes)).write_bytes(image.getbuffer())
        self._sizes.append(self._filled)
        self._filled = 0


def _layout(columns: Columns) -> str:
    return ", ".join(f"{name} {list(v.shape[1:])} {v.dtype}" for name, v in columns.items())
