"""Writes a dataset in bounded memory. It appears whole or not at all."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from hpcdl.data.account import Account
from hpcdl.data.labels import (
    WITH_TARGETS,
    LabelEncoder,
    Vocabulary,
    alphabet,
    finite_floats,
    missing_in,
    one_each,
)
from hpcdl.data.manifest import Kind, Manifest, Schema, Source, TaskName, grid_of, write_manifest
from hpcdl.data.preprocessing import Preprocessing
from hpcdl.data.rounding import Rounding
from hpcdl.data.scaling import Moments
from hpcdl.data.sink import Columns, ShardSink
from hpcdl.errors import UserError, prefixed
from hpcdl.files import PathLike, explained, flush_to_disk, refuse_occupied, written_whole
from hpcdl.native.backends.base import HostArray
from hpcdl.text import storable

SHARD_BYTES = 64 << 20


class ShardWriter:
    """Builds a dataset of samples, of recordings or of utterances from arrays.

        with ShardWriter("train") as writer:
            for x, y in pieces:
                writer.append(x, y)

    Without a `task`, floating-point labels are regression targets and others are classes. With
    `classes`, labels are those names or their positions. `features` and `targets` name columns.
    A `group` is a subject or speaker, and a `source` is the name that messages and predictions use.
    With `allow_missing`, a label may be NaN, None, "" or masked, and no loss or metric counts it.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        task: TaskName | None = None,
        classes: Sequence[str] = (),
        features: Sequence[str] = (),
        targets: Sequence[str] = (),
        shard_bytes: int = SHARD_BYTES,
        allow_missing: bool = False,
    ) -> None:
        self.path = Path(path).resolve()
        self._allows_missing = allow_missing
        # Importers fill in these five.
        self.categories: dict[str, tuple[str, ...]] = {}
        self.preprocessing: Preprocessing | None = None
        self.units: tuple[str, ...] = ()
        self.target_units: tuple[str, ...] = ()
        self.account = Account()
        self._rounding = {"input": Rounding(), "target": Rounding()}
        self._labels = LabelEncoder(task, classes, targets)
        self._features, self._groups = tuple(features), Vocabulary()
        self._kind: Kind | None = None
        self._sources: list[Source] = []
        self._closed = False

        refuse_occupied(self.path)
        self._publication = ExitStack()
        self._draft = self._publication.enter_context(written_whole(self.path))
        self._sink = ShardSink(self._draft, shard_bytes)
        with explained("write", self.path):
            self._draft.mkdir()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self.discard()

    def append(
        self,
        x: ArrayLike,
        y: ArrayLike | None = None,
        *,
        group: ArrayLike | None = None,
        source: str = "arrays",
        weight: ArrayLike | None = None,
    ) -> None:
        """Adds samples, one for each index of the first axis. Unlabelled ones have no `y`.

        `group` is one for all these samples, or one for each. So is `weight`, in the training loss.
        """
        source = storable(source)
        known = self._sources and self._sources[-1].name == source
        current = self._sources[-1] if known else Source(source, 0)
        with self._adding("samples", current):
            columns = self._columns(x, y, current, weight)
            if group is not None:
                count = len(columns["x"])
                groups = np.full(count, group) if np.ndim(group) == 0 else group
                columns["group"] = self._groups.encode(one_each(groups, count, "groups").ravel())
            self._store(columns, current)

    def append_recording(
        self,
        x: ArrayLike,
        y: ArrayLike | None = None,
        *,
        group: str | int | None = None,
        source: str | None = None,
        continues: bool = False,
        weight: ArrayLike | None = None,
    ) -> None:
        """Adds a recording: `x` and `y` have one row per step, and the class -1 is not scored.

        A recording too long for memory can come in pieces, each after the first with `continues`.
        """
        continues = continues and bool(self._sources)
        current = self._sources[-1] if continues else self._sequence(source, group)
        with self._adding("recordings", current):
            columns = self._columns(x, y, current, weight)
            self._store(columns, current)
            if not continues:
                self._moments = Moments(columns["x"].shape[-1])
            self._moments.add(columns["x"])
            scaling = self._moments.scaling()
            current.mean = tuple(scaling.mean.tolist())
            current.deviation = tuple(scaling.deviation.tolist())

    def name_targets(self, names: Sequence[str]) -> None:
        """For an importer that learns them from its files."""
        self._labels.targets = tuple(names)

    def was_trimmed_from(self, whole: Moments) -> None:
        """Gives the last recording the statistics that a new one, with no labels, would have."""
        scaling = whole.scaling()
        self._sources[-1].untrimmed = (
            tuple(scaling.mean.tolist()),
            tuple(scaling.deviation.tolist()),
        )

    def append_utterance(
        self,
        x: ArrayLike,
        text: str | None = None,
        *,
        group: str | int | None = None,
        source: str | None = None,
    ) -> None:
        """Adds an utterance: `x` has one row of features per frame."""
        current = self._sequence(source, group)
        current.text = None if text is None else " ".join(text.split())
        with self._adding("utterances", current):
            if np.ndim(x) != 2:
                raise UserError(f"an utterance is frames by features, not {list(np.shape(x))}.")
            self._store(self._columns(x, None, current), current)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block raises a UserError, the sources that it began are taken back."""
        vocabularies = self._labels.classes, self._groups
        sizes = [len(each.numbers) for each in vocabularies]
        position, sources = self._sink.position(), len(self._sources)
        take_back = self.account.mark()
        try:
            yield
        except UserError:
            take_back()
            self._sink.rewind(*position)
            del self._sources[sources:]
            for vocabulary, size in zip(vocabularies, sizes, strict=True):
                vocabulary.forget_after(size)
            raise

    def close(self) -> None:
        """Publishes the dataset."""
        if self._closed:
            return
        self._closed = True
        with self._publication:
            if not any(source.rows for source in self._sources):
                raise UserError(f"there are no samples to write to {self.path}.")
            write_manifest(self._draft, self._finish())
            for path in self._draft.iterdir():
                flush_to_disk(path)

    def discard(self) -> None:
        """Removes what was written so far."""
        self._closed = True
        self._publication.__exit__(GeneratorExit, GeneratorExit(), None)

    def _sequence(self, name: str | None, group: str | int | None) -> Source:
        number = None if group is None else int(self._groups.encode(np.array([group]))[0])
        return Source(storable(name or f"sequence {len(self._sources)}"), 0, number)

    @contextmanager
    def _adding(self, kind: Kind, source: Source) -> Iterator[None]:
        if self._closed:
            raise UserError(f"the writer of {self.path} is closed.")
        if self._kind not in (None, kind):
            raise UserError(f"{self.path} holds {self._kind}, so it cannot take {kind} too.")
        self._kind = kind
        with explained("write", self.path), prefixed(f"{source.name}: "):
            yield

    def _columns(
        self,
        inputs: ArrayLike,
        y: ArrayLike | None,
        source: Source,
        weight: ArrayLike | None = None,
    ) -> Columns:
        x: HostArray = np.asarray(inputs)
        if x.ndim == 0 or 0 in x.shape[1:] or (self._kind != "samples" and not len(x)):
            raise UserError(f"the inputs have shape {x.shape}, which holds nothing.")
        if x.ndim == 1:
            x = x[:, None]
        if self._features and x.shape[1:] != (len(self._features),):
            raise UserError(f"{len(self._features)} features are named, but x is {x.shape}.")
        as_bytes = x.dtype == np.uint8 and self._sink.buffers.get("x", x).dtype == np.uint8
        columns = {"x": x if as_bytes else finite_floats(x, "input", source.rows)}
        self._rounding["input"].add(x, columns["x"])
        if y is not None:
            columns["y"] = self._encoded(y, x, source.rows)
        if weight is not None:
            weights = np.full(len(x), weight) if np.ndim(weight) == 0 else weight
            columns["weight"] = _checked_weights(one_each(weights, len(x), "weights"), source.rows)
        return columns

    def _encoded(self, y: ArrayLike, x: HostArray, first: int) -> HostArray:
        assert self._kind
        labels = np.ma.getdata(one_each(y, len(x), "labels"))
        if np.ma.is_masked(y) and not self._allows_missing:
            raise UserError("some labels are masked. Give the writer allow_missing=True.")
        missing = missing_in(y) if self._allows_missing else np.zeros(labels.shape, bool)
        encoded = self._labels.encode(labels, missing, first, self._kind, grid_of(x.shape[1:]))
        self.account.left_out("labels that are missing", count=missing.sum())
        if self._labels.task == "regress":
            pair = labels.reshape(encoded.shape), encoded
            self._rounding["target"].add(*map(np.nan_to_num, pair) if missing.any() else pair)
        elif self._labels.task == "classify" and labels.size > len(labels):
            self.account.changed("one-hot rows, each taken as its class", count=len(labels))
        return encoded

    def _store(self, columns: Columns, source: Source) -> None:
        for name in ("group", "text") if self._sources else ():
            if (getattr(source, name) is None) != (getattr(self._sources[0], name) is None):
                raise UserError(f"either every sequence has a {name}, or none has.")
        self._sink.append(columns)
        if not self._sources or source is not self._sources[-1]:
            self._sources.append(source)
        source.rows += len(columns["x"])

    def _finish(self) -> Manifest:
        buffers, x = self._sink.buffers, self._sink.buffers["x"]
        task = self._labels.task if "y" in buffers else None
        has_classes = task in ("classify", "segment")
        classes, renumbered = self._labels.final_classes() if has_classes else ((), None)
        shards, counts = self._sink.finish(renumbered)
        if self._sources[0].text is not None:
            task, classes = "transcribe", alphabet(self._sources)
        targets = self._labels.target_names(buffers["y"].shape[1]) if task in WITH_TARGETS else ()
        for noun, names in ("input", self._features), ("target", targets):
            self.account.warn(
                f"{noun}s that lose their precision in float32",
                *self._rounding[noun].spoilt(noun, names),
                cure="Subtract a constant first, such as the earliest time.",
            )
        assert self._kind
        schema = Schema(
            *(x.shape[1:], task, classes, targets, self._features, self._kind, self.preprocessing),
            units=self.units,
            target_units=self.target_units if targets else (),
            label_type=self._labels.label_type if has_classes else "str",
            target_shape=self._labels.shape,
            categories=self.categories,
        )
        return Manifest(
            rows=sum(shard.rows for shard in shards),
            dtype="uint8" if x.dtype == np.uint8 else "float32",
            schema=schema,
            class_counts=counts,
            groups=tuple(self._groups.numbers),
            sources=tuple(self._sources),
            shards=shards,
            account=self.account,
            weighted="weight" in buffers,
        )


def _checked_weights(weights: HostArray, first: int) -> HostArray:
    if weights.size != len(weights):
        raise UserError(f"each sample takes one weight, but they have the shape {weights.shape}.")
    floats = finite_floats(weights.ravel(), "weight", first)
    for row in np.flatnonzero(floats < 0)[:1]:
        raise UserError(f"sample {first + row} has the weight {floats[row]:g}, which is below 0.")
    return floats
