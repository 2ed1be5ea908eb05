"""A model of hpcdl's own layers, as a `Definition`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from msgspec.structs import replace as changed

from hpcdl.checkpoint.fingerprint import Fingerprint
from hpcdl.checkpoint.model import Frozen, Model, ModelSpec
from hpcdl.config import Config, Device, SettingError
from hpcdl.engine.job import Job, Traits
from hpcdl.engine.program import LocalRank
from hpcdl.errors import UserError
from hpcdl.native.backends import open_backend
from hpcdl.native.backends.base import HostArray
from hpcdl.native.inference import NativeInference
from hpcdl.native.learner import NativeLearner
from hpcdl.native.stored import architecture_of
from hpcdl.training.evaluator import Evaluator
from hpcdl.training.learnability import checked_layers


class NativeDefinition:
    def __init__(self, spec: ModelSpec) -> None:
        self._architecture = architecture_of(spec)
        self.spec = replace(spec, layers=self._architecture.tables())
        self.layout = self._architecture.layout

    def describe(self) -> list[str]:
        return self._architecture.describe()

    def resolved(self, config: Config) -> Config:
        needs_numpy = self._architecture.needs_numpy
        if needs_numpy and config.train.device == "cuda":
            raise SettingError(
                "train.device", 'is "cuda", but a layer of yours needs NumPy arrays.'
            )
        self.spec.task().configure(config.loss)
        self._architecture.frozen_layers(config.train.freeze)  # refuses what cannot be frozen
        train = changed(config.train, device="cpu") if needs_numpy else config.train
        return changed(config, train=train, layers=self.spec.layers)

    def checked(self, batch_size: int, is_weighted: bool) -> list[str]:
        return [*checked_layers(self._architecture, self.spec, batch_size)]

    def training_flops(self, steps: int) -> float:
        return self._architecture.chain.training_flops(steps, with_dx=False)

    def output_steps(self, lengths: HostArray, needed: HostArray) -> HostArray:
        steps: HostArray = self._architecture.chain.output_steps(lengths)
        return steps

    def traits(self) -> Traits:
        return Traits()

    def initial_state(self, seed: int) -> HostArray:
        return self._architecture.initial_state(seed)

    def fine_tuned(self, source: Model, path: Path, seed: int) -> tuple[HostArray, list[str]]:
        """Each layer that still has its type and shapes keeps its weights."""
        if source.spec.module:
            raise UserError(f"--init-from {path} is a PyTorch model, and this one is of `layers`.")
        theirs, ours = architecture_of(source.spec), self._architecture
        learning = [index for index, layer in enumerate(ours.layers) if layer.tensors]
        state, fresh = ours.initial_state(seed), []
        for index in learning:
            signatures = [
                [
                    (type(layer), {k: v.shape for k, v in layer.tensors.items()})
                    for layer in each.layers[index : index + 1]
                ]
                for each in (ours, theirs)
            ]
            is_other_head = index == learning[-1] and not self.spec.has_outputs_of(source.spec)
            if signatures[0] != signatures[1] or is_other_head:
                fresh.append(str(index))
                continue
            for name in (f"{index}.{each}" for each in ours.layers[index].tensors):
                ours.layout.view(state, name)[...] = source.layout.view(source.state, name)
        if len(fresh) == len(learning):
            raise UserError(f"--init-from {path} has no layer that fits this model and dataset.")
        return state, fresh

    def load_frozen(self, path: Path) -> None:
        """All its parameters are in the state."""

    def frozen(self) -> Frozen:
        return tuple

    def fingerprint(self, has_frozen: bool = False) -> Fingerprint:
        """Every rank makes it from the same tables."""
        return {}

    def new_learner(self, job: Job, local: LocalRank, cleanup: ExitStack) -> NativeLearner:
        return NativeLearner(job, local, cleanup)

    def own_metrics(self) -> tuple[list[str], bool]:
        return [], False

    def evaluators(self, model: Model, device: Device) -> Callable[[int], Evaluator]:
        if device == "cuda" and self._architecture.needs_numpy:
            raise UserError('the device is "cuda", but a layer of yours needs NumPy arrays.')
        ops = open_backend("cpu" if self._architecture.needs_numpy else device)

        def evaluator(longest: int) -> Evaluator:
            inference = NativeInference(model.spec, ops, longest)
            ops.mirror(inference.network.state).write(model.state)
            return Evaluator(model.spec, inference)

        return evaluator
