"""Writes a dataset in bounded memory, and publishes it only when it is complete."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from hpcdl.data import HostArray
from hpcdl.data.import_report import ImportReport
from hpcdl.data.labels import (
    LabelEncoder,
    Vocabulary,
    alphabet,
    finite_floats,
    missing_in,
    one_per_sample,
)
from hpcdl.data.manifest import (
    CLASS_TASKS,
    TARGET_TASKS,
    Kind,
    Manifest,
    Schema,
    Source,
    TaskName,
    grid_of,
    write_manifest,
)
from hpcdl.data.preprocessing import Preprocessing
from hpcdl.data.rounding import Rounding, offsets_for
from hpcdl.data.scaling import Moments
from hpcdl.data.sink import Columns, ShardSink
from hpcdl.errors import UserError, prefixed
from hpcdl.files import PathLike, explained, flush_to_disk, refuse_occupied, written_whole
from hpcdl.text import storable

SHARD_BYTES = 64 << 20


class ShardWriter:
    """Builds a dataset of samples, recordings or utterances from arrays.

    The dataset appears when the `with` block ends. An exception in the block leaves nothing.

    Example:
        with ShardWriter("train") as writer:
            for x, y in pieces:
                writer.append(x, y)

    Args:
        path: The dataset's folder, which must be new or empty.
        task: "classify", "regress", "multilabel" or "segment". By default, floating-point labels
            are regression targets. Other labels are classes, or masks if each is an image, or
            multi-label targets if they are rows of 0 and 1 that are not one-hot.
        classes: The class names in order. Labels must then be these names or their indices. By
            default, the classes are the labels that occur, sorted.
        features: The names of the input columns.
        targets: The names of the targets.
        shard_bytes: The size of each shard, which is built in memory.
        allow_missing: Whether a label may be NaN, None, "" or masked. No loss or metric counts such
            a label.

    Raises:
        UserError: If `path` is occupied or cannot be written, or `task` and `classes` conflict.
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
        # These attributes are for importers to set.
        self.categories: dict[str, tuple[str, ...]] = {}
        self.gaps: tuple[str, ...] = ()  # the features that may be NaN
        self.offsets: tuple[float, ...] = ()  # by default, they follow from the first samples
        self.preprocessing: Preprocessing | None = None
        self.units: tuple[str, ...] = ()
        self.target_units: tuple[str, ...] = ()
        self.import_report = ImportReport()
        self._target_offsets: tuple[float, ...] = ()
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
        """Add samples, one for each index of the first axis.

        Args:
            x: The inputs, as real numbers. They are stored as float32, unless they are uint8.
            y: One label for each sample, or None for unlabelled data.
            group: The subject or speaker, either for all these samples or for each one.
            source: The name that messages and predictions use for these samples.
            weight: The weight in the training loss, either for all these samples or for each one.

        Raises:
            UserError: If a value is not finite, a label is not valid, the arrays do not match each
                other or earlier ones, or the disk cannot be written.
        """
        source = storable(source)
        known = self._sources and self._sources[-1].name == source
        current = self._sources[-1] if known else Source(source, 0)
        with self._adding("samples", current):
            columns = self._columns(x, y, current, weight)
            if group is not None:
                groups = _broadcast(group, len(columns["x"]), "groups")
                columns["group"] = self._groups.encode(groups.ravel())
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
        """Add one recording, which is a sequence with a label for each step.

        Args:
            x: The inputs, with one row for each step.
            y: One label for each step, or None for unlabelled data. The class -1 is not scored.
            group: The recording's subject. Either every recording has one, or none has.
            source: The name that messages and predictions use for the recording.
            continues: Whether to extend the previous recording, so that one which is too long for
                memory can be added in pieces.
            weight: The weight in the training loss, either for all these steps or for each one.

        Raises:
            UserError: For the same reasons as `append`, or if the recording has no steps.
        """
        continues = continues and bool(self._sources)
        current = self._sources[-1] if continues else self._new_sequence(source, group)
        with self._adding("recordings", current):
            columns = self._columns(x, y, current, weight)
            self._store(columns, current)
            if not continues:
                self._moments = Moments(columns["x"].shape[-1])
            self._moments.add(columns["x"])
            current.mean, current.deviation = self._moments.as_tuples()

    def append_utterance(
        self,
        x: ArrayLike,
        text: str | None = None,
        *,
        group: str | int | None = None,
        source: str | None = None,
    ) -> None:
        """Add one utterance, which is a sequence with a single transcript.

        Args:
            x: The inputs, with one row of features for each frame.
            text: The transcript, or None for unlabelled data. Runs of spaces become one space.
            group: The speaker. Either every utterance has one, or none has.
            source: The name that messages and predictions use for the utterance.

        Raises:
            UserError: For the same reasons as `append`, or if `x` is not a matrix with frames.
        """
        current = self._new_sequence(source, group)
        current.text = None if text is None else " ".join(text.split())
        with self._adding("utterances", current):
            if np.ndim(x) != 2:
                raise UserError(f"an utterance is frames by features, not {list(np.shape(x))}.")
            self._store(self._columns(x, None, current), current)

    @property
    def class_names(self) -> list[str]:
        """The classes that are known so far, in order of appearance."""
        return [*self._labels.classes.numbers]

    def set_target_names(self, names: Sequence[str]) -> None:
        """Name the targets, for an importer that learns the names from its files."""
        self._labels.targets = tuple(names)

    def set_untrimmed_moments(self, whole: Moments, quiet: Moments | None = None) -> None:
        """Store the last recording's statistics from before it was trimmed."""
        self._sources[-1].untrimmed = whole.as_tuples()
        self._sources[-1].quiet = quiet.as_tuples() if quiet else ()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Remove the sources that the block added, if it raises a UserError."""
        vocabularies = self._labels.classes, self._groups
        sizes = [len(each.numbers) for each in vocabularies]
        position, sources = self._sink.position(), len(self._sources)
        roll_back = self.import_report.savepoint()
        try:
            yield
        except UserError:
            roll_back()
            self._sink.rewind(*position)
            del self._sources[sources:]
            for vocabulary, size in zip(vocabularies, sizes, strict=True):
                vocabulary.forget_after(size)
            raise

    def close(self) -> None:
        """Finish the dataset and move it to its path. Leaving a `with` block does this.

        Raises:
            UserError: If nothing was added, or the disk cannot be written. No files are left.
        """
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
        """Remove everything that was written. An exception in a `with` block does this."""
        self._closed = True
        self._publication.__exit__(GeneratorExit, GeneratorExit(), None)

    def _new_sequence(self, name: str | None, group: str | int | None) -> Source:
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
        if self._kind == "samples" and x.ndim == 2 and len(x) and not self._sources:
            self.offsets = self.offsets or offsets_for(x)
        if x.shape[1:] == (len(self.offsets),) and x.dtype.kind in "biuf":
            x = x - np.array(self.offsets)
        as_bytes = x.dtype == np.uint8 and self._sink.buffers.get("x", x).dtype == np.uint8
        if self.gaps:  # the importer has checked its other values
            columns = {"x": x.astype(np.float32)}
        else:
            columns = {"x": x if as_bytes else finite_floats(x, "input", source.rows)}
        self._rounding["input"].add(x, columns["x"])
        if y is not None:
            columns["y"] = self._encoded(y, x, source.rows)
        if weight is not None:
            columns["weight"] = _checked_weights(_broadcast(weight, len(x), "weights"), source.rows)
        return columns

    def _encoded(self, y: ArrayLike, x: HostArray, first: int) -> HostArray:
        assert self._kind
        labels = np.ma.getdata(one_per_sample(y, len(x), "labels"))
        if np.ma.is_masked(y) and not self._allows_missing:
            raise UserError("some labels are masked. Give the writer allow_missing=True.")
        missing = missing_in(y) if self._allows_missing else np.zeros(labels.shape, bool)
        encoded = self._labels.encode(labels, missing, first, self._kind, grid_of(x.shape[1:]))
        self.import_report.left_out("labels that are missing", count=missing.sum())
        if self._labels.task == "regress":
            values = labels.reshape(encoded.shape)
            if self._kind == "samples" and not self._labels.shape and values.dtype.kind in "iuf":
                values = self._less_offsets(np.where(np.isnan(encoded), np.nan, values))
                encoded = values.astype(np.float32)
            pair = values, encoded
            self._rounding["target"].add(*map(np.nan_to_num, pair) if missing.any() else pair)
        elif self._labels.task == "classify" and labels.size > len(labels):
            self.import_report.changed("one-hot rows, each taken as its class", count=len(labels))
        return encoded

    def _less_offsets(self, targets: HostArray) -> HostArray:
        if len(targets) and not self._sources:
            self._target_offsets = offsets_for(targets)
        offsets = self._target_offsets
        return targets - np.array(offsets) if targets.shape[1] == len(offsets) else targets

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
        has_classes = task in CLASS_TASKS
        classes, renumbered = self._labels.final_classes() if has_classes else ((), None)
        shards, counts = self._sink.finish(renumbered)
        if self._sources[0].text is not None:
            task, classes = "transcribe", alphabet(self._sources)
        targets = self._labels.target_names(buffers["y"].shape[1]) if task in TARGET_TASKS else ()
        for noun, names in ("input", self._features), ("target", targets):
            self.import_report.warn(
                f"{noun}s that lose their precision in float32",
                *self._rounding[noun].describe_losses(noun, names),
                cure="Subtract a constant first, such as the earliest time.",
            )
        shifted = (
            self._features[at] if self._features else at for at in np.flatnonzero(self.offsets)
        )
        self.import_report.changed("inputs stored with an offset, to keep their digits", *shifted)
        assert self._kind
        schema = Schema(
            shape=x.shape[1:],
            task=task,
            classes=classes,
            targets=targets,
            features=self._features,
            kind=self._kind,
            preprocessing=self.preprocessing,
            units=self.units,
            target_units=self.target_units if targets else (),
            label_type=self._labels.label_type if has_classes else "str",
            target_shape=self._labels.shape,
            categories=self.categories,
            offsets=self.offsets,
            target_offsets=self._target_offsets,
            gaps=self.gaps,
        )
        return Manifest(
            rows=sum(shard.rows for shard in shards),
            dtype="uint8" if x.dtype == np.uint8 else "float32",
            schema=schema,
            class_counts=counts,
            groups=tuple(self._groups.numbers),
            sources=tuple(self._sources),
            shards=shards,
            import_report=self.import_report,
            weighted="weight" in buffers,
        )


def _broadcast(values: ArrayLike, count: int, noun: str) -> HostArray:
    """Return one value for each sample, given either that or a single value for all."""
    return one_per_sample(np.full(count, values) if np.ndim(values) == 0 else values, count, noun)


def _checked_weights(weights: HostArray, first: int) -> HostArray:
    if weights.size != len(weights):
        raise UserError(f"each sample takes one weight, but they have the shape {weights.shape}.")
    floats = finite_floats(weights.ravel(), "weight", first)
    if (negative := floats < 0).any():
        row = negative.argmax()
        raise UserError(f"sample {first + row} has the weight {floats[row]:g}, which is below 0.")
    return floats
