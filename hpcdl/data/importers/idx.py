"""Imports MNIST's IDX format, plain or gzipped."""

import gzip
import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, cast

import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.importers.arrays import Arrays
from hpcdl.data.importers.common import Watcher
from hpcdl.data.importers.streams import DEFLATE_RATIO, ArrayStream
from hpcdl.data.labels import guess_task
from hpcdl.data.manifest import TaskName
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError
from hpcdl.files import explained

TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def import_idx(
    images: Path,
    labels: Path,
    out: Path,
    task: TaskName | None = None,
    watcher: Watcher = Watcher(),
) -> None:
    """Import a pair of IDX files.

    Args:
        images: The file of inputs.
        labels: The file of labels.
        out: The new dataset's folder.
        task: The task. By default it is guessed from the labels.
        watcher: Receives the progress.

    Raises:
        UserError: If a file is damaged, or the two do not match.
    """
    if task is None:
        with _opened(labels) as y:
            task = "classify" if y.dtype.itemsize == 1 else guess_task(y.pieces())
    with _opened(images) as x, _opened(labels) as y:
        if len(x.shape) == 1 and len(y.shape) > 1:
            raise UserError(f"{images} holds labels and {labels} images. Give the images first.")
        x.check_paired(y)
        with ShardWriter(out, task=task) as writer:
            writer.import_report.count("samples", x.shape[0])
            for inputs, targets, _ in Arrays(x, y).pieces(watcher.progress):
                writer.append(inputs, targets, source=str(images))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    with explained("read", path):
        try:
            yield
        except (EOFError, zlib.error, gzip.BadGzipFile, struct.error) as error:
            raise UserError(
                f"{path} is truncated or damaged ({error}). Download it again."
            ) from error


@contextmanager
def _opened(path: Path) -> Iterator[ArrayStream]:
    with explained("read", path):
        file = path.open("rb")
    with file:
        with _explained(path):
            is_gzip = file.peek(2)[:2] == b"\x1f\x8b"
            stream = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file
            magic = stream.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in TYPES:
                raise UserError(f"{path} is not an IDX file: it starts with {magic!r}.")
            shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
            size = path.stat().st_size if path.is_file() else math.inf  # a pipe has none
        room = size * DEFLATE_RATIO if is_gzip else size
        array = ArrayStream.from_bytes(str(path), shape, np.dtype(TYPES[magic[2]]), stream, room)
        left = shape[0]

        def take(rows: int) -> HostArray:
            nonlocal left
            with _explained(path):
                values = array.take(rows)
                left -= rows
                if not left and stream.read(1):  # reaching the end also checks gzip's checksum
                    raise UserError(f"{path} is longer than its header says. Is it damaged?")
            return values

        yield replace(array, take=take)
