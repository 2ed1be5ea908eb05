"""Checks and reads a dataset's HDF5 files."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np

from hpcdl.data import HostArray, Shape
from hpcdl.data.checksums import CheckedFile, blocks_in, checksums_of
from hpcdl.data.manifest import Shard, read_manifest
from hpcdl.errors import UserError, some

MOST_OPEN_FILES = 256
PIECE_BYTES = 4 << 20  # the most that one read takes
GAP_BYTES = 16 << 10  # reading through a smaller gap is cheaper than skipping it
CURE = "Copy or import the dataset again."
DAMAGE = OSError, KeyError, RuntimeError, TypeError, ValueError  # how h5py reports it


class _OpenShard:
    """A shard whose arrays are located through HDF5, and then read directly with checksums."""

    def __init__(self, folder: Path, shard: Shard, first_block: int) -> None:
        # Shards never change, and many parallel file systems have no locks.
        with h5py.File(folder / shard.file, "r", locking=False) as file:
            self._arrays = {k: (v.id.get_offset(), v.shape[1:], v.dtype) for k, v in file.items()}
            if scattered := [name for name, (offset, *_) in self._arrays.items() if offset is None]:
                raise OSError(f"its array {scattered[0]} is not stored contiguously")
            spans = sorted((v.id.get_offset(), v.id.get_offset() + v.nbytes) for v in file.values())
        with ExitStack() as on_failure:
            self.file = on_failure.enter_context(closing(CheckedFile(folder, shard, first_block)))
            # Verify the metadata that HDF5 has just read, which is everything but the arrays.
            edges = np.clip([0, *np.ravel(spans), shard.bytes], 0, shard.bytes).reshape(-1, 2)
            for start, stop in edges[edges[:, 0] < edges[:, 1]].tolist():
                self.file.read(start, memoryview(bytearray(stop - start)))
            on_failure.pop_all()

    def empty(self, column: str, rows: int) -> HostArray:
        _, shape, dtype = self._arrays[column]
        return np.empty((rows, *shape), dtype)

    def read(self, column: str, first: int, out: HostArray) -> HostArray:
        self.file.read(self._arrays[column][0] + first * out.strides[0], out.data.cast("B"))
        return out


class ShardStore:
    """Reads rows from all the shards of a dataset, and keeps recently used files open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = manifest = read_manifest(path)
        self.row_bytes = int(np.prod(manifest.schema.shape)) * np.dtype(manifest.dtype).itemsize
        labels = len(manifest.schema.targets) or int(np.prod(manifest.schema.target_shape))
        self.widest_bytes = max(self.row_bytes, 4 * labels)  # a mask may outweigh its image
        self._starts = np.cumsum([0, *(shard.rows for shard in manifest.shards)])
        self._first_blocks = np.cumsum([0, *(blocks_in(each.bytes) for each in manifest.shards)])
        self._open_shards: OrderedDict[int, _OpenShard] = OrderedDict()
        self._lock = threading.Lock()  # a prefetch thread must not close a file under a reader

    def check(self, checksums: bool = False) -> None:
        """Report missing or truncated shards, and with `checksums` any whose content changed."""
        faults = [f for shard in self.manifest.shards if (f := self._fault(shard, checksums))]
        if faults:
            raise UserError(f"the dataset {self.path} is damaged: {some(faults, 5)}. {CURE}")

    def _fault(self, shard: Shard, checksums: bool) -> str | None:
        path = self.path / shard.file
        try:
            if (size := path.stat().st_size) != shard.bytes:
                return f"{shard.file} has {size:,} bytes instead of {shard.bytes:,}"
            with path.open("rb") as raw:
                if checksums and checksums_of(raw.fileno())[0] != shard.sha256:
                    return f"{shard.file} does not match its checksum"
            with h5py.File(path, "r", locking=False) as file:
                for name, (shape, dtype) in self._columns().items():
                    if (file[name].shape, file[name].dtype) != ((shard.rows, *shape), dtype):
                        return (
                            f"{shard.file} does not have the shape and type that the manifest gives"
                        )
        except FileNotFoundError:
            return f"{shard.file} is missing"
        except DAMAGE as error:
            return f"{shard.file} cannot be read ({error})"
        return None

    def _columns(self) -> dict[str, tuple[Shape, str]]:
        """Return the shape and type of one row, for each array that a shard must have."""
        schema = self.manifest.schema
        columns: dict[str, tuple[Shape, str]] = {"x": (schema.shape, self.manifest.dtype)}
        if schema.has_classes:
            columns["y"] = schema.target_shape, "int32"
        elif schema.has_targets:
            columns["y"] = (len(schema.targets),), "float32"
        if self.manifest.weighted:
            columns["weight"] = (), "float32"
        if self.manifest.groups and schema.kind == "samples":
            columns["group"] = (), "int32"
        return columns

    def read(self, column: str, rows: HostArray, out: HostArray | None = None) -> HostArray:
        """Read ascending rows of one array in large pieces, into the start of `out` if given."""
        shards = np.searchsorted(self._starts, rows, side="right") - 1
        row_bytes = self.row_bytes if column == "x" else self.widest_bytes
        ends = (
            (np.diff(shards) > 0)
            | (np.diff(rows) > 1 + GAP_BYTES // row_bytes)
            | (np.diff(rows // max(1, PIECE_BYTES // row_bytes)) > 0)
        )
        for start, stop in pairwise([0, *(np.flatnonzero(ends) + 1).tolist(), len(rows)]):
            index = int(shards[start])
            local = rows[start:stop] - self._starts[index]
            first, count = int(local[0]), int(local[-1] - local[0]) + 1
            with self._opened(index) as shard:
                out = shard.empty(column, len(rows)) if out is None else out
                if count == len(local):
                    shard.read(column, first, out[start:stop])
                else:
                    piece = shard.read(column, first, shard.empty(column, count))
                    out[start:stop] = piece[local - first]
        assert out is not None
        self._check_indices(column, out[: len(rows)])
        return out[: len(rows)]

    def _check_indices(self, column: str, values: HostArray) -> None:
        """Refuse indices that are out of range, since the kernels use them unchecked."""
        names = self.manifest.schema.classes if column == "y" else self.manifest.groups
        if values.dtype.kind == "i" and not -1 <= values.min() <= values.max() < len(names):
            raise UserError(
                f"the dataset {self.path} is damaged: its array {column} points beyond the "
                f"{len(names)} names in its manifest. {CURE}"
            )

    def close(self) -> None:
        with self._lock:
            while self._open_shards:
                self._open_shards.popitem()[1].file.close()

    @contextmanager
    def _opened(self, index: int) -> Iterator[_OpenShard]:
        shard = self.manifest.shards[index]
        with self._lock:
            try:
                if index not in self._open_shards:
                    first = int(self._first_blocks[index])
                    self._open_shards[index] = _OpenShard(self.path, shard, first)
                self._open_shards.move_to_end(index)
                if len(self._open_shards) > MOST_OPEN_FILES:
                    self._open_shards.popitem(last=False)[1].file.close()
                yield self._open_shards[index]
            except DAMAGE as error:
                raise UserError(
                    f"the shard {self.path / shard.file} cannot be read ({error}). {CURE}"
                ) from error
