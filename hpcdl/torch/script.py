"""What a call of `elastic` asks for: its checks, and its inputs to the builder of jobs."""

import hashlib
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace as changed
from torch import nn
from torch.optim import Optimizer
from xxhash import xxh3_64_hexdigest

from hpcdl.checkpoint.fingerprint import FROZEN, IF_RECORDED, TOLERANCE, Fingerprint
from hpcdl.checkpoint.format import frozen_sums
from hpcdl.checkpoint.model import Frozen, ModelSpec, ModuleSpec
from hpcdl.checkpoint.restore import changed_error
from hpcdl.checkpoint.run_dir import check_folder, is_final, planned_budget
from hpcdl.config import Config, SettingError, flat_settings, load_config
from hpcdl.data.fitting import fit_inputs, with_medians
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.engine.job import NOT_FOR_SCRIPTS, Callback, Job, Nodes, Part, ScriptFacts, Traits
from hpcdl.engine.program import StartingPoint
from hpcdl.engine.protocol.messages import Split
from hpcdl.errors import Finished, UserError, some
from hpcdl.launch.supervised import launcher_overrides
from hpcdl.monitor.records import read_summary
from hpcdl.mpi.grouping import Groups
from hpcdl.native.backends.base import HostArray
from hpcdl.state import StateLayout
from hpcdl.torch.data.probes import array_checksums, content_checksum
from hpcdl.torch.data.sources import Data, Source, source_of
from hpcdl.torch.groups.group import own_group
from hpcdl.torch.groups.tensors import GroupTensors
from hpcdl.torch.reach import user_modules, variables
from hpcdl.torch.state.kept import is_stateful
from hpcdl.torch.state.loop_state import Inventory
from hpcdl.torch.state.schedules import schedulers_among
from hpcdl.torch.tensors import ModuleTensors, sums
from hpcdl.torch.traits import traits_of
from hpcdl.torch.trees import to_arrays
from hpcdl.torch.validation import Validation
from hpcdl.training.builder import Inputs, build_job, find_start
from hpcdl.training.overrides import without_alternatives
from hpcdl.training.setup import import_warnings, open_checked, spec_of, with_batcher

OWN_KEYS = (
    *(*NOT_FOR_SCRIPTS, "layers", "batch.accumulate", "validation.fraction"),
    *("train.freeze", "train.precision", "train.tf32"),
)
DATASET_KEYS = ("data", "augment", "batch.batcher", "batch.length", "batch.segment")
# Left out of a script's checksum while they are unset, so that it stays what it was before them.
LATER_KEYS = {"train.steps": None, "validation.every_steps": 0}


