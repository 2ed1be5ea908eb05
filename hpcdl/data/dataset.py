"""Reads a stored dataset, or a subset of one, in the column and class order of a model."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.alignment import Alignment, Mismatch, align, fits_task, target_places
from hpcdl.data.manifest import Schema, Source
from hpcdl.data.scaling import Scaling, quiet_moments
from hpcdl.data.shards import ShardStore
from hpcdl.errors import UserError, some
from hpcdl.files import PathLike


class Dataset:
    """A stored dataset, whose items are samples, recordings or utterances.

    The rows of all items are numbered consecutively. Indices given to any method must be ascending.

    Args:
        path: The dataset's folder.

    Raises:
        UserError: If the folder has no valid manifest. A damaged shard is reported when it is read.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.store = ShardStore(self.path)
        self.manifest = self.store.manifest
        self.schema = self.manifest.schema
        self.selection: HostArray | None = None  # the stored items in this subset; None means all
        self.is_sequences = self.schema.kind != "samples"
        self._class_numbers: HostArray | None = None
        self._alignment = Alignment()
        self._quiet: dict[int, tuple[tuple[float, ...], ...]] = {}  # by the id of each source
        self._source_starts = np.cumsum([0, *(each.rows for each in self.manifest.sources)])
        self._set_sequences(self.manifest.sources if self.is_sequences else ())

    def _set_sequences(self, sequences: Sequence[Source]) -> None:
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
        """The number of things that are predicted: samples, steps or whole utterances."""
        return len(self) if self.schema.kind == "utterances" else self.rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.close()

    def select(self, items: HostArray) -> Self:
        """Return the subset that has only these items."""
        part = copy.copy(self)
        part.selection = items if self.selection is None else self.selection[items]
        part._set_sequences([self.sequences[item] for item in items] if self.is_sequences else ())
        return part

    def rows_of(self, start: int, stop: int) -> HostArray:
        """Return the rows of the items from `start` up to `stop`."""
        return np.arange(*(self.starts[[start, stop]] if self.is_sequences else (start, stop)))

    def inputs(self, rows: HostArray, out: HostArray | None = None) -> HostArray:
        """Read the inputs of some rows. `out` is an earlier result whose memory may be reused."""
        if self._alignment.inputs is None:
            x = self.store.read("x", self._stored(rows), out)
        else:
            x = self.store.read("x", self._stored(rows)).take(self._alignment.inputs, axis=-1)
            x[..., np.less(self._alignment.inputs, 0)] = 0  # categories or gaps that it lacks
        if self._alignment.shift is not None:
            x = (x + self._alignment.shift).astype(np.float32)
        if self.manifest.schema.gaps and self.schema.medians:
            np.copyto(x, self.schema.medians, where=np.isnan(x))
        return x

    def labels(self, rows: HostArray) -> HostArray:
        """Read class numbers, with -1 for a missing one, or targets, with NaN for a missing one."""
        y = self._stored_labels(rows)
        if self.schema.task != self.manifest.schema.task:  # targets that are used as labels
            invalid = y[(y != 0) & (y != 1) & ~np.isnan(y)]
            if len(invalid):
                raise UserError(
                    f'{self.path} has the target {invalid[0]:g}, but the loss "binary" needs 0 '
                    "or 1."
                )
        if self._alignment.targets:
            return y.take(self._alignment.targets, axis=1)
        return y if self._class_numbers is None else self._class_numbers[y]

    def _stored_labels(self, rows: HostArray) -> HostArray:
        """Targets that have offsets come back whole, as float64."""
        y, offsets = self.store.read("y", self._stored(rows)), self.manifest.schema.target_offsets
        return y + np.array(offsets) if offsets else y

    def weights(self, rows: HostArray) -> HostArray | None:
        return self.store.read("weight", self._stored(rows)) if self.manifest.weighted else None

    @property
    def unknown_categories(self) -> Sequence[str]:
        """The categories in this data that the model was not trained on."""
        return self._alignment.unknown

    def all_labels(self) -> HostArray | list[str]:
        """Return every sample's label, in the form that a task's metrics take."""
        if self.schema.kind == "utterances":
            return [each.text or "" for each in self.sequences]
        return self.labels(np.arange(self.rows))

    def truths(self) -> HostArray | None:
        """Return every sample's class name, targets or text, or None if the task differs."""
        own = self.manifest.schema
        if not fits_task(own, self.schema):
            return None
        if own.task == "transcribe":
            return np.array(self.all_labels(), object)
        y = self._stored_labels(np.arange(self.rows))
        if own.has_classes:
            return np.asarray(np.array([*own.classes, ""])[y])  # -1 has no name
        try:
            return y[:, target_places(self.path, own, self.schema) or slice(None)]
        except Mismatch:
            return None

    def per_sample(self, values: HostArray) -> HostArray:
        """Repeat each item's value for each of its samples."""
        return values.repeat(self.lengths) if self.schema.kind == "recordings" else values

    def groups(self) -> HostArray:
        """Return each item's index into the manifest's groups."""
        if self.is_sequences:
            return np.array([each.group for each in self.sequences])
        return self.store.read("group", self._stored(np.arange(self.rows)))

    def fingerprint(self) -> str:
        """Return a hash of the stored data that does not depend on the names of its files."""
        manifest = self.manifest
        sequences = [(each.rows, each.group, each.text) for each in self.sequences]
        facts = [each.sha256 for each in manifest.shards], manifest.schema.classes, sequences
        offsets = *manifest.schema.offsets, *manifest.schema.target_offsets
        return hashlib.sha256(msgspec.json.encode([*facts, *offsets])).hexdigest()

    def checksum(self) -> str:
        """Return a hash of the whole manifest, which is the same for every subset."""
        return hashlib.sha256(msgspec.json.encode(self.manifest)).hexdigest()

    def origins(self) -> Iterator[tuple[str, int]]:
        """Yield each sample's source file and its position in that file."""
        is_whole = self.schema.kind == "utterances"
        rows = self._stored(self.starts[:-1] if is_whole else np.arange(self.rows))
        sources = np.searchsorted(self._source_starts, rows, side="right") - 1
        names = (self.manifest.sources[index].name for index in sources.tolist())
        return zip(names, (rows - self._source_starts[sources]).tolist(), strict=True)

    def conformed(self, schema: Schema, labelled: bool = True) -> Self:
        """Return this dataset with its inputs, targets and classes in a model's order."""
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
        """Return the normalisation of one recording, which may use its own statistics."""
        if not scaling.per_sequence:
            return scaling
        source = self.sequences[item]
        is_untrimmed = scaling.untrimmed and source.untrimmed
        own = source.untrimmed if is_untrimmed else (source.mean, source.deviation)
        moments = np.array(self._quiet_moments(item) if scaling.quiet else own)
        mean, deviation = moments.astype(np.float32)[:, self._alignment.inputs or slice(None)]
        return Scaling(mean, deviation, scaling.clip)

    def _quiet_moments(self, item: int) -> tuple[tuple[float, ...], ...]:
        source, rows = self.sequences[item], self.rows_of(item, item + 1)
        if source.untrimmed and not source.quiet:
            raise UserError(
                f"{self.path} lacks the quietest stretch of {source.name}, which the model is "
                "normalised by. Import it again, and without --trim-wake if it is very long."
            )
        if not (source.quiet or id(source) in self._quiet):
            x = self.store.read("x", self._stored(rows))
            self._quiet[id(source)] = quiet_moments(x).as_tuples()
        return source.quiet or self._quiet[id(source)]

    def group_names(self) -> list[str]:
        """Return the names of the groups that occur in this subset."""
        names = self.manifest.groups
        is_all = self.selection is None or not names
        return list(names) if is_all else [names[each] for each in np.unique(self.groups())]

    def _stored(self, rows: HostArray) -> HostArray:
        """Convert this subset's row numbers to those of the stored dataset."""
        if self.selection is None:
            return rows
        if not self.is_sequences:
            return np.asarray(self.selection[rows])
        items = np.searchsorted(self.starts, rows, side="right") - 1
        return np.asarray(rows - self.starts[items] + self._source_starts[self.selection[items]])
