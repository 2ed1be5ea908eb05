"""`hpcdl.load`: a trained model that evaluates and predicts, with no MPI."""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from hpcdl.checkpoint.model import Model
from hpcdl.checkpoint.run_dir import find_model
from hpcdl.config import Device
from hpcdl.data.dataset import Dataset
from hpcdl.data.importers.like import import_like
from hpcdl.data.labels import typed
from hpcdl.data.manifest import MANIFEST
from hpcdl.data.writer import ShardWriter
from hpcdl.engine.protocol.scoring import Total
from hpcdl.errors import DataWarning, UserError, some
from hpcdl.files import PathLike
from hpcdl.native.backends.base import HostArray
from hpcdl.native.stored import load_model
from hpcdl.tasks import Classify, Metrics
from hpcdl.tasks.base import MOST_DETAILED
from hpcdl.text import column_key, printable
from hpcdl.training.definitions import definition_of
from hpcdl.training.evaluator import Evaluator
from hpcdl.training.leaks import leak_from
from hpcdl.training.setup import import_warnings


def _warn(text: str) -> None:
    warnings.warn(printable(text), DataWarning, stacklevel=3)


class TrainedModel:
    """A trained model that evaluates and predicts in one process. `hpcdl.load` returns one.

    Args:
        model: The stored weights, with their layers and preprocessing.
        device: "cpu", "cuda" or "auto".

    Raises:
        UserError: If the device is not available, or the model needs a plugin that is not loaded.
    """

    def __init__(self, model: Model, device: Device = "cpu") -> None:
        self._evaluators = definition_of(model.spec).evaluators(model, device)
        self.schema, self.spec, self.task = model.spec.schema, model.spec, model.spec.task()
        self._evaluator: Evaluator | None = None
        self._longest = 0

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of `outputs`. For speech, the alphabet after the blank."""
        return self.schema.classes

    @property
    def labels(self) -> HostArray:
        """The classes as `predict` returns them, in the type that the training labels had."""
        return typed(self.classes, self.schema.label_type)

    @property
    def module(self) -> Any:
        """The `torch.nn.Module` of a registered model, in eval mode. It takes normalised inputs."""
        if not self.spec.module:
            raise AttributeError("only a PyTorch model has a module")
        return cast(Any, (self._evaluator or self._evaluators(1)).inference).module

    def outputs(self, x: ArrayLike) -> HostArray:
        """Runs the model, without decoding its outputs.

        Args:
            x: A batch of samples, one recording or one utterance, not yet normalised.

        Returns:
            The last layer's outputs, with a row for each sample, step or output frame.

        Raises:
            UserError: If the input cannot be read, or does not fit the model.
        """
        with self.opened(x) as dataset:
            pieces = list(self._outputs(dataset))
        return pieces[0][0] if self.schema.kind == "utterances" else np.concatenate(pieces)

    def predict(self, x: ArrayLike | PathLike, channels: Sequence[str] = ()) -> HostArray:
        """Predicts labels, targets or texts.

        Args:
            x: An array as for `outputs`, or the path of a dataset or a raw file.
            channels: For an EDF file, the channels to read instead of the model's.

        Returns:
            A prediction for each sample, step or utterance, in the training data's labels or units.

        Raises:
            UserError: If the input cannot be read, or does not fit the model.
        """
        with self.opened(x, channels) as dataset:
            return np.concatenate([*map(self.decoded, self._outputs(dataset))])

    def probabilities(self, x: ArrayLike | PathLike, channels: Sequence[str] = ()) -> HostArray:
        """Predicts probabilities.

        Args:
            x: An array as for `outputs`, or the path of a dataset or a raw file.
            channels: For an EDF file, the channels to read instead of the model's.

        Returns:
            A row for each prediction, with a column for each class or label. For speech, the one
            column is the probability of the decoded text.

        Raises:
            UserError: If the input cannot be read, or does not fit the model, or if the model is
                a regression.
        """
        if self.schema.task == "regress":
            raise UserError("a regression has no probabilities. `predict` gives its targets.")
        with self.opened(x, channels) as dataset:
            return np.concatenate([*map(self.task.probabilities, self._outputs(dataset))])

    def predictions(
        self, path: PathLike, channels: Sequence[str] = ()
    ) -> Iterator[tuple[str, int, Any]]:
        """Predicts a little at a time, for data that does not fit in memory.

        Args:
            path: A dataset or a raw file.
            channels: For an EDF file, the channels to read instead of the model's.

        Yields:
            Each sample's source file, its position in that file, and its prediction.

        Raises:
            UserError: If the input cannot be read, or does not fit the model.
        """
        with self.opened(path, channels) as dataset:
            for piece, outputs in self.pieces(dataset):
                for origin, prediction in zip(piece.origins(), self.decoded(outputs), strict=True):
                    yield *origin, prediction

    def evaluate(self, path: PathLike, allow_leaks: bool = False) -> Metrics:
        """Scores the model, in the same batches as during training so that the results match.

        Args:
            path: A dataset with labels.
            allow_leaks: Whether to score data that overlaps the training data, with a warning.

        Returns:
            The metrics by name, as in a run's summary.json.

        Raises:
            UserError: If the dataset cannot be read, has no labels, does not fit the model, or
                overlaps the training data without being it.
        """
        with self._checked(Path(path), labelled=True, name=path) as dataset:
            for each in import_warnings(dataset):
                _warn(each)
            if leak := leak_from(trainings := self.spec.trained_on, dataset, path):
                # Whoever scores the training data itself asks for a training score.
                is_own = any(each.is_all_in(dataset) for each in trainings if each)
                if not (is_own or allow_leaks or leak.is_slight):
                    raise UserError(f"the model {leak.text} If you mean it, give --allow-leaks.")
                _warn(f"the model {leak.text}")
            return self.metrics(dataset)

    def metrics(self, dataset: Dataset) -> Metrics:
        """Scores a dataset that matches `schema`."""
        must_rank, total = self.task.ranked_columns <= MOST_DETAILED, Total()
        tally = self._evaluator_for(dataset).score(dataset, 0, len(dataset), must_rank)
        self._warn_of_fallbacks()
        total.add(tally.counts, tally.sums, tally.ranking)
        return total.metrics(self.task.total_metrics)

    def own_metrics(self) -> list[str]:
        """Returns the names of the user's registered metrics."""
        return [each.name for each in (self._evaluator or self._evaluators(1)).own_metrics]

    def pieces(self, dataset: Dataset) -> Iterator[tuple[Dataset, Any]]:
        """Yields a few items at a time, with their outputs. The dataset must match `schema`."""
        yield from self._evaluator_for(dataset).pieces(dataset, 0, len(dataset))
        self._warn_of_fallbacks()

    def decoded(self, outputs: Any) -> HostArray:
        """Converts outputs to predictions, as `predict` returns them."""
        if isinstance(self.task, Classify):
            return np.asarray(self.labels[self.task.class_numbers(outputs)])
        return self.task.decode(outputs)

    def _warn_of_fallbacks(self) -> None:
        while self._evaluator and (notices := self._evaluator.inference.notices):
            warnings.warn(notices.pop(0), stacklevel=3)

    def _outputs(self, dataset: Dataset) -> Iterator[Any]:
        return (outputs for _, outputs in self.pieces(dataset))

    def _evaluator_for(self, dataset: Dataset) -> Evaluator:
        longest = int(dataset.lengths.max()) if self.schema.kind == "utterances" else 1
        if self._evaluator is None or longest > self._longest:
            self._longest = max(longest, 2 * self._longest)  # doubled, so that it is rarely rebuilt
            self._evaluator = self._evaluators(self._longest)
        return self._evaluator

    def _checked(self, path: Path, labelled: bool, name: PathLike) -> Dataset:
        """Opens a dataset and conforms it to the model. Messages call it `name`."""
        dataset = Dataset(path)
        dataset.store.check()
        dataset.path = Path(name)
        taken = {*map(column_key, self.schema.features or dataset.schema.gaps)}
        gaps = [each for each in dataset.schema.gaps if column_key(each) in taken]
        if gaps and not self.schema.medians:
            raise UserError(
                f"{name} has missing inputs in {some(gaps)}, and the model has no medians to fill "
                "them with. Fill them in, or train it again on a table."
            )
        return dataset.conformed(self.schema, labelled)

    def _completed(self, x: ArrayLike) -> ArrayLike:
        """Fills and marks the missing inputs of a table's rows."""
        schema, rows = self.schema, np.asarray(x)
        width = len(schema.medians) - len(schema.gaps)
        if rows.shape[1:] != (width,) or rows.dtype.kind not in "biuf":
            return x
        sources, is_mark = schema.feature_sources()
        is_missing = np.isnan(rows := rows[:, sources])
        medians = np.add(schema.medians, schema.offsets or 0)
        return np.where(is_mark, is_missing, np.where(is_missing, medians, rows))

    @contextmanager
    def opened(self, x: Any, channels: Sequence[str] = ()) -> Iterator[Dataset]:
        """Opens `x` as a dataset.

        An array or raw file is first imported, like the training data.
        """
        is_path = isinstance(x, str | Path)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "inputs")
            if not is_path:
                with ShardWriter(path) as writer:
                    append: dict[str, Callable[[Any], None]] = {
                        "recordings": writer.append_recording,
                        "utterances": writer.append_utterance,
                    }
                    writer.offsets = self.schema.offsets
                    x = self._completed(x) if self.schema.medians else x
                    append.get(self.schema.kind, writer.append)(x)
            elif not Path(x).exists():
                raise UserError(f"{x} does not exist.")
            elif Path(x, MANIFEST).exists():
                path = Path(x)
            else:
                import_like(self.schema, Path(x), path, channels)
            with self._checked(path, labelled=False, name=x if is_path else "the array") as dataset:
                for each in import_warnings(dataset) if is_path else ():
                    _warn(each)
                yield dataset


def load(
    run: PathLike, which: str = "best", device: Device = "cpu", beam: int | None = None
) -> TrainedModel:
    """Loads a trained model. It needs no MPI.

    Args:
        run: A run's folder, or a model's file.
        which: The run's "best" or "final" model.
        device: "cpu", "cuda" or "auto".
        beam: For a speech model, the beam width to decode with instead of the stored one.

    Returns:
        The model, ready to evaluate and predict.

    Raises:
        UserError: If the model is missing or damaged, the device is not available, or the model
            needs a plugin that is not loaded.
    """
    model = load_model(find_model(Path(run), which))
    spec = replace(model.spec, beam=beam or model.spec.beam)
    return TrainedModel(replace(model, spec=spec), device)
