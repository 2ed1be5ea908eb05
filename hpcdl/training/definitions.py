"""What a run needs to know of a model: of hpcdl's own layers, or of a registered PyTorch one."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from hpcdl.checkpoint.fingerprint import Fingerprint
from hpcdl.checkpoint.model import Model, ModelSpec, NamedArrays
from hpcdl.config import Config, Device, SettingError
from hpcdl.engine.job import Job, JobLearner, Seat
from hpcdl.errors import UserError, suggest
from hpcdl.native.backends.base import HostArray
from hpcdl.native.definition import NativeDefinition
from hpcdl.state import StateLayout
from hpcdl.training.evaluator import Evaluator


class Definition(Protocol):
    spec: ModelSpec  # with every default filled in
    layout: StateLayout

    def describe(self) -> list[str]:
        """The table of its layers."""

    def resolved(self, config: Config) -> Config:
        """Refuses what does not suit the model, and fills in what depends on it."""

    def checked(self, batch_size: int, is_weighted: bool) -> list[str]:
        """Refuses a model that cannot learn, and gives a warning of one that may not."""

    def training_flops(self, steps: int) -> float:
        """For one sample, or one utterance of so many steps."""

    def output_steps(self, lengths: HostArray, needed: HostArray) -> HostArray:
        """Of each utterance. One far above what is `needed` may be an estimate."""

    def initial_state(self, seed: int) -> HostArray: ...

    def fine_tuned(self, source: Model, path: Path, seed: int) -> tuple[HostArray, list[str]]:
        """A state with each of the source's tensors that fits, and the names of the rest."""

    def load_frozen(self, path: Path) -> None:
        """From a model or a checkpoint."""

    def frozen(self) -> NamedArrays: ...

    def fingerprint(self) -> Fingerprint: ...

    def new_learner(self, job: Job, seat: Seat, cleanup: ExitStack) -> JobLearner: ...

    def own_metrics(self) -> tuple[list[str], bool]:
        """Their names, and whether one of them needs all outputs at once."""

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


def new_learner(job: Job, seat: Seat, cleanup: ExitStack) -> JobLearner:
    return definition_of(job.spec).new_learner(job, seat, cleanup)
