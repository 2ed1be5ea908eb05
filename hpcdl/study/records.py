"""A study's JSON files, which each name their format and version."""

import json
from collections import Counter
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from hpcdl.errors import UserError
from hpcdl.files import check_seal, check_version, open_text, sealed_json, written_whole

VERSION = 2


class Record(Struct, frozen=True, kw_only=True, tag_field="format"):
    """A subclass's tag is its format's name."""

    version: int = VERSION


R = TypeVar("R", bound=Record)


class _Header(Struct):
    version: int = 1


def write_record(record: Record, path: Path, indent: int = 2) -> None:
    with written_whole(path) as draft:
        draft.write_bytes(sealed_json(record, indent))


def read_record(kind: type[R], path: Path, cure: str) -> R:
    with open_text(path, is_ours=True) as file:
        text = file.read()
    newest = next(e.default for e in msgspec.structs.fields(kind) if e.name == "version")
    try:
        tables = json.loads(text, object_pairs_hook=_without_repeats)
        check_version(path, msgspec.convert(tables, _Header).version, newest)
        record = msgspec.convert(tables, kind, str_keys=True)
        check_seal(text)
        return record
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UserError(f"{path} cannot be read: {error}. {cure}") from error


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"one object has the key {repeated[0]!r} twice")
    return dict(pairs)
