"""NumPy's npz files. Arrays are streamed from the archive, and nothing is unpickled."""

import math
import re
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from hpcdl.backends.base import HostArray
from hpcdl.data.importers.arrays import ArrayStream, Progress, append_streams, no_progress
from hpcdl.data.labels import guess_task
from hpcdl.data.manifest import TaskName
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, some
from hpcdl.files import explained

DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


def import_npz(
    paths: Sequence[Path],
    out: Path,
    x_key: str = "x",
    y_key: str | None = "y",
    group_pattern: str | None = None,
    task: TaskName | None = None,
    progress: Progress = no_progress,
) -> None:
    """With no `y_key` the samples are unlabelled."""
    groups = [group_of(path, group_pattern) if group_pattern else None for path in paths]
    if y_key and task is None:
        task = guess_task(_all_labels(paths, y_key))
    with ShardWriter(out, task=task) as writer:
        for index, (path, group) in enumerate(zip(paths, groups, strict=True)):

            def file_progress(share: float, done: int = index) -> None:
                progress((done + share) / len(paths))

            with ExitStack() as stack:
                x = stack.enter_context(_opened(path, x_key, "--x"))
                y = stack.enter_context(_opened(path, y_key, "--y")) if y_key else None
                append_streams(writer, x, y, str(path), group, file_progress)


def group_of(path: Path, pattern: str) -> str:
    """The subject or speaker in a file's name: the pattern's first group."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--group {pattern!r} is not a regular expression: {error}.") from error
    if not expression.groups:
        raise UserError(f"--group {pattern!r} needs parentheses round the subject's part.")
    match = expression.search(path.name)
    if not match or not match[1]:
        raise UserError(f"--group {pattern!r} finds no subject in the name {path.name}.")
    return match[1]


def _all_labels(paths: Sequence[Path], key: str) -> Iterator[HostArray]:
    for path in paths:
        with _opened(path, key, "--y") as y:
            yield from y.pieces()


@contextmanager
def _opened(path: Path, key: str, option: str) -> Iterator[ArrayStream]:
    try:
        with explained("read", path), zipfile.ZipFile(path) as archive, ExitStack() as stack:
            yield _member(archive, _member_name(archive, key, option), stack)
    except DAMAGE as error:
        raise UserError(
            f"{path} is not a whole npz file ({error}). Save it with numpy.savez."
        ) from error


def _member_name(archive: zipfile.ZipFile, key: str, option: str) -> str:
    keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    matches = [key] if key in keys else [each for each in keys if each.lower() == key.lower()]
    if len(matches) != 1:
        raise UserError(
            f"{archive.filename} has no array {key!r}. It holds: {some(keys) or 'none'}. "
            f"Name one with {option}."
        )
    return f"{matches[0]}.npy"


def _member(archive: zipfile.ZipFile, member: str, stack: ExitStack) -> ArrayStream:
    name = f"{archive.filename}[{member.removesuffix('.npy')}]"
    stream = stack.enter_context(archive.open(member))
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise UserError(f"{name} has a damaged header ({error}).") from error
    if dtype.kind not in "biufSU":
        raise UserError(
            f"{name} has the type {dtype}. Save a plain array of numbers or text: "
            "Python objects would have to be unpickled, which can run code."
        )
    if math.prod(shape) * dtype.itemsize != archive.getinfo(member).file_size - stream.tell():
        raise UserError(f"{name} does not have the size that its header gives. Is it damaged?")
    array = ArrayStream.from_bytes(name, shape, dtype, stream)
    if not fortran_order:
        return array
    # Its rows are scattered through the file, so they cannot be streamed from a zip.
    scratch = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, scratch)
    scratch.flush()
    return ArrayStream.from_array(name, np.memmap(scratch, dtype, "r", shape=shape, order="F"))
