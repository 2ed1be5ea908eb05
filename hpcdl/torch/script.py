"""What a call of `elastic` asks for: its checks, and its inputs to the builder of jobs."""

import hashlib
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace as changed
from torch import nn
from torch.optim import Optimizer

from hpcdl.checkpoint.fingerprint import FROZEN, TOLERANCE, Fingerprint
from hpcdl.checkpoint.format import frozen_sums
from hpcdl.checkpoint.model import Frozen, ModelSpec, ModuleSpec
from hpcdl.checkpoint.restore import changed_error
from hpcdl.checkpoint.run_dir import check_folder, is_final
from hpcdl.config import Config, SettingError, flat_settings, load_config
from hpcdl.data.dataset import Dataset
from hpcdl.data.fitting import fit_inputs
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.engine.job import NOT_FOR_SCRIPTS, Job, Nodes, Part, Traits
from hpcdl.engine.program import StartingPoint
from hpcdl.engine.protocol.messages import Split
from hpcdl.errors import Finished, UserError, some
from hpcdl.launch.supervised import launcher_overrides
from hpcdl.monitor.records import read_summary
from hpcdl.native.backends.base import HostArray
from hpcdl.state import StateLayout
from hpcdl.torch.loader import check_dataset, dataset_fingerprint, first_sample
from hpcdl.torch.tensors import ModuleTensors, sums
from hpcdl.torch.traits import traits_of
from hpcdl.training.builder import Inputs, build_job, find_start
from hpcdl.training.setup import import_warnings, open_checked, spec_of, with_batcher

OWN_KEYS = (
    *(*NOT_FOR_SCRIPTS, "layers", "batch.accumulate", "validation.fraction"),
    *("train.freeze", "train.precision", "train.tf32"),
)
DATASET_KEYS = ("data", "augment", "batch.batcher", "batch.length", "batch.segment")


