"""Writes HDF5 files straight to disk, whole or not at all, and seals them with a checksum."""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import h5py

from hpcdl.files import explained, written_whole
from hpcdl.native.backends.base import HostArray

USER_BLOCK = 512  # bytes that HDF5 leaves to us; they begin with the SHA-256 of the rest
SIGNATURE = b"\x89HDF"


class _Draft(io.FileIO):
    """HDF5 does not come back cleanly from a full disk, so the error is kept from it."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data)
        while left and not self.error:
            with self._keeping_errors():
                left = left[super().write(left) :]
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        with self._keeping_errors():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


@contextmanager
def new_file(
    path: Path, sealed: bool = False, when_written: Callable[[], None] = lambda: None
) -> Iterator[h5py.File]:
    """`when_written` is called once the arrays are free, before the slow checksum and sync."""
    with written_whole(path) as name, _Draft(name, "w+") as draft:
        try:
            with h5py.File(draft, "w", userblock_size=USER_BLOCK if sealed else None) as file:
                yield file
            when_written()
            if sealed:
                digest = _digest(draft)
                draft.seek(0)
                draft.write(digest)
        finally:
            if draft.error:
                raise draft.error


def is_sealed(path: Path) -> bool:
    with explained("read", path), path.open("rb") as raw:
        return raw.read(USER_BLOCK + len(SIGNATURE))[USER_BLOCK:] == SIGNATURE


def is_whole(path: Path) -> bool:
    """Of a sealed file. Ask before opening it, since HDF5 can crash on a damaged one."""
    with explained("read", path), path.open("rb") as raw:
        return raw.read(64) == _digest(raw)


def arrays_in(group: h5py.Group, prefix: str = "") -> Iterator[tuple[str, HostArray]]:
    """Each array at any depth, read when its turn comes."""
    for name, entry in group.items():
        if isinstance(entry, h5py.Group):
            yield from arrays_in(entry, f"{prefix}{name}/")
        else:
            yield prefix + name, entry[...]


def _digest(raw: IO[bytes] | io.FileIO) -> bytes:
    raw.seek(USER_BLOCK)
    return hashlib.file_digest(raw, "sha256").hexdigest().encode()  # type: ignore[arg-type]
