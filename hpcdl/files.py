"""Reading text as people save it, and writing files that appear whole or not at all."""

import codecs
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from hpcdl.errors import UserError, WriteError

PathLike = str | os.PathLike[str]

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and what a byte that does not decode becomes
_ONLY_BY_UTF_8 = re.compile(
    "[\xa0-\xff\u2010-\u203a\ufeff]"
)  # Windows-1252 text never spells these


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
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens UTF-8, UTF-16 or Windows-1252 text, with any line ending."""
    with explained("read", path):
        if path.exists() and not path.is_file() and not path.is_dir():
            raise UserError(f"{path} is a pipe or device. Save its text to a file first.")
        try:
            with path.open(encoding=_encoding(path)) as file:
                yield file
        except UnicodeError as error:
            raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8.") from error


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        is_utf_16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    if not is_utf_16 and not (odd := _line_with(_NOT_TEXT, path, "utf-8")):
        return "utf-8-sig"
    encoding = "utf-16" if is_utf_16 else "cp1252"
    if line := _line_with(_NOT_TEXT, path, encoding):
        raise UserError(
            f"{path} is not a text file: line {line} is not UTF-8, Windows-1252, or UTF-16 with a "
            "byte-order mark. Save it as UTF-8 text."
        )
    if not is_utf_16 and (line := _line_with(_ONLY_BY_UTF_8, path, "utf-8")):
        raise UserError(
            f"{path} mixes encodings: line {line} has UTF-8, and line {odd} has another. "
            "Mend the accents, and save it as UTF-8."
        )
    return encoding


def _line_with(character: re.Pattern[str], path: Path, encoding: str) -> int | None:
    line = 1
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        while block := file.read(1 << 20):
            if found := character.search(block):
                return line + block.count("\n", 0, found.start())
            line += block.count("\n")
    return None