@dataclass
class Script:
    """The arguments of `elastic`. To the builder, it is also the model's `Weights`."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    dataset: Any
    batch_size: int
    epochs: int
    out: Path
    collate_fn: Callable[[Any], Any] | None
    num_workers: int
    accumulate: int
    validate: Callable[[Any], Any] | None
    overrides: Mapping[str, Any]

    @property
    def is_stored(self) -> bool:
        """Whether the dataset is one of hpcdl's."""
        return isinstance(self.dataset, str | os.PathLike)

    @cached_property
    def tensors(self) -> ModuleTensors:
        """Refuses the arguments that cannot work."""
        if not isinstance(self.model, nn.Module):
            raise UserError(f"the model is a {type(self.model).__name__}, not a torch.nn.Module.")
        tensors = ModuleTensors(self.model)
        _check_optimizers(self.optimizers, self.model)
        least = {"batch_size": 1, "epochs": 1, "accumulate": 1, "num_workers": 0}
        for name, value in ((name, getattr(self, name)) for name in least):
            if not isinstance(value, numbers.Integral) or value < least[name]:
                raise UserError(f"{name} must be a whole number from {least[name]}, not {value!r}.")
        if not self.is_stored:
            check_dataset(self.dataset)
        elif self.collate_fn:
            raise UserError("collate_fn is for a PyTorch dataset. One of hpcdl's comes in batches.")
        return tensors

    @property
    def layout(self) -> StateLayout:
        return self.tensors.layout

    def describe(self) -> list[str]:
        return self.tensors.describe()

    def traits(self) -> Traits:
        sample = None if self.is_stored else first_sample(self.dataset)
        return traits_of(self.tensors, self.optimizers, sample)

    def initial_state(self, seed: int) -> HostArray:
        return self.tensors.state()

    def frozen(self) -> Frozen:
        return self.tensors.frozen

    def load_frozen(self, path: Path) -> None:
        """A script makes its own, which must be those of the checkpoint.

        Where that has sums in place of checksums, the norms are left out: a large tensor's
        float32 norm depends on the device.
        """
        for name, (total, norm) in frozen_sums(path).items():
            now, _ = sums(self.tensors[name.removeprefix(FROZEN)])
            if abs(now - total) > TOLERANCE * max(abs(total), norm):
                raise changed_error(f"{name} has other values")

    def fingerprint(self, has_frozen: bool = False) -> Fingerprint:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        facts = self.tensors.fingerprint() | {
            "the optimiser": some(type(each).__name__ for each in self.optimizers),
            "accumulate": str(self.accumulate),
            "validate": "given" if self.validate else "not given",
        }
        if not self.is_stored:
            return facts | dataset_fingerprint(self.dataset)
        with Dataset(self.dataset) as dataset:
            return facts | {"the dataset's checksum": dataset.fingerprint()[:12]}

    def start(self, nodes: Nodes, gigabits: float) -> tuple[Job, StartingPoint]:
        """Builds the job on rank 0.

        Raises:
            Finished: If this very script has finished its run already.
            UserError: If the arguments cannot work, or the folder holds another run.
        """
        module = self.tensors.spec(ModuleSpec(None))
        try:
            config = self._config({**self.overrides, **launcher_overrides()})
            job = build_job(self._inputs(config, module), nodes, gigabits, self.out, resume=True)
        except SettingError as error:
            raise UserError(f"elastic: {error}") from error
        checksum = self._checksum(job.config, job.fingerprint)
        job = replace(job, script=checksum, notices=[*self._notices(job)])
        summary = read_summary(self.out) or {}
        if is_final(summary) and summary.get("script") == job.script:
            raise Finished(f"{self.out} is finished, so the model just gets its final weights.")
        check_folder(self.out, True, job.config.train.epochs)
        return find_start(job, lambda spec: self)

    def _config(self, overrides: Mapping[str, Any]) -> Config:
        sizes = {"train.epochs": int(self.epochs), "batch.size": int(self.batch_size)}
        config = load_config({}, {**sizes, **overrides}, locates=False)
        usual, foreign = flat_settings(Config()), OWN_KEYS + DATASET_KEYS * (not self.is_stored)
        for key, value in flat_settings(config).items():
            if value != usual[key] and (key in foreign or key.partition(".")[0] in foreign):
                raise SettingError(key, "has no effect here. Your script does that itself.")
        settings = config.validation
        if not self.validate and (settings.patience or settings.tester or settings.metric):
            raise SettingError("validation", "keys need the argument `validate`.")
        size = config.batch.total or config.batch.size * int(self.accumulate)
        return changed(config, batch=changed(config.batch, size=size))

    def _inputs(self, config: Config, module: ModuleSpec) -> Inputs:
        identity = Scaling.identity()
        if self.is_stored:
            with ExitStack() as datasets:
                stored = open_checked(Path(self.dataset), datasets)
                config = with_batcher(config, stored.conformed(stored.schema).schema)
                scaling = fit_inputs(stored, config.data)
                spec = replace(spec_of(config, stored), input_scaling=scaling)
                train, warnings = Part.of(stored), import_warnings(stored)
        else:
            spec = ModelSpec((), Schema((), None), identity, identity)
            config = with_batcher(config, spec.schema)
            train, warnings = Part(len(self.dataset), len(self.dataset)), []
        spec = replace(spec, module=module, target_scaling=identity)
        scored: dict[Split, Part] = {"valid": Part(0, 1)} if self.validate else {}
        return Inputs(config, self, spec, train, scored, [], warnings)

    def _notices(self, job: Job) -> Iterable[str]:
        groups = [group for each in self.optimizers for group in each.param_groups]
        if any("initial_lr" in group for group in groups):
            is_shared = job.choice().mode == "gradients"
            own = "" if is_shared else "counts only its own worker's steps, and "
            yield (
                f"A learning-rate scheduler {own}begins again at a restart. Set the rate from "
                "run.progress instead."
            )
        if any(each.dtype == torch.float64 for each in self.tensors.parameters()):
            yield "The model has float64 parameters, which the centre holds in float32."

    def _checksum(self, config: Config, fingerprint: Fingerprint) -> str:
        """A restart runs the same text with the same arguments. Anything else is another run."""
        main = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
        facts = [
            main.read_bytes() if main.is_file() else b"",
            sys.argv[1:],
            flat_settings(config),
            [each for each in fingerprint.items() if isinstance(each[1], str)],
            [each.state_dict()["param_groups"] for each in self.optimizers],
        ]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _check_optimizers(optimizers: Sequence[Any], model: nn.Module) -> None:
    own = {id(each) for each in model.parameters()}
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise UserError("the optimiser must be a torch.optim.Optimizer, or a list of them.")
    for optimizer in optimizers:
        for number, group in enumerate(optimizer.param_groups):
            for tensor in (each for each in group["params"] if id(each) not in own):
                raise UserError(
                    f"group {number} of the optimiser has a tensor of shape {list(tensor.shape)} "
                    "that is no parameter of the model, and so would not be exchanged. Give one "
                    "module that has them all, such as nn.ModuleList([model, criterion])."
                )
