"""What a call of `elastic` asks for: its checks, rank 0's job for it, and its learner."""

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

import numpy as np
import torch
from msgspec.structs import replace as changed
from torch import nn
from torch.optim import Optimizer

from hpcdl.checkpoint.fingerprint import FROZEN, TOLERANCE, Fingerprint
from hpcdl.checkpoint.format import frozen_sums
from hpcdl.checkpoint.model import ModelSpec, ModuleSpec
from hpcdl.checkpoint.restore import changed_error
from hpcdl.checkpoint.run_dir import check_folder, is_final
from hpcdl.config import Config, SettingError, flat_settings, load_config
from hpcdl.data.dataset import Dataset
from hpcdl.data.fitting import fit_inputs
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.engine.job import NOT_FOR_SCRIPTS, Job, Nodes, Part, Seat, StartingPoint
from hpcdl.engine.protocol.messages import Lease, Split
from hpcdl.engine.protocol.worker import Step, Tally
from hpcdl.errors import Finished, UserError, some
from hpcdl.launch.supervised import given_settings
from hpcdl.monitor.records import read_summary
from hpcdl.torch.devices import generator_of
from hpcdl.torch.learner import ModuleLearner, check_same
from hpcdl.torch.loader import check_dataset, dataset_fingerprint
from hpcdl.torch.tensors import ModuleTensors, sums
from hpcdl.training.resuming import resumed
from hpcdl.training.setup import (
    check_server_memory,
    checked_roles,
    import_warnings,
    spec_of,
    with_batcher,
)

OWN_KEYS = (
    *(*NOT_FOR_SCRIPTS, "layers", "batch.accumulate", "validation.fraction"),
    *("train.freeze", "train.precision", "train.tf32"),
)
DATASET_KEYS = ("data", "augment", "batch.batcher", "batch.length", "batch.segment")


@dataclass
class Script:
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

    def fingerprint(self) -> Fingerprint:
        facts = self.tensors.fingerprint() | {
            "the optimiser": some(type(each).__name__ for each in self.optimizers),
            "accumulate": str(self.accumulate),
            "validate": "given" if self.validate else "not given",
        }
        if not self.is_stored:
            return facts | dataset_fingerprint(self.dataset)
        with Dataset(self.dataset) as dataset:
            return facts | {"the dataset's checksum": dataset.fingerprint()[:12]}

    def start(self, nodes: Nodes) -> tuple[Job, StartingPoint]:
        """On rank 0."""
        tensors, overrides = self.tensors, {**self.overrides, **given_settings()}
        try:
            job = self._job(self._config(overrides), nodes)
        except SettingError as error:
            raise UserError(f"elastic: {error}") from error
        summary = read_summary(self.out) or {}
        if is_final(summary) and summary.get("script") == job.script:
            raise Finished(f"{self.out} is finished, so the model just gets its final weights.")
        check_folder(self.out, True, job.config.train.epochs)
        check_server_memory(job)
        job, progress = resumed(job)
        if job.frozen_from:
            _check_frozen_sums(tensors, Path(os.fsdecode(job.frozen_from)))
        state = progress.centre.state if progress else tensors.state()
        return job, StartingPoint(state, progress, tensors.frozen)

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
        batch = changed(config.batch, size=config.batch.size * int(self.accumulate))
        return changed(config, batch=batch)

    def _job(self, config: Config, nodes: Nodes) -> Job:
        tensors, none = self.tensors, np.zeros(0, np.int64)
        roles = checked_roles(config, nodes, has_scoring=bool(self.validate))
        if self.is_stored:
            with Dataset(self.dataset) as stored:
                stored.store.check()
                config = with_batcher(config, stored.conformed(stored.schema).schema)
                spec = replace(spec_of(config, stored), target_scaling=Scaling.identity())
                spec = replace(spec, input_scaling=fit_inputs(stored, config.data))
                train, row_bytes = Part.of(stored), stored.store.row_bytes
                warnings = import_warnings(stored)
        else:
            spec = ModelSpec((), Schema((), None), Scaling.identity(), Scaling.identity())
            config, size = with_batcher(config, spec.schema), len(self.dataset)
            train, row_bytes, warnings = Part("", size, size, none, "", None), 1, []
        fingerprint = self.fingerprint()
        return Job(
            config=config,
            spec=replace(spec, module=tensors.spec(ModuleSpec(None))),
            layout=tensors.layout,
            model_table=tensors.describe(),
            flops_per_sample=0.0,
            train=train,
            scored={"valid": Part("", 0, 1, none, "", None)} if self.validate else {},
            row_bytes=row_bytes,
            **roles._asdict(),
            notices=list(self._notices()),
            warnings=warnings,
            out=bytes(self.out),
            resume=True,
            piece=1,
            fingerprint=fingerprint,
            script=self._checksum(config, fingerprint),
        )

    def _notices(self) -> Iterable[str]:
        groups = [group for each in self.optimizers for group in each.param_groups]
        if any("initial_lr" in group for group in groups):
            yield (
                "A learning-rate scheduler counts only its own worker's steps, and begins again at "
                "a restart. Set the rate from run.progress instead."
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


def _check_frozen_sums(tensors: ModuleTensors, checkpoint: Path) -> None:
    """Only the sums are compared, since a large tensor's float32 norm depends on the device."""
    for name, (total, norm) in frozen_sums(checkpoint).items():
        now, _ = sums(tensors[name.removeprefix(FROZEN)])
        if abs(now - total) > TOLERANCE * max(abs(total), norm):
            raise changed_error(f"{name} has other values")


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


class ScriptLearner(ModuleLearner):
    """All of a learner but `train`, which is the user's loop."""

    precision = "script"

    def __init__(self, script: Script, job: Job, seat: Seat, cleanup: ExitStack) -> None:
        check_same(script.fingerprint(), job)
        torch.set_num_threads(seat.threads)
        super().__init__(script.tensors, script.optimizers, job, cleanup)
        self._script, self._job = script, job
        wanted, device = job.config.train.device, script.tensors.device
        if wanted not in ("auto", device.type):
            raise UserError(
                f'train.device is "{wanted}", but the script has put its model on the '
                f"{device.type} device. hpcdl.torch.device() gives each rank its own."
            )
        self._generators = {"cpu": torch.default_generator, device.type: generator_of(device)}

    def train(self, lease: Lease, between_steps: Callable[[], bool]) -> Iterable[Step]:
        raise TypeError("a script trains in its own loop")

    def score(self, split: Split, start: int, stop: int) -> Tally:
        assert self._script.validate
        with self._replica.showing():
            metrics = _as_metrics(self._script.validate(self._script.model))
        if (wanted := self._job.config.validation.metric) not in (None, *metrics):
            raise UserError(f"validation.metric is {wanted!r}, but validate gave: {some(metrics)}.")
        return Tally(np.zeros(0), [], {name: (value, 1.0) for name, value in metrics.items()})

    def _more_state(self) -> dict[str, Any]:
        return {"random": {name: each.get_state() for name, each in self._generators.items()}}

    def _restore_more(self, tree: dict[str, Any]) -> None:
        for name in self._generators.keys() & tree["random"] if len(self._job.workers) == 1 else ():
            self._generators[name].set_state(tree["random"][name])


def _as_metrics(result: Any) -> dict[str, float]:
    try:
        if metrics := {str(name): float(value) for name, value in result.items()}:
            return metrics
    except (AttributeError, TypeError, ValueError, RuntimeError):
        pass
    raise UserError(
        f"validate must return numbers by name, as {{'accuracy': 0.9}}, but gave {result!r:.200}."
    )
