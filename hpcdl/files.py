"""Reading text as people save it, and writing files that appear whole or not at all."""

import codecs
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import TextIO

from hpcdl.errors import UserError, WriteError

PathLike = str | os.PathLike[str]

text_encoding: ContextVar[str | None] = ContextVar("text_encoding", default=None)  # --encoding
_FOUND = ("utf-8", "utf-8-sig", "utf-16", "cp1252")  # a wider guess would misread short files
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and what a byte that does not decode becomes
_ONLY_BY_UTF_8 = re.compile("[\xa0-\xff\u2010-\u203a\ufeff]")  # Windows-1252 never spells these


def cache_folder(purpose: str) -> Path:
    """Where things that can be made again are kept."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HPCDL_CACHE") or user_cache / "hpcdl", purpose)


@contextmanager
def explained(action: str, path: PathLike) -> Iterator[None]:
    """Turns an operating system's error into 'cannot <action> <path>: <cause>'."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        kind = WriteError if action.startswith("write") else UserError
        raise kind(f"cannot {action} {path}: {cause}") from error


def check_version(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this hpcdl reads up to {newest}. "
            "Upgrade hpcdl."
        )


def draft_path(path: Path) -> Path:
    """A hidden name beside `path` that no process on any host shares."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.partial")


def flush_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _flush_folder(folder: Path) -> None:
    """Or a crash could undo a rename in it. Not every file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yields a name to write a file or folder under, which becomes `path` if all goes well."""
    draft = draft_path(path)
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
    with explained("write", folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} already exists. Choose another name, or remove it first.")


@contextmanager
def open_text(path: Path, is_ours: bool = False) -> Iterator[TextIO]:
    """Opens text with any line ending. --encoding does not apply to a file that hpcdl wrote."""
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


@cache  # for each version of a file, as a table is opened several times
def _encoding(path: Path, version: object) -> str:
    with path.open("rb") as file:
        blocks = iter(partial(file.read, 1 << 16), b"")
        sample = next((each for each in blocks if not each.isascii()), b"") + next(blocks, b"")
    encoding = codecs.lookup(found := _guess(sample) if sample else "utf-8").name
    # The guess rests on a sample, and a wrong one would change labels in silence.
    if line := _line_with(_NOT_TEXT, path, encoding):
        raise UserError(
            f"{path} is not a text file: line {line} is not UTF-8, Windows-1252, or UTF-16 with a "
            "byte-order mark. Save it as UTF-8 text, or give its --encoding."
        )
    if encoding == "cp1252" and (line := _line_with(_ONLY_BY_UTF_8, path, "utf-8")):
        odd = _line_with(_NOT_TEXT, path, "utf-8")
        raise UserError(
            f"{path} mixes encodings: line {line} has UTF-8, and line {odd} has another. "
            "Mend the accents and save it as UTF-8, or give its --encoding."
        )
    if not encoding.startswith("utf-8"):
        print(f"Note: {path} is read as {found}. If it is not, give --encoding.", file=sys.stderr)
    return encoding


def _guess(sample: bytes) -> str:
    import chardet  # slow to load, and most files are ASCII

    # ASCII tells nothing, and a Ctrl-Z or a header such as "ID3" would pass for a binary file.
    text = re.sub(b"[\0-\x7f]", b" ", sample + b" ")
    return chardet.detect(text, max_bytes=99_999, include_encodings=_FOUND)["encoding"] or "utf-8"


def _line_with(character: re.Pattern[str], path: Path, encoding: str) -> int | None:
    line = 1
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        while block := file.read(1 << 20):
            if found := character.search(block):
                return line + block.count("\n", 0, found.start())
            line += block.count("\n")
    return None
