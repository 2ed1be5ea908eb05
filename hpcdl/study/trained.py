"""`hpcdl.load`: a trained model that evaluates and predicts, with no MPI."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from hpcdl.backends import open_backend
from hpcdl.backends.base import HostArray
from hpcdl.config import Device
from hpcdl.data.dataset import Dataset
from hpcdl.easgd.scoring import SAMPLES_PER_LEASE
from hpcdl.errors import UserError
from hpcdl.files import PathLike
from hpcdl.run.folder import is_run, model_path, read_summary
from hpcdl.run.model import Model, load_model
from hpcdl.run.scorer import Scorer
from hpcdl.tasks import Metrics


class TrainedModel:
    def __init__(self, model: Model, device: Device = "cpu") -> None:
        self.schema = model.design.schema
        ops = open_backend(device)
        self._scorer = Scorer(model.design, ops)
        state = ops.mirror(self._scorer.network.state)
        state.write(model.state)
        state.wait()

    @property
    def classes(self) -> tuple[str, ...]:
        """In the order of `outputs`' columns. Empty for regression."""
        return self.schema.classes

    def outputs(self, x: ArrayLike) -> HostArray:
        """The last layer's outputs for a batch of inputs, scaled as the imported ones were."""
        x = np.asarray(x)
        if x.shape[1:] != self.schema.shape or x.dtype.kind not in "biuf":
            raise UserError(
                f"the model takes a batch of numeric inputs of shape {list(self.schema.shape)}, "
                f"but this array is {list(x.shape)} of {x.dtype}."
            )
        return self._scorer.outputs(x)

    def predict(self, x: ArrayLike) -> HostArray:
        """Class names, or targets in their own units."""
        return self._scorer.task.decode(self.outputs(x))

    def predict_dataset(self, path: PathLike) -> Iterator[HostArray]:
        """Predictions in the dataset's order, a piece at a time."""
        with self._opened(path, labelled=False) as dataset:
            for outputs in self._scorer.outputs_over(dataset, 0, len(dataset)):
                yield self._scorer.task.decode(outputs)

    def evaluate(self, path: PathLike) -> Metrics:
        """In the same pieces as during training, so that the figures are the same."""
        with self._opened(path, labelled=True) as dataset:
            tallies = (
                self._scorer.tally(dataset, start, min(start + SAMPLES_PER_LEASE, len(dataset)))
                for start in range(0, len(dataset), SAMPLES_PER_LEASE)
            )
            return self._scorer.task.metrics(np.asarray(sum(tallies)))

    def _opened(self, path: PathLike, labelled: bool) -> Dataset:
        dataset = Dataset(path)
        dataset.store.check()
        return dataset.conformed(self.schema, labelled)


def load(run: PathLike, which: str = "best", device: Device = "cpu") -> TrainedModel:
    """A run's "best" or "final" model. `run` may also be a model's own file."""
    return TrainedModel(load_model(find_model(Path(run), which)), device)


def find_model(run: Path, which: str) -> Path:
    if run.is_file():
        return run
    path = model_path(run, which)
    if path.exists():
        return path
    if not is_run(run):
        state = "is not a run's folder" if run.exists() else "does not exist"
        raise UserError(f"{run} {state}. Give the folder that `hpcdl train --out` wrote.")
    summary = read_summary(run)
    state = f"its status is {summary.get('status')}" if summary else "it has not ended"
    saved = " or ".join(map(str, sorted(run.glob("*.h5"))))
    raise UserError(
        f"{run} has no {which} model: {state}." + (f" You can give {saved}." if saved else "")
    )
