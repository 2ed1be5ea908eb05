"""Reads text files in the common encodings, and writes files atomically."""

import codecs
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from itertools import filterfalse
from pathlib import Path
from typing import TextIO

import msgspec

from hpcdl.errors import UserError, WriteError

SEAL = "checksum"
PathLike = str | os.PathLike[str]

text_encoding: ContextVar[str | None] = ContextVar("text_encoding", default=None)  # --encoding
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")  # a wider choice would misread short files
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or the stand-in for a byte that does not decode


def cache_folder(purpose: str) -> Path:
    """Return the folder for cached files of one kind, which can always be made again."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HPCDL_CACHE") or user_cache / "hpcdl", purpose)


@contextmanager
def explained(action: str, path: PathLike) -> Iterator[None]:
    """Turn an OSError into a UserError that reads 'cannot <action> <path>: <cause>'."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        kind = WriteError if action.startswith("write") else UserError
        raise kind(f"cannot {action} {path}: {cause}") from error


def checksum_of(value: object) -> str:
    """Of an object as JSON, whatever its spacing and the order of its keys."""
    return _checksum(msgspec.json.decode(msgspec.json.encode(value)))


def _checksum(fields: object) -> str:
    return hashlib.sha256(msgspec.json.encode(fields, order="sorted")).hexdigest()


def sealed_json(value: object, indent: int = 2) -> bytes:
    """Returns an object as JSON, with its checksum among its keys."""
    fields = msgspec.json.decode(msgspec.json.encode(value))
    text = msgspec.json.encode(fields | {SEAL: _checksum(fields)})
    return msgspec.json.format(text, indent=indent) + b"\n"


def check_seal(text: str | bytes) -> None:
    """Raises a ValueError if a JSON object has a checksum, and has changed since."""
    fields = msgspec.json.decode(text)
    if SEAL in fields and fields.pop(SEAL) != _checksum(fields):
        raise ValueError("it does not match its checksum")


def check_version(path: Path, version: int, newest: int) -> None:
    """Refuse a file whose format is newer than this version of hpcdl can read."""
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this hpcdl reads up to {newest}. "
            "Upgrade hpcdl."
        )


def flush_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _flush_folder(folder: Path) -> None:
    """Make a rename in the folder survive a crash, where the file system supports that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, and rename it to `path` on success."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.partial")  # unique across hosts
    try:
        with explained("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            if draft.is_file():
                flush_to_disk(draft)
            draft.replace(path)
            _flush_folder(path.parent)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        elif draft.exists():
            draft.unlink()


def refuse_occupied(folder: Path) -> None:
    """Raise a UserError unless `folder` is absent or empty."""
    with explained("write", folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} already exists. Choose another name, or remove it first.")


@contextmanager
def open_text(path: Path, is_ours: bool = False) -> Iterator[TextIO]:
    """Open a text file in its detected encoding, or in the one given by --encoding.

    `is_ours` marks a file that hpcdl wrote, to which --encoding does not apply.
    """
    with explained("read", path):
        if path.exists() and not path.is_file() and not path.is_dir():
            raise UserError(f"{path} is a pipe or device. Save its text to a file first.")
        given, status = None if is_ours else text_encoding.get(), path.stat()
        try:
            encoding = given or _encoding(path, (status.st_ino, status.st_size, status.st_ctime_ns))
            with path.open(encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
                yield file
        except UnicodeError as error:
            raise UserError(
                f"{path} is not text in {given or 'a known encoding'}. Save it as UTF-8, or give "
                "its --encoding."
            ) from error


@cache  # for each version of a file, since a table is opened several times
def _encoding(path: Path, version: object) -> str:
    encoding = "utf-8"
    if sample := _non_ascii_sample(path):
        import chardet  # slow to load, and most files are plain ASCII

        # The answer is None for a binary file, which the check below then refuses.
        encoding = chardet.detect(sample, include_encodings=ENCODINGS)["encoding"] or encoding
    if line := first_line_with(NOT_TEXT, path, encoding):
        raise UserError(
            f"{path} is not a text file: line {line} is not UTF-8, Windows-1252, or UTF-16 with a "
            "byte-order mark, or it has a NUL byte. Save it as UTF-8, or give its --encoding."
        )
    codec = codecs.lookup(encoding).name
    if not codec.startswith("utf-8"):
        note = f"Note: {path} is read as {encoding}. If it is not, give --encoding."
        print(note, file=sys.stderr)
    return codec


def _non_ascii_sample(path: Path) -> bytes:
    """Return the first bytes that can tell one encoding from another, however far in they are."""
    with path.open("rb") as file:
        blocks = iter(partial(file.read, 1 << 16), b"")
        sample = next(filterfalse(bytes.isascii, blocks), b"") + next(blocks, b"")
    # ASCII is blanked out, since a header such as "ID3" would pass for a binary file's signature.
    return re.sub(b"[\0-\x7f]", b" ", sample + b" ")[:100_000] if sample else b""


def first_line_with(character: re.Pattern[str], path: Path, encoding: str) -> int | None:
    """Return the number of the first line that has such a character, if any has."""
    line = 1
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        while block := file.read(1 << 20):
            if found := character.search(block):
                return line + block.count("\n", 0, found.start())
            line += block.count("\n")
    return None
