"""Reads, validates and writes a dataset's manifest.json, which docs/formats.md describes."""

import math
import re
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct

from hpcdl.data import HostArray
from hpcdl.data.import_report import ImportReport
from hpcdl.data.preprocessing import Preprocessing
from hpcdl.errors import UserError
from hpcdl.files import check_seal, check_version, explained, open_text, sealed_json

FORMAT = "hpcdl-dataset"
VERSION = 3
MANIFEST = "manifest.json"
MOST_AXES = 32  # HDF5's limit for an array, counting the axis of rows

Kind = Literal["samples", "recordings", "utterances"]
TaskName = Literal["classify", "regress", "transcribe", "multilabel", "segment"]
LabelType = Literal["str", "int", "float", "bool"]
CLASS_TASKS = "classify", "segment"
TARGET_TASKS = "regress", "multilabel"


class Schema(Struct, frozen=True):
    """The description of a dataset that a model needs, and stores with its weights."""

    shape: tuple[int, ...]  # of one row: a sample, a recording's step or an utterance's frame
    task: TaskName | None  # None where there are no labels
    classes: tuple[str, ...] = ()  # for "transcribe", the alphabet
    targets: tuple[str, ...] = ()  # one name per regression output
    features: tuple[str, ...] = ()  # column names, where the source had them
    kind: Kind = "samples"
    preprocessing: Preprocessing | None = None
    units: tuple[str, ...] = ()  # one for each channel, or one for all inputs; "" means unknown
    target_units: tuple[str, ...] = ()
    label_type: LabelType = "str"  # the type of the labels that were imported
    target_shape: tuple[int, ...] = ()  # of a mask, or of a field with its channels last
    categories: dict[str, tuple[str, ...]] = {}  # by column; each is a feature of 0 or 1
    offsets: tuple[float, ...] = ()  # subtracted from each feature, for float32 to keep its digits
    target_offsets: tuple[float, ...] = ()  # the same for each target of a regression
    gaps: tuple[str, ...] = ()  # columns with missing inputs; a feature of 0 or 1 marks those
    medians: tuple[float, ...] = ()  # of a model: what fills each feature, after its offset

    @property
    def has_classes(self) -> bool:
        """Whether each sample, step or pixel has one class."""
        return self.task in CLASS_TASKS

    @property
    def has_targets(self) -> bool:
        """Whether each row has a number for each name in `targets`."""
        return self.task in TARGET_TASKS

    @property
    def regressed(self) -> int:
        """The number of regression outputs, which is 0 for other tasks."""
        return len(self.targets) if self.task == "regress" else 0

    @property
    def indicators(self) -> dict[str, tuple[str, str]]:
        """The column and the category of each one-hot feature, by the feature's name."""
        pairs = ((column, each) for column, own in self.categories.items() for each in own)
        return {indicator_name(*pair): pair for pair in pairs}

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of the table that the features came from."""
        indicators, marks = self.indicators, self.marks
        given = (each for each in self.features if each not in marks)
        return tuple(dict.fromkeys(indicators.get(each, [each])[0] for each in given))

    @property
    def marks(self) -> dict[str, str]:
        """The column of each feature that marks missing inputs, by the feature's name."""
        return {mark_name(column): column for column in self.gaps}

    def feature_sources(self) -> tuple[HostArray, HostArray]:
        """Return each feature's place in a row without marks, and whether it is a mark."""
        marks = self.marks
        places = {name: at for at, name in enumerate(e for e in self.features if e not in marks)}
        sources = [places[marks.get(name, name)] for name in self.features]
        return np.array(sources), np.array([name in marks for name in self.features])


def mark_name(column: str) -> str:
    return f"{column} is missing"


def indicator_name(column: str, category: str) -> str:
    return f"{column}={category}"


def target_names(schema: Schema) -> tuple[str, ...]:
    """Return the name of each target, or of each channel if the targets form a field."""
    if not schema.target_shape:
        return schema.targets
    return tuple(each.removesuffix("[0]") for each in schema.targets[: schema.target_shape[-1]])


