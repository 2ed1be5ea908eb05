"""`Elastic`, a strategy for `lightning.Trainer`. Each worker runs a trainer on a single device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from hpcdl.checkpoint.run_dir import checkpoint_paths
from hpcdl.errors import import_extra, some
from hpcdl.files import PathLike
from hpcdl.mpi.launcher import current_launch, load_mpi, rank_on_node
from hpcdl.torch.adapter import TrainerRun, refuse_any
from hpcdl.torch.data.sources import Data
from hpcdl.torch.devices import device
from hpcdl.torch.groups.group import own_group
from hpcdl.torch.groups.sharding import gathered
from hpcdl.torch.loop import first_guess_of_place
from hpcdl.torch.script import Script

import_extra("lightning", "lightning")

from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

T = TypeVar("T")
NAME = "Lightning"
CHECKPOINT_ARGUMENT = 4  # the place of `ckpt_path` among those that `fit` passes on
# They replace parameters, schedulers or the loader, or train a trial of their own.
REFUSED_CALLBACKS = (
    callbacks.BatchSizeFinder,
    callbacks.GradientAccumulationScheduler,
    callbacks.LearningRateFinder,
    callbacks.ModelPruning,
    callbacks.StochasticWeightAveraging,
)
# The parts of Lightning's checkpoint that hpcdl saves in its own way, or that the script remakes.
NOT_KEPT = (
    *("state_dict", "optimizer_states", "lr_schedulers", "loops", "current_model_state"),
    *("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type"),
)
REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "avg": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}

rank_zero_only.rank = first_guess_of_place()[0]  # Lightning would take Slurm's first task


class Elastic(SingleDeviceStrategy):
    """Trains on hpcdl's workers in place of DDP, and resumes from `out` if that has a checkpoint.

    Args:
        out: The run's folder.
        overrides: Config keys, such as "easgd.wire", with their values.
        frozen_may_change: Whether to exchange frozen parameters too, as a module needs that
            unfreezes some later, or keeps a moving average in them.
        quiet: Whether hpcdl prints nothing.
    """

    strategy_name = "hpcdl"
    is_distributed = True

    def __init__(
        self,
        out: PathLike,
        overrides: Mapping[str, Any] | None = None,
        frozen_may_change: bool = False,
        quiet: bool = False,
    ) -> None:
        super().__init__()
        self._out, self._overrides = Path(out), overrides or {}
        self._frozen_may_change, self._quiet = frozen_may_change, quiet
        self.cluster_environment = LightningEnvironment()  # or it would take Slurm's or MPI's
        self.global_rank, self.world_size = first_guess_of_place()
        self.local_rank, self.node_rank = rank_on_node(), int(current_launch().rank > 0)
        self.run: TrainerRun | None = None  # from the start of `fit` on
        self._fit = ExitStack()

    @property
    def root_device(self) -> torch.device:
        return torch.device("cpu") if isinstance(self.accelerator, CPUAccelerator) else device()

    @property
    def is_global_zero(self) -> bool:
        return bool(self.global_rank == 0)

    def _configure_launcher(self) -> None:
        self._launcher = _InProcess(self)

    def setup_environment(self) -> None:
        if self.root_device.type != "cpu":  # the server takes no GPU
            super().setup_environment()

    @contextmanager
    def fitting(self, trainer: Trainer) -> Iterator[None]:
        """Ends the run with the block, also on an error."""
        self.run = trainer.fit_loop._combined_loader = None
        self._has_met = False
        # SIGTERM must stop the run at a checkpoint, where Lightning would exit at once.
        trainer._signal_connector.register_signal_handlers = lambda: None
        with self._fit:
            yield

    def resumes(self) -> bool:
        return bool(checkpoint_paths(self._out))

    def load_checkpoint(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        assert self.lightning_module
        refuse_any(
            NAME,
            (
                self.lightning_module.trainer.state.fn == "fit",
                "ckpt_path in `fit`. The run resumes from its own folder. To start from those "
                "weights, load them into the module first.",
            ),
        )
        return super().load_checkpoint(*arguments, **keywords)

    def save_checkpoint(self, checkpoint: dict[str, Any], *arguments: Any, **named: Any) -> None:
        super().save_checkpoint(gathered(checkpoint), *arguments, **named)

    def process_dataloader(self, dataloader: object) -> object:
        assert self.lightning_module
        trainer = self.lightning_module.trainer
        if not trainer.training:  # every worker validates on all the data
            return dataloader
        _check(trainer, dataloader, is_first=self.run is None)
        steps = trainer.max_steps if trainer.max_steps > 0 else None
        script = Script(
            self.lightning_module,
            [],
            Data(dataloader, accumulate=trainer.accumulate_grad_batches),
            self._out,
            epochs=None if steps else trainer.max_epochs,
            steps=steps,
            keep={"trainer": _TrainerState(trainer)},
            overrides=self._overrides,
            trainer=NAME,
            more_roots=lambda: {
                "schedulers": [each.scheduler for each in self.lr_scheduler_configs],
                "precision": self.precision_plugin,
                "callbacks": {each.state_key: each for each in trainer.callbacks},
            },
        )
        self.run = TrainerRun(script, self._quiet)
        return _Batches(self.run)

    def setup(self, trainer: Trainer) -> None:
        if (layer_sync := trainer._accelerator_connector._layer_sync) and own_group().size > 1:
            layer_sync.apply(self.model)
        super().setup(trainer)
        if trainer.state.fn != "fit":
            return
        trainer.fit_loop.setup_data()
        refuse_any(NAME, (self.run is None, "a `fit` without training batches."))
        assert self.run is not None
        run, loop = self.run, trainer.fit_loop
        run.script.optimizers = list(self.optimizers)
        finetunes = any(isinstance(each, callbacks.BaseFinetuning) for each in trainer.callbacks)
        with _all_trainable(run.script.model, self._frozen_may_change or finetunes):
            self._fit.enter_context(run)
        state: _TrainerState = run.script.keep["trainer"]
        if run.trains:
            state.resume(run)
            return
        self._fit.close()
        state.take_results()
        loop.max_batches = trainer.num_sanity_val_steps = 0

    def on_train_start(self) -> None:
        assert self.run is not None
        self.run.begin()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """The workers first meet here, by when each has guessed a logger's version for itself."""
        if not self._has_met:
            self._has_met = True
            for each in self.lightning_module.trainer.checkpoint_callbacks:
                each.dirpath = self.broadcast(getattr(each, "dirpath", None))

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        output = super().training_step(*arguments, **keywords)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self.run is not None and isinstance(loss, Tensor):
            self.run.log(loss=loss)
        return output

    def validation_step(self, *arguments: Any, **keywords: Any) -> Any:
        if self.run is not None:
            self.run.keep_alive()
        return super().validation_step(*arguments, **keywords)

    def on_train_end(self) -> None:
        self._fit.close()

    def barrier(self, name: str | None = None, *_: Any, **__: Any) -> None:
        module, launch = self.lightning_module, current_launch()
        owners = [module, module.trainer.datamodule] if module else []
        prepares = any(each and is_overridden("prepare_data", each) for each in owners)
        if name == "pre_setup" and prepares and self.run is None and launch.size != 1:
            load_mpi()
            from hpcdl.mpi.world import meet_other_ranks

            meet_other_ranks(launch)
        self._shared(None)

    def broadcast(self, obj: T, src: int = 0) -> T:
        values = self._shared(obj)
        return obj if len(values) < self.world_size or self.global_rank == src else values[src]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        refuse_any(NAME, (sync_grads, "all_gather with sync_grads."))
        return torch.stack([each.to(tensor.device) for each in self._shared(tensor.detach())])

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        values = self.all_gather(tensor)
        return REDUCTIONS[name](values.float() if name in ("mean", "avg") else values, 0)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self._shared(bool(decision))
        return False not in decisions if all else True in decisions

    def _shared(self, value: Any) -> list[Any]:
        return [value] if self.run is None else self.run.share(value)


