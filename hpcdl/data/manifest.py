"""A dataset's manifest.json. docs/formats.md describes it."""

import hashlib
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from hpcdl.errors import UserError
from hpcdl.files import explained

FORMAT = "hpcdl-dataset"
VERSION = 1
MANIFEST = "manifest.json"

TaskName = Literal["classify", "regress"]


class Schema(Struct, frozen=True):
    """What a model must know of its data."""

    shape: tuple[int, ...]  # of one input
    task: TaskName | None  # None where there are no labels
    classes: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()  # one name per regression output
    features: tuple[str, ...] = ()  # column names, where the source had them


class Shard(Struct, frozen=True):
    file: str
    samples: int
    bytes: int
    sha256: str


class Source(Struct):
    """A run of consecutive samples that came from one file."""

    name: str
    samples: int


class Manifest(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    samples: int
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
        if header.version > VERSION:
            raise UserError(
                f"{path} has format version {header.version}, and this hpcdl reads up to "
                f"{VERSION}. Upgrade hpcdl."
            )
        manifest = msgspec.json.decode(text, type=Manifest)
        if not 0 < manifest.samples == sum(shard.samples for shard in manifest.shards):
            raise ValueError("its shards do not add up to its samples")
    except (msgspec.DecodeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Import the dataset again.") from error
    return manifest
