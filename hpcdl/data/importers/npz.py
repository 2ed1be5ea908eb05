"""Reads NumPy's npz files by streaming each array from the archive. Nothing is unpickled."""

import math
import shutil
import tempfile
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from hpcdl.data.import_report import ImportReport
from hpcdl.data.importers.streams import DEFLATE_RATIO, ArrayStream
from hpcdl.errors import UserError
from hpcdl.files import explained

COMPRESSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: DEFLATE_RATIO}  # the largest ratios


class NpzFile:
    def __init__(self, archive: zipfile.ZipFile, size: int, held: ExitStack) -> None:
        self._archive, self._size, self._held = archive, size, held

    def names(self) -> list[str]:
        members = self._archive.namelist()
        return [name.removesuffix(".npy") for name in members if name.endswith(".npy")]

    def has(self, key: str) -> bool:
        return key in self.names()

    def stream(self, key: str, transpose: bool, report: ImportReport | None = None) -> ArrayStream:
        name, member = f"{self._archive.filename}[{key}]", self._archive.getinfo(f"{key}.npy")
        stream = self._held.enter_context(self._archive.open(member))
        try:
            is_first = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            with warnings.catch_warnings(action="ignore"):  # NumPy warns of headers from Python 2
                shape, fortran_order, dtype = read_header(stream)
        except (ValueError, TypeError, IndexError, SyntaxError, tokenize.TokenError) as error:
            raise UserError(f"{name} has a damaged header ({error}).") from error
        if dtype.kind not in "biufSU":
            message = f"{name} has the type {dtype}. Save a plain array of real numbers or text."
            if dtype.hasobject:
                message += " Python objects would have to be unpickled, which can run code."
            raise UserError(message)
        if math.prod(shape) * dtype.itemsize != member.file_size - stream.tell():
            raise UserError(f"{name} does not have the size that its header gives. Is it damaged?")
        shape = tuple(map(int, shape[::-1] if transpose else shape)) or (1,)
        room = self._size * COMPRESSION.get(member.compress_type, math.inf)
        array = ArrayStream.from_bytes(name, shape, dtype, stream, room)
        if fortran_order == transpose:
            return array
        # Its rows are scattered through the file, so they cannot be streamed from a zip.
        scratch = self._held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(stream, scratch)
        scratch.flush()
        return ArrayStream.from_array(name, np.memmap(scratch, dtype, "r", shape=shape, order="F"))


@contextmanager
def open_npz(path: Path) -> Iterator[NpzFile]:
    try:
        with explained("read", path), zipfile.ZipFile(path) as archive, ExitStack() as held:
            yield NpzFile(archive, path.stat().st_size, held)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise UserError(
            f"{path} is not a valid npz file ({error}). Save it with numpy.savez."
        ) from error