@dataclass
class Script:
    """The arguments of `elastic`. To the builder, it is also the model's `Weights`."""

    model: nn.Module
    optimizers: list[Optimizer]
    data: Data
    out: Path
    epochs: int | None = None
    steps: int | None = None
    validate: Callable[..., Any] | None = None
    valid: Any = None
    callback: Callback | None = None
    keep: Mapping[str, Any] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    trainer: str | None = None  # the name of the library whose loop it is, if not the user's
    more_roots: Callable[[], Mapping[str, Any]] = dict  # of the objects that such a loop uses

    @cached_property
    def tensors(self) -> ModuleTensors:
        """Refuses a model or an optimiser that cannot work."""
        if not isinstance(self.model, nn.Module):
            raise UserError(f"the model is a {type(self.model).__name__}, not a torch.nn.Module.")
        tensors = (GroupTensors if own_group().size > 1 else ModuleTensors)(self.model)
        _check_optimizers(self.optimizers, self.model)
        return tensors

    @cached_property
    def config(self) -> Config:
        self.data = data = self.data.of_loader()
        self._check_arguments()
        overrides = {**self.overrides, **launcher_overrides()}
        own = {
            "train.epochs": self.epochs,
            "train.steps": self.steps,
            "batch.size": data.batch_size,
        }
        sizes = {"batch.size": 1} | {key: int(value) for key, value in own.items() if value}
        try:
            config = load_config({}, sizes | overrides, locates=False)
            config = self._checked(without_alternatives(config, overrides.keys()))
        except SettingError as error:
            raise UserError(f"elastic: {error}") from error
        if not {"train.epochs", "train.steps"} & {*sizes, *overrides}:
            raise UserError("give a budget: either `epochs` or `steps`.")
        if self.trainer and {"train.epochs", "train.steps", "batch.size"} & overrides.keys():
            raise UserError(
                f"set the budget and the batch size in the arguments of {self.trainer}."
            )
        size = config.batch.total or config.batch.size * int(data.accumulate)
        if not data.is_stored and data.batch_size and not config.batch.total:
            self.data = data.with_batch_size(config.batch.size)
        return changed(config, batch=changed(config.batch, size=size))

    @cached_property
    def source(self) -> Source:
        config = self.config
        return source_of(self.data, config, is_split=not self.trainer)

    @cached_property
    def validation(self) -> Validation | None:
        return Validation(self.validate, self.valid, self.data) if self.validate else None

    @cached_property
    def kept(self) -> dict[str, Any]:
        """Those of `keep` that hpcdl does not know better how to save."""
        known = [self.model, *schedulers_among(self.keep.values(), self.optimizers)]
        others = {k: v for k, v in self.keep.items() if all(v is not each for each in known)}
        kept = {k: v for k, v in others.items() if not isinstance(v, Optimizer)}
        for name, each in kept.items():
            if not is_stateful(each):
                raise UserError(f"keep[{name!r}] needs the methods state_dict and load_state_dict.")
            to_arrays(each.state_dict(), f"the state of keep[{name!r}]")
        return kept

    def restore_kept(self, tree: Mapping[str, Any]) -> None:
        for name in self.kept.keys() & tree.get("kept", {}).keys():
            self.kept[name].load_state_dict(tree["kept"][name])

    def roots(self) -> dict[str, Any]:
        """From which all that the loop trains with can be reached. Call it from the script."""
        given = {"optimizer": self.optimizers, "keep": dict(self.keep), "dataset": self.data[:3]}
        layers = {f"model.{name}": each for name, each in self.model.named_modules()}
        return {**self.more_roots(), **variables(), **given, **layers}

    @property
    def layout(self) -> StateLayout:
        return self.tensors.whole_layout

    def describe(self) -> list[str]:
        return self.tensors.describe()

    def traits(self) -> Traits:
        traits = traits_of(self.tensors, self._inventory.optimizers, self.source.first_sample())
        cases = [
            (self.trainer, f"{self.trainer} needs the same weights on all workers at every step"),
            (self.source.caveat, self.source.caveat),
            (self._inventory.found.averages, "the loop keeps an averaged model"),
        ]
        caveat = next((reason for applies, reason in cases if applies), traits.caveat)
        return traits._replace(caveat=caveat)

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

    @cached_property
    def shared_facts(self) -> Fingerprint:
        """What all ranks must have built alike."""
        return {
            **self.tensors.fingerprint(),
            "the optimiser": some(type(each).__name__ for each in self.optimizers),
            "accumulate": str(self.data.accumulate),
            "validate": "given" if self.validate else "not given",
            **self.source.fingerprint(),
        }

    def fingerprint(self, has_frozen: bool = False) -> Fingerprint:
        return self.shared_facts | self._recorded_facts

    def start(self, nodes: Nodes, gigabits: float) -> tuple[Job, StartingPoint]:
        """Builds the job on rank 0, and finds what it starts from."""
        job, start = find_start(self.job(nodes, gigabits), lambda spec: self)
        return job, start._replace(plan=self.source.plan())

    def job(self, nodes: Nodes, gigabits: float, groups: Groups = ()) -> Job:
        """Checks the script, on the one rank that builds the job.

        Raises:
            Finished: If this very script has finished its run already.
            UserError: If the arguments cannot work, or the folder holds another run.
        """
        module = self.tensors.spec(ModuleSpec(None))
        self._recorded_facts = self.source.contents() | {f"{IF_RECORDED}`keep`": some(self.kept)}
        sources = self._sources()
        try:
            job = build_job(self._inputs(module), nodes, gigabits, self.out, True, groups)
        except SettingError as error:
            raise UserError(f"elastic: {error}") from error
        if self.trainer and len(job.workers) > 1 and (mode := job.choice().mode) != "gradients":
            raise UserError(
                f'{self.trainer} under hpcdl cannot use the mode "{mode}", as it validates and '
                "saves between any two steps. Unset the keys of [easgd], except for easgd.wire."
            )
        found = self._inventory.schedulers or self._inventory.found.by_name
        facts = ScriptFacts(self._checksum(job.config), sources, bool(found or self.kept))
        job = replace(job, script=facts._replace(is_trainer=bool(self.trainer)))
        self._check_finished(facts, job.config.train.budget)
        return job

    @cached_property
    def _inventory(self) -> Inventory:
        return Inventory(self.roots(), self.optimizers, self.tensors)

    def _check_arguments(self) -> None:
        data = self.data
        counts = {"batch_size": data.batch_size, "epochs": self.epochs, "steps": self.steps}
        counts = {name: value for name, value in counts.items() if value is not None}
        for name, value in (counts | data._asdict()).items():
            least = {"num_workers": 0, "accumulate": 1}.get(name, 1 if name in counts else None)
            if least is not None and (not isinstance(value, numbers.Integral) or value < least):
                raise UserError(f"{name} must be a whole number from {least}, not {value!r}.")
        problems = [
            (self.epochs and self.steps, "give either `epochs` or `steps`, but not both."),
            (data.is_stored and data.collate_fn, "collate_fn is for a PyTorch dataset."),
            (data.is_stored and not data.batch_size, "give a batch_size."),
            (self.valid is not None and not self.validate, "`valid` needs `validate`."),
            (
                self.callback and not self.validate,
                "the callback is for validations. Give `validate`.",
            ),
            (not isinstance(self.keep, Mapping), "`keep` must be a dict of objects by name."),
        ]
        for problem in (text for applies, text in problems if applies):
            raise UserError(problem)

    def _checked(self, config: Config) -> Config:
        usual, foreign = (
            flat_settings(Config()),
            OWN_KEYS + DATASET_KEYS * (not self.data.is_stored),
        )
        for key, value in flat_settings(config).items():
            if value != usual[key] and (key in foreign or key.partition(".")[0] in foreign):
                raise SettingError(key, "has no effect here. Your script does that itself.")
        settings = config.validation
        if not self.validate and (settings.patience or settings.tester or settings.metric):
            raise SettingError("validation", "keys need the argument `validate`.")
        return config

    def _inputs(self, module: ModuleSpec) -> Inputs:
        identity, config = Scaling.identity(), self.config
        if self.data.is_stored:
            with ExitStack() as datasets:
                stored = open_checked(Path(self.data.dataset), datasets)
                stored = with_medians(stored.conformed(stored.schema))
                config = with_batcher(config, stored.schema)
                scaling = fit_inputs(stored, config.data)
                spec = replace(spec_of(config, stored), input_scaling=scaling)
                warnings = import_warnings(stored)
        else:
            spec, warnings = ModelSpec((), Schema((), None), identity, identity), []
            config = with_batcher(config, spec.schema)
        spec = replace(spec, module=module, target_scaling=identity)
        if config.validation.tester and (self.kept or self._inventory.found.averages):
            raise SettingError(
                "validation.tester",
                "never trains, and so has no averaged or kept objects. Unset it.",
            )
        valid, piece = self.validation.part() if self.validation else (None, 1)
        scored: dict[Split, Part] = {"valid": valid} if valid else {}
        train, notices = self.source.part(), [*self.source.notices]
        if any(each.dtype == torch.float64 for each in self.tensors.parameters()):
            notices.append("The model has float64 parameters, which the centre holds in float32.")
        return Inputs(config, self, spec, train, scored, notices, warnings, piece)

    def _check_finished(self, facts: ScriptFacts, budget: int) -> None:
        summary = read_summary(self.out) or {}
        if is_final(summary) and budget <= planned_budget(self.out)[0]:
            then = summary.get("sources", {})
            changes = [name for name, now in facts.sources.items() if then.get(name, now) != now]
            if not changes and summary.get("script") == facts.checksum:
                raise Finished(f"{self.out} is finished, so the model just gets its final weights.")
            raise UserError(
                f"{self.out} holds a finished run, and "
                f"{some(changes) or 'the script, or an argument or setting of it,'} has changed "
                f"since. Choose another `out`, or extend it with a budget above {budget}."
            )
        check_folder(self.out, True, budget)

    def _sources(self) -> dict[str, str]:
        sources = array_checksums(variables()) if self.data.dataset is None else {}
        for name, data in (
            ("the training data", self.data.dataset),
            ("the validation data", self.valid),
        ):
            if data is not None and not isinstance(data, str | Path):
                sources[name] = content_checksum(data)
        for name, path in user_modules().items():
            with suppress(OSError):
                sources[f"the module {name}"] = xxh3_64_hexdigest(path.read_bytes())
        return sources

    def _checksum(self, config: Config) -> str:
        """A restart runs the same text with the same arguments. Anything else is another run."""
        main = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
        settings = flat_settings(config)
        del settings["checkpoint.keep"]
        facts = [
            main.read_bytes() if main.is_file() else b"",
            sys.argv[1:],
            {k: v for k, v in settings.items() if (k, v) not in LATER_KEYS.items()},
            [each for each in self.shared_facts.items() if isinstance(each[1], str)],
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