class _InProcess(_Launcher):
    """hpcdl has started the ranks already."""

    is_interactive_compatible = True

    def __init__(self, strategy: Elastic) -> None:
        self._strategy = strategy

    def launch(self, function: Callable[..., T], *arguments: Any, trainer: Any, **named: Any) -> T:
        trainer._accelerator_connector.use_distributed_sampler = False
        if trainer.state.fn != "fit":
            return function(*arguments, **named)
        given = list(arguments)
        if self._strategy.resumes():  # the run's own checkpoint is at least as new
            given[CHECKPOINT_ARGUMENT] = None
        with self._strategy.fitting(trainer):
            return function(*given, **named)

    def kill(self, signum: Any) -> None:
        pass


class _Batches:
    def __init__(self, run: TrainerRun) -> None:
        self._run = run

    def __len__(self) -> int:
        return len(self._run)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._run:
            self._run.use_batch()
            yield batch
        if self._run.has_ended:  # another worker's trainer has stopped
            self._run.script.keep["trainer"].stop()


class _TrainerState:
    """The callbacks, the data module, the step counts and whatever the module's hook adds."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._saved: dict[str, Any] = {}
        loop = trainer.fit_loop.epoch_loop
        self._counters = (
            loop.batch_progress.total,
            loop.automatic_optimization.optim_progress.optimizer.step.total,
            loop.manual_optimization.optim_step_progress.total,
        )

    def state_dict(self) -> dict[str, Any]:
        whole = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        return {
            "checkpoint": {key: value for key, value in whole.items() if key not in NOT_KEPT},
            "counters": [each.state_dict() for each in self._counters],
            "logged_steps": self._trainer.fit_loop.epoch_loop._batches_that_stepped,
            "metrics": dict(self._trainer.callback_metrics),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def resume(self, run: TrainerRun) -> None:
        """Puts the trainer at the run's place, which may be in the middle of an epoch."""
        if not self._saved:
            return
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        self._restore_counts(run.first_epoch)
        connector._loaded_checkpoint = connector.dump_checkpoint(False) | self._saved["checkpoint"]
        self._keep_folders()
        connector.restore_datamodule()
        connector.restore_model()
        connector.restore_callbacks()
        connector._loaded_checkpoint = {}
        loop, done = trainer.fit_loop.epoch_loop, run.steps_done_in_epoch

        def reset_once() -> None:
            del loop.reset
            loop.reset()
            loop.batch_progress.current.increment_by(done * trainer.accumulate_grad_batches)

        loop.reset = reset_once

    def take_results(self) -> None:
        """On a rank that has not trained, for `ckpt_path="best"` and the like after `fit`."""
        if self._saved:
            self._restore_counts(self._saved["checkpoint"]["epoch"])
            self._keep_folders()
            states = self._saved["checkpoint"]["callbacks"]
            for each in (each for each in self._trainer.callbacks if states.get(each.state_key)):
                each.load_state_dict(states[each.state_key])

    def stop(self) -> None:
        self._trainer.should_stop, self._trainer.fit_loop.min_epochs = True, 0
        self._trainer.fit_loop.epoch_loop.min_steps = None

    def _restore_counts(self, epoch: int) -> None:
        loop = self._trainer.fit_loop
        for each, state in zip(self._counters, self._saved["counters"], strict=True):
            each.load_state_dict(state)
        loop.epoch_loop._batches_that_stepped = self._saved["logged_steps"]
        loop.epoch_progress.reset()
        loop.epoch_progress.increment_by(epoch)
        self._trainer.callback_metrics.update(self._saved["metrics"])

    def _keep_folders(self) -> None:
        """A logger's new version would move them, and they would forget their best scores."""
        states = self._saved["checkpoint"]["callbacks"]
        for each in self._trainer.checkpoint_callbacks:
            if folder := states.get(each.state_key, {}).get("dirpath"):
                each.dirpath = folder


