"""What a run needs to know of a model: of hpcdl's own layers, or of a registered PyTorch one."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from hpcdl.checkpoint.fingerprint import Fingerprint
from hpcdl.checkpoint.model import Frozen, Model, ModelSpec
from hpcdl.config import Config, Device, SettingError
from hpcdl.engine.job import Job, Traits
from hpcdl.engine.program import JobLearner, LocalRank
from hpcdl.engine.protocol.worker import Step
from hpcdl.errors import UserError, suggest
from hpcdl.native.backends.base import HostArray
from hpcdl.native.definition import NativeDefinition
from hpcdl.state import StateLayout
from hpcdl.training.evaluator import Evaluator


class Weights(Protocol):
    """What the builder of a job needs of any model, a script's included."""

    @property
    def layout(self) -> StateLayout: ...

    def describe(self) -> list[str]:
        """The table of its layers."""

    def traits(self) -> Traits: ...

    def initial_state(self, seed: int) -> HostArray: ...

    def load_frozen(self, path: Path) -> None:
        """Takes its frozen parameters from a model or a checkpoint."""

    def frozen(self) -> Frozen: ...

    def fingerprint(self, has_frozen: bool = False) -> Fingerprint:
        """Until it `has_frozen`, it may leave out values that `load_frozen` could replace."""


class StepLearner(JobLearner, Protocol):
    def train(self, step: Step) -> None: ...


class Definition(Weights, Protocol):
    spec: ModelSpec  # with every default filled in

    def resolved(self, config: Config) -> Config:
        """Refuses what does not suit the model, and fills in what depends on it."""

    def checked(self, batch_size: int, is_weighted: bool) -> list[str]:
        """Refuses a model that cannot learn, and gives a warning of one that may not."""

    def training_flops(self, steps: int) -> float:
        """The work for one sample, or for one utterance of so many steps."""

    def output_steps(self, lengths: HostArray, needed: HostArray) -> HostArray:
        """Each utterance's output frames. A count far above what is `needed` may be an estimate."""

    def fine_tuned(self, source: Model, path: Path, seed: int) -> tuple[HostArray, list[str]]:
        """A state with each of the source's tensors that fits, and the names of the rest."""

    def new_learner(self, job: Job, local: LocalRank, cleanup: ExitStack) -> StepLearner: ...

    def own_metrics(self) -> tuple[list[str], bool]:
        """The registered metrics' names, and whether one needs all outputs at once."""

    def evaluators(self, model: Model, device: Device) -> Callable[[int], Evaluator]:
        """The function takes the most rows that an item will have."""


# `register_model` adds to it, so that nothing here imports PyTorch.
MODELS: dict[str, Callable[[ModelSpec], Definition]] = {}


def definition_of(spec: ModelSpec) -> Definition:
    if not spec.module:
        return NativeDefinition(spec)
    if (name := spec.module.name) is None:
        raise UserError(
            "this model is from a script's own loop, and only that script has its code. "
            "`hpcdl export --format safetensors` gives its state dict."
        )
    if name not in MODELS:
        hint = f"{suggest(name, MODELS)} " if MODELS else ""
        raise SettingError(
            "model.name",
            f"is {name!r}, which is not registered. {hint}Give the --plugin that registers it, or "
            "in Python import that first.",
        )
    return MODELS[name](spec)
