"""A dataset's manifest.json. docs/formats.md describes it."""

import hashlib
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from hpcdl.data.preprocessing import Preprocessing
from hpcdl.errors import UserError
from hpcdl.files import check_version, explained

FORMAT = "hpcdl-dataset"
VERSION = 1
MANIFEST = "manifest.json"

Kind = Literal["samples", "recordings", "utterances"]
TaskName = Literal["classify", "regress", "transcribe"]


class Schema(Struct, frozen=True):
    """What a model must know of its data."""

    shape: tuple[int, ...]  # of one row: a sample, a recording's step or an utterance's frame
    task: TaskName | None  # None where there are no labels
    classes: tuple[str, ...] = ()  # for "transcribe", the alphabet
    targets: tuple[str, ...] = ()  # one name per regression output
    features: tuple[str, ...] = ()  # column names, where the source had them
    kind: Kind = "samples"
    preprocessing: Preprocessing | None = None


class Shard(Struct, frozen=True):
    file: str
    rows: int
    bytes: int
    sha256: str


class Source(Struct, omit_defaults=True, gc=False):
    """Consecutive rows from one file: some samples, one recording or one utterance."""

    name: str
    rows: int
    group: int | None = None  # sequences only; samples have theirs in the shards
    text: str | None = None
    mean: tuple[float, ...] = ()  # a recording's own, for each feature or channel
    deviation: tuple[float, ...] = ()


class Manifest(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    rows: int
    dtype: Literal["uint8", "float32"]
    schema: Schema
    class_counts: tuple[int, ...]
    groups: tuple[str, ...]
    sources: tuple[Source, ...]
    shards: tuple[Shard, ...]


class _Header(Struct):
    format: str
    version: int


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with explained("read", path):
        if not path.exists():
            state = f"has no {MANIFEST}" if folder.exists() else "does not exist"
            raise UserError(f"the dataset {folder} {state}. `hpcdl import` makes datasets.")
        text = path.read_bytes()
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise UserError(f"{path} describes a {header.format!r}, not a dataset.")
        check_version(path, header.version, VERSION)
        manifest = msgspec.json.decode(text, type=Manifest)
        totals = {sum(each.rows for each in part) for part in (manifest.shards, manifest.sources)}
        if not manifest.rows or totals != {manifest.rows}:
            raise ValueError("its shards and sources do not add up to its rows")
    except (msgspec.DecodeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Import the dataset again.") from error
    return manifest