@contextmanager
def _all_trainable(module: nn.Module, is_wanted: bool) -> Iterator[None]:
    frozen = [each for each in module.parameters() if is_wanted and not each.requires_grad]
    for each in frozen:
        each.requires_grad_(True)
    try:
        yield
    finally:
        for each in frozen:
            each.requires_grad_(False)


def _check(trainer: Any, loader: object, is_first: bool) -> None:
    refused = [type(e).__name__ for e in trainer.callbacks if isinstance(e, REFUSED_CALLBACKS)]
    limit, step = trainer.limit_train_batches, trainer.lightning_module.training_step
    refuse_any(
        NAME,
        (refused, f"the callback {some(refused)}. Remove it."),
        (trainer.reload_dataloaders_every_n_epochs, "reload_dataloaders_every_n_epochs."),
        (not is_first, "several training loaders. Join their datasets in one DataLoader."),
        (not isinstance(loader, DataLoader), f"a {type(loader).__name__}. Give a DataLoader."),
        (trainer.fast_dev_run, "fast_dev_run. Try the module with Lightning's own strategy."),
        (trainer.overfit_batches, "overfit_batches. Give a DataLoader of a Subset."),
        (limit != 1 or type(limit) is int, "limit_train_batches. Use max_steps, or a Subset."),
        (
            trainer.max_steps < 1 and trainer.max_epochs < 1,
            "no budget. Set max_epochs or max_steps.",
        ),
        (
            trainer._accelerator_connector._layer_sync and own_group().size == 1,
            "sync_batchnorm, except within groups. Give `hpcdl run` a --group-size.",
        ),
        (is_param_in_hook_signature(step, "dataloader_iter", explicit=True), "dataloader_iter."),
    )
