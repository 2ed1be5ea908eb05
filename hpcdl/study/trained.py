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
from hpcdl.text import printable
from hpcdl.training.definitions import definition_of
from hpcdl.training.evaluator import Evaluator
from hpcdl.training.leaks import TOO_GOOD, trained_groups
from hpcdl.training.setup import import_warnings

ARRAY = "the array"


def _warn(text: str) -> None:
    warnings.warn(printable(text), DataWarning, stacklevel=3)


class TrainedModel:
    """`x` is as it would be imported: a batch of samples, one recording, or one utterance."""

    def __init__(self, model: Model, device: Device = "cpu") -> None:
        self._evaluators = definition_of(model.spec).evaluators(model, device)
        self.schema, self.spec, self.task = model.spec.schema, model.spec, model.spec.task()
        self._evaluator: Evaluator | None = None
        self._longest = 0

    @property
    def classes(self) -> tuple[str, ...]:
        """In the order of `outputs`' columns. For speech, the alphabet after the blank."""
        return self.schema.classes

    @property
    def labels(self) -> HostArray:
        """`classes` in the type that the training data had them in, as `predict` gives them."""
        return typed(self.classes, self.schema.label_type)

    @property
    def module(self) -> Any:
        """The `torch.nn.Module` of a registered model, in eval mode. It takes normalised inputs."""
        if not self.spec.module:
            raise AttributeError("only a PyTorch model has a module")
        return cast(Any, (self._evaluator or self._evaluators(1)).inference).module

    def outputs(self, x: ArrayLike) -> HostArray:
        """The last layer's outputs, one row for each sample, step or output frame."""
        with self.opened(x) as dataset:
            pieces = list(self._outputs(dataset))
        return pieces[0][0] if self.schema.kind == "utterances" else np.concatenate(pieces)

    def predict(self, x: ArrayLike | PathLike, channels: Sequence[str] = ()) -> HostArray:
        """Labels, targets in their own units, or texts. `x` may be a dataset or a raw file."""
        with self.opened(x, channels) as dataset:
            return np.concatenate([*map(self.decoded, self._outputs(dataset))])

    def probabilities(self, x: ArrayLike | PathLike, channels: Sequence[str] = ()) -> HostArray:
        """A row for each prediction: of each class or label, or for speech of the decoded text."""
        if self.schema.task == "regress":
            raise UserError("a regression has no probabilities. `predict` gives its targets.")
        with self.opened(x, channels) as dataset:
            return np.concatenate([*map(self.task.probabilities, self._outputs(dataset))])

    def predictions(
        self, path: PathLike, channels: Sequence[str] = ()
    ) -> Iterator[tuple[str, int, Any]]:
        """Each sample's file, its position in that, and its prediction, in bounded memory."""
        with self.opened(path, channels) as dataset:
            for piece, outputs in self.pieces(dataset):
                for origin, guess in zip(piece.origins(), self.decoded(outputs), strict=True):
                    yield *origin, guess

    def evaluate(self, path: PathLike) -> Metrics:
        """In the same pieces as during training, so that the figures are the same."""
        with self._checked(Path(path), labelled=True) as dataset:
            if shared := trained_groups(self.spec.trained_on, dataset):
                _warn(f"the model was trained on groups of {path}, {TOO_GOOD}: {some(shared)}.")
            must_rank, total = self.task.ranked_columns <= MOST_DETAILED, Total()
            tally = self._evaluator_for(dataset).score(dataset, 0, len(dataset), must_rank)
        self._warn_of_fallbacks()
        total.add(tally.counts, tally.sums, tally.ranking)
        return total.metrics(self.task.total_metrics)

    def own_metrics(self) -> list[str]:
        """The names of those that are registered."""
        return [each.name for each in (self._evaluator or self._evaluators(1)).own_metrics]

    def pieces(self, dataset: Dataset) -> Iterator[tuple[Dataset, Any]]:
        """A few items at a time, with their outputs. The dataset must be conformed to `schema`."""
        yield from self._evaluator_for(dataset).pieces(dataset, 0, len(dataset))
        self._warn_of_fallbacks()

    def decoded(self, outputs: Any) -> HostArray:
        """As `predict` gives them."""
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
            self._longest = max(longest, 2 * self._longest)  # so that it is seldom made again
            self._evaluator = self._evaluators(self._longest)
        return self._evaluator

    def _checked(self, path: Path, labelled: bool, name: object = None) -> Dataset:
        dataset = Dataset(path)
        dataset.store.check()
        dataset.path = Path(str(name or path))
        conformed = dataset.conformed(self.schema, labelled)
        for each in import_warnings(conformed) if name != ARRAY else ():
            _warn(each)
        return conformed

    @contextmanager
    def opened(self, x: Any, channels: Sequence[str] = ()) -> Iterator[Dataset]:
        """Arrays and raw files go through a scratch dataset, as the training data did."""
        is_path = isinstance(x, str | Path)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "inputs")
            if not is_path:
                with ShardWriter(path) as writer:
                    append: dict[str, Callable[[Any], None]] = {
                        "recordings": writer.append_recording,
                        "utterances": writer.append_utterance,
                    }
                    append.get(self.schema.kind, writer.append)(x)
            elif not Path(x).exists():
                raise UserError(f"{x} does not exist.")
            elif Path(x, MANIFEST).exists():
                path = Path(x)
            else:
                import_like(self.schema, Path(x), path, channels)
            with self._checked(path, labelled=False, name=x if is_path else ARRAY) as dataset:
                yield dataset


def load(
    run: PathLike, which: str = "best", device: Device = "cpu", beam: int | None = None
) -> TrainedModel:
    """A run's "best" or "final" model. `run` may also be a model's own file.

    `beam` replaces the width that a speech model decodes with.
    """
    model = load_model(find_model(Path(run), which))
    spec = replace(model.spec, beam=beam or model.spec.beam)
    return TrainedModel(replace(model, spec=spec), device)