def grid_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of an image or a volume without its channels, or () for a vector."""
    return shape if len(shape) == 2 else shape[:-1]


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
    untrimmed: tuple[tuple[float, ...], ...] = ()  # the mean and deviation before --trim-wake
    quiet: tuple[tuple[float, ...], ...] = ()  # the same, of the quietest stretch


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
    import_report: ImportReport = msgspec.field(default_factory=ImportReport, name="account")
    weighted: bool = False  # each row has a weight


class _Header(Struct):
    format: str
    version: int


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_bytes(sealed_json(manifest))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with explained("read", path):
        if not path.exists():
            state = f"has no {MANIFEST}" if folder.exists() else "does not exist"
            raise UserError(f"the dataset {folder} {state}. Create one with `hpcdl import`.")
    with open_text(path, is_ours=True) as file:
        text = file.read()
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise UserError(f"{path} describes a {header.format!r}, not a dataset.")
        check_version(path, header.version, VERSION)
        manifest = msgspec.json.decode(text, type=Manifest)
        _check_claims(manifest)
        check_seal(text)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error}). Import the dataset again.") from error
    return manifest


def _check_claims(manifest: Manifest) -> None:
    """Raise a ValueError if the manifest contradicts itself.

    Every size is bounded by the shards' sizes in bytes, which ShardStore compares with the files.
    """
    schema, sources, shards = manifest.schema, manifest.sources, manifest.shards
    if not 0 < len(schema.shape) < MOST_AXES or min(schema.shape) < 1:
        raise ValueError("its shape holds nothing, or has too many axes")
    row_bytes = math.prod(schema.shape) * np.dtype(manifest.dtype).itemsize
    is_sequences = schema.kind != "samples"
    groups = range(len(manifest.groups)) if is_sequences and manifest.groups else [None]
    moments = schema.shape[-1] if schema.kind == "recordings" else 0
    pixels = math.prod(schema.target_shape)
    claims = {
        "its shards and sources do not add up to its rows": manifest.rows > 0
        and all(sum(each.rows for each in part) == manifest.rows for part in (shards, sources))
        and all(each.rows >= is_sequences for each in sources),
        "a shard's rows do not fit in its bytes": all(
            0 < each.rows * row_bytes <= each.bytes < 2**63 // len(shards) for each in shards
        ),
        "a shard is not a file in its folder": all(
            re.fullmatch(r"[^/\0]+", each.file) for each in shards
        ),
        "a checksum is not a SHA-256": all(re.fullmatch("[0-9a-f]{64}", s.sha256) for s in shards),
        "its units do not match its shape": len(schema.units) in (0, 1, schema.shape[-1])
        and len(schema.target_units) in (0, 1, len(schema.targets)),
        "its classes and their counts do not match": not schema.has_classes
        or len(set(schema.classes)) == len(schema.classes) == len(manifest.class_counts),
        "its features do not match its shape": not schema.features
        or schema.shape == (len(schema.features),),
        "its categories are not among its features": schema.indicators.keys() <= {*schema.features},
        "its gaps are not among its features": {*schema.gaps, *schema.marks} <= {*schema.features},
        "its offsets do not match its shape": not schema.offsets
        or schema.shape == (len(schema.offsets),),
        "its offsets do not match its targets": len(schema.target_offsets) in (0, schema.regressed),
        "its targets do not match their shape": min(schema.target_shape, default=1) > 0
        and (bool(schema.target_shape) or schema.task != "segment")
        and (not (schema.target_shape and schema.targets) or len(schema.targets) == pixels),
        "its task does not match its kind": schema.task is None
        or (schema.task == "transcribe") == (schema.kind == "utterances"),
        "a source's group or statistics are wrong": all(
            each.group in groups
            and len(each.mean) == len(each.deviation) == moments
            and all([*map(len, e)] in ([], [moments] * 2) for e in (each.untrimmed, each.quiet))
            for each in sources
        ),
    }
    for fault, holds in claims.items():
        if not holds:
            raise ValueError(fault)
