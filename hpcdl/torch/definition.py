"""A registered PyTorch model, as a `Definition`."""

import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace as changed
from torch import Tensor, nn

from hpcdl.checkpoint.fingerprint import Fingerprint
from hpcdl.checkpoint.model import Frozen, Model, ModelSpec, read_group
from hpcdl.config import Config, Device, SettingError
from hpcdl.engine.job import Job, Traits
from hpcdl.engine.program import LocalRank
from hpcdl.errors import UserError, some
from hpcdl.native.backends.base import HostArray, Shape
from hpcdl.torch.batches import module_shape, output_shape
from hpcdl.torch.devices import choose_device
from hpcdl.torch.forward import Forward, ModuleInference
from hpcdl.torch.freezing import freeze
from hpcdl.torch.learner import check_same
from hpcdl.torch.objectives import Loss, ModuleSchema, own_metrics, with_options
from hpcdl.torch.tensors import ModuleTensors, evaluating
from hpcdl.torch.trainer import ModuleTrainer
from hpcdl.torch.traits import traits_of
from hpcdl.training.evaluator import Evaluator, OwnMetric

PROBE_FRAMES = 256  # of the utterance that a model is first tried on


class ModuleDefinition:
    """Each rank makes the module from the same seed, and tries it on zeros."""

    def __init__(self, make: Callable[..., Any], spec: ModelSpec) -> None:
        assert spec.module
        self._name, self.spec = spec.module.name, spec
        make = with_options(make, 1, spec.module.options, "model.options")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(spec.module.seed)
            self.module = make(ModuleSchema.of(spec))
            if not isinstance(self.module, nn.Module) or not [*self.module.parameters()]:
                raise UserError(
                    f"the model {self._name!r} must be a torch.nn.Module with parameters, but its "
                    f"function gave a {type(self.module).__name__}."
                )
            self._output_shape = self._checked_outputs()  # which gives lazy layers their shapes
        freeze(self.module, spec.module.frozen)
        self._tensors = ModuleTensors(self.module)
        self.spec = replace(spec, module=self._tensors.spec(spec.module))
        self.layout = self._tensors.layout

    def describe(self) -> list[str]:
        return self._tensors.describe()

    def resolved(self, config: Config) -> Config:
        if config.optimizer.clip_delta:
            raise SettingError("optimizer.clip_delta", "is for hpcdl's own layers. Use clip_norm.")
        self._loss = Loss(config.loss, self.spec)
        settings, modes = config.validation, self._metrics[1]
        mode: Any = settings.mode or modes.get(str(settings.metric))
        if not mode and settings.metric in self.own_metrics()[0]:
            raise SettingError(
                "validation.mode",
                f'must be "min" or "max", as perfect outputs do not show whether a higher '
                f"{settings.metric} is better.",
            )
        return changed(config, validation=changed(settings, mode=mode))

    def checked(self, batch_size: int, is_weighted: bool) -> list[str]:
        """Autograd's gradients are right, and PyTorch itself refuses a batchnorm of one value."""
        if is_weighted:
            self._loss.check_weighable(self._output_shape)
        return []

    def training_flops(self, steps: int) -> float:
        """Unknown: PyTorch's counter misses some layers, such as LSTMs."""
        return 0.0

    def output_steps(self, lengths: HostArray, needed: HostArray) -> HostArray:
        steps = np.asarray(lengths * self._frames(lengths.max()) // lengths.max())
        for length in np.unique(lengths[steps < 1.25 * needed + 4]):
            steps[lengths == length] = self._frames(length)
        return steps

    def traits(self) -> Traits:
        return traits_of(self._tensors)

    def initial_state(self, seed: int) -> HostArray:
        return self._tensors.state()

    def fine_tuned(self, source: Model, path: Path, seed: int) -> tuple[HostArray, list[str]]:
        """Each tensor that still has its name and shape is kept."""
        head = "" if self.spec.has_outputs_of(source.spec) else self._head()
        kept = ((k, v) for k, v in source.tensors() if not (head and k.startswith(head)))
        taken = self._tensors.assign(kept if source.spec.module else ())
        if not taken:
            raise UserError(f"--init-from {path} has no layer that fits this model and dataset.")
        names = [*self._tensors.parameter_names, *self._tensors.frozen_names]
        fresh = (name.rpartition(".")[0] or name for name in names if name not in taken)
        return self._tensors.state(), list(dict.fromkeys(fresh))

    def load_frozen(self, path: Path) -> None:
        if names := set(self._tensors.frozen_names):
            for group in "state", "frozen":  # they may not have been frozen then
                self._tensors.assign(each for each in read_group(path, group) if each[0] in names)

    def frozen(self) -> Frozen:
        arrays = list(self._tensors.frozen())  # so that the rest of the module can be freed
        return lambda: arrays

    def fingerprint(self, has_frozen: bool = False) -> Fingerprint:
        return self._tensors.fingerprint(has_frozen)

    def new_learner(self, job: Job, local: LocalRank, cleanup: ExitStack) -> ModuleTrainer:
        if job.frozen_from:
            self.load_frozen(Path(os.fsdecode(job.frozen_from)))
        check_same(self._tensors.fingerprint(), job)
        return ModuleTrainer(self._tensors, self._metrics[0], job, local, cleanup)

    def own_metrics(self) -> tuple[list[str], bool]:
        metrics = self._metrics[0]
        return [each.name for each in metrics], not all(each.is_per_sample for each in metrics)

    def evaluators(self, model: Model, device: Device) -> Callable[[int], Evaluator]:
        module = self.trained(model).to(choose_device(device))
        evaluator = Evaluator(self.spec, ModuleInference(module, self.spec), self._metrics[0])
        return lambda longest: evaluator

    def trained(self, model: Model) -> nn.Module:
        """The module with all of a stored model's tensors, in eval mode."""
        assert model.spec.module and self.spec.module
        taken, ours = self._tensors.assign(model.tensors()), self.spec.module
        wrong = ours.dtypes.keys() - ours.aliases.keys() - taken
        if wrong := wrong | (ours.dtypes.keys() ^ model.spec.module.dtypes.keys()):
            raise UserError(
                f"the model {self._name!r} is no longer the one that was trained. These tensors "
                f"are new, gone or of another shape: {some(sorted(wrong), 5)}."
            )
        module: nn.Module = self.module.eval()
        return module

    @cached_property
    def _metrics(self) -> tuple[list[OwnMetric], dict[str, str]]:
        return own_metrics(self.spec, self._output_shape)

    def _try(self, steps: int) -> tuple[Tensor, Tensor | None]:
        """On a batch of two."""
        is_samples = self.spec.schema.kind == "samples"
        x = torch.zeros(2, *([] if is_samples else [steps]), *module_shape(self.spec.schema))
        with evaluating(self.module):
            return Forward(self.module, self.spec)(x, torch.tensor([steps] * 2))

    def _frames(self, length: Any) -> int:
        _, frames = self._try(int(length))
        assert frames is not None
        return int(frames[0])

    def _checked_outputs(self) -> Shape:
        """Their shape for one sample or step."""
        spec, kind, width = self.spec, self.spec.schema.kind, self.spec.task().outputs
        shape = tuple(self._try(PROBE_FRAMES if kind == "utterances" else spec.window)[0].shape)
        leading = {"samples": (2,), "recordings": (2, spec.window)}.get(kind, (2, *shape[1:2]))
        own = shape[len(leading) :]
        schema, wanted = spec.schema, output_shape(spec.schema, width)
        # Of a field with channels, any other shape would leave their order unclear.
        is_clear = wanted[0] in (1, width) or own in ((width,), schema.target_shape)
        fits = own == wanted or (schema.has_targets and math.prod(own) == width and is_clear)
        if shape[: len(leading)] != leading or not fits:
            cure = "That is schema.output_shape." if wanted[1:] else "Its width is schema.outputs."
            raise UserError(
                f"the model {self._name!r} gives outputs of shape {list(shape)} for a batch of 2, "
                f"but the dataset needs {[*leading, *wanted]}. {cure}"
            )
        return own

    def _head(self) -> str:
        """What starts the names of the last layer that is as wide as the outputs."""
        names = self._tensors.parameter_names[::-1]
        wide = (n for n in names if self._tensors[n].shape[:1] == self._output_shape[:1])
        layer, dot, _ = next(wide, "").rpartition(".")
        return layer + dot
