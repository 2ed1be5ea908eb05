"""A dataset, or a part of one, as a model sees it."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from hpcdl.data.alignment import Alignment, Mismatch, align, fits_task, target_places
from hpcdl.data.manifest import Schema, Source
from hpcdl.data.scaling import Scaling
from hpcdl.data.shards import ShardStore
from hpcdl.errors import UserError, some
from hpcdl.files import PathLike
from hpcdl.native.backends.base import HostArray


class Dataset:
    """Its items are samples, recordings or utterances. Their rows are numbered end to end.

    Indices given to any method must ascend.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.store = ShardStore(self.path)
        self.manifest = self.store.manifest
        self.schema = self.manifest.schema
        self.selection: HostArray | None = None  # the stored items in this part; None is all
        self.is_sequences = self.schema.kind != "samples"
        self._class_numbers: HostArray | None = None
        self._alignment = Alignment()
        self._source_starts = np.cumsum([0, *(each.rows for each in self.manifest.sources)])
        self._use(self.manifest.sources if self.is_sequences else ())

    def _use(self, sequences: Sequence[Source]) -> None:
        self.sequences = sequences
        self.lengths = np.array([each.rows for each in sequences], np.int64)
        self.starts = np.cumsum([0, *self.lengths])

    def __len__(self) -> int:
        return len(self.sequences) if self.is_sequences else self.rows

    @property
    def rows(self) -> int:
        if self.is_sequences:
            return int(self.starts[-1])
        return self.manifest.rows if self.selection is None else len(self.selection)

    @property
    def samples(self) -> int:
        """What is counted and predicted: a sample, a recording's step or a whole utterance."""
        return len(self) if self.schema.kind == "utterances" else self.rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.close()

    def select(self, items: HostArray) -> Self:
        part = copy.copy(self)
        part.selection = items if self.selection is None else self.selection[items]
        part._use([self.sequences[item] for item in items] if self.is_sequences else ())
        return part

    def rows_of(self, start: int, stop: int) -> HostArray:
        """The rows of a range of items."""
        return np.arange(*(self.starts[[start, stop]] if self.is_sequences else (start, stop)))

    def inputs(self, rows: HostArray, out: HostArray | None = None) -> HostArray:
        """`out` is an earlier result, at least as long, whose memory may be used again."""
        if self._alignment.inputs is None:
            return self.store.read("x", self._stored(rows), out)
        x = self.store.read("x", self._stored(rows)).take(self._alignment.inputs, axis=-1)
        x[..., np.less(self._alignment.inputs, 0)] = 0  # categories that this data lacks
        return x

    def labels(self, rows: HostArray) -> HostArray:
        """Class numbers, of which -1 is missing, or targets, of which NaN is."""
        y = self.store.read("y", self._stored(rows))
        if self.schema.task != self.manifest.schema.task and len(odd := y[y * (y - 1) ** 2 != 0]):
            for value in odd[~np.isnan(odd)][:1]:
                raise UserError(
                    f'{self.path} has the target {value:g}, but the loss "binary" needs 0 or 1.'
                )
        if self._alignment.targets:
            return y.take(self._alignment.targets, axis=1)
        return y if self._class_numbers is None else self._class_numbers[y]

    def weights(self, rows: HostArray) -> HostArray | None:
        return self.store.read("weight", self._stored(rows)) if self.manifest.weighted else None

    @property
    def unknown_categories(self) -> Sequence[str]:
        """Its indicators that `schema` lacks."""
        return self._alignment.unknown

    def all_labels(self) -> HostArray | list[str]:
        """Every sample's label, as a task's tally takes them."""
        if self.schema.kind == "utterances":
            return [each.text or "" for each in self.sequences]
        return self.labels(np.arange(self.rows))

    def truths(self) -> HostArray | None:
        """Every sample's class name, targets or text. None if they are not of `schema`'s task."""
        own = self.manifest.schema
        if not fits_task(own, self.schema):
            return None
        if own.task == "transcribe":
            return np.array(self.all_labels(), object)
        y = self.store.read("y", self._stored(np.arange(self.rows)))
        if own.has_classes:
            return np.asarray(np.array([*own.classes, ""])[y])  # -1 has no name
        try:
            return y[:, target_places(self.path, own, self.schema) or slice(None)]
        except Mismatch:
            return None

    def per_sample(self, values: HostArray) -> HostArray:
        """Each item's value, repeated for each of its samples."""
        return values.repeat(self.lengths) if self.schema.kind == "recordings" else values

    def groups(self) -> HostArray:
        """Each item's index into the manifest's groups."""
        if self.is_sequences:
            return np.array([each.group for each in self.sequences])
        return self.store.read("group", self._stored(np.arange(self.rows)))

    def fingerprint(self) -> str:
        """Equal for the same stored data, whatever its files were called."""
        manifest = self.manifest
        sequences = [(each.rows, each.group, each.text) for each in self.sequences]
        facts = [each.sha256 for each in manifest.shards], manifest.schema.classes, sequences
        return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()

    def checksum(self) -> str:
        """Of all that is stored, whichever part this is."""
        return hashlib.sha256(msgspec.json.encode(self.manifest)).hexdigest()

    def origins(self) -> Iterator[tuple[str, int]]:
        """Each sample's file, and its position in that."""
        is_whole = self.schema.kind == "utterances"
        rows = self._stored(self.starts[:-1] if is_whole else np.arange(self.rows))
        sources = np.searchsorted(self._source_starts, rows, side="right") - 1
        names = (self.manifest.sources[index].name for index in sources.tolist())
        return zip(names, (rows - self._source_starts[sources]).tolist(), strict=True)

    def conformed(self, schema: Schema, labelled: bool = True) -> Self:
        """This dataset with its inputs, targets and classes in the order of a model's `schema`."""
        part, own = copy.copy(self), self.manifest.schema
        part.schema, part._alignment = schema, align(self.path, own, schema, labelled)
        part._class_numbers = None
        if places := part._alignment.classes:
            part._class_numbers = numbers = np.full(len(own.classes) + 1, -1, np.int32)
            numbers[places] = np.arange(len(places))
            numbers[-1] = -1  # a step that is not scored
            counts = zip(own.classes, self.manifest.class_counts, numbers, strict=False)
            if unknown := [name for name, count, number in counts if count and number < 0]:
                raise Mismatch(
                    f"{self.path} has classes that the training data lacks: {some(unknown)}.",
                    f"The model knows {some(schema.classes)}.",
                )
        return part

    def scaling_of(self, item: int, scaling: Scaling) -> Scaling:
        """That of one recording."""
        if not scaling.per_sequence:
            return scaling
        source = self.sequences[item]
        is_untrimmed = scaling.untrimmed and source.untrimmed
        moments = np.array(source.untrimmed if is_untrimmed else (source.mean, source.deviation))
        mean, deviation = moments.astype(np.float32)[:, self._alignment.inputs or slice(None)]
        return Scaling(mean, deviation, scaling.clip)

    def group_names(self) -> list[str]:
        """Of those that this part has."""
        names = self.manifest.groups
        is_all = self.selection is None or not names
        return list(names) if is_all else [names[each] for each in np.unique(self.groups())]

    def _stored(self, rows: HostArray) -> HostArray:
        if self.selection is None:
            return rows
        if not self.is_sequences:
            return np.asarray(self.selection[rows])
        items = np.searchsorted(self.starts, rows, side="right") - 1
        return np.asarray(rows - self.starts[items] + self._source_starts[self.selection[items]])


def hold_out(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """Splits off a random `fraction`: of the groups where there are some, else of the items."""
    grouped = bool(dataset.manifest.groups)
    units = dataset.groups() if grouped else np.arange(len(dataset))
    distinct = np.unique(units)
    count = max(1, round(fraction * len(distinct)))
    if count >= len(distinct):
        raise UserError(
            f"validation.fraction = {fraction} leaves nothing to train on, as {dataset.path} has "
            f"{len(distinct)} {'groups' if grouped else dataset.schema.kind}. "
            "Lower it, or use --valid."
        )
    held = np.isin(units, np.random.default_rng(seed).choice(distinct, count, replace=False))
    return dataset.select(np.flatnonzero(~held)), dataset.select(np.flatnonzero(held))
