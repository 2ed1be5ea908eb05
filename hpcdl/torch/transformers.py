"""`Trainer`, in place of `transformers.Trainer`. Each worker runs it on a single device."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

import torch

from hpcdl.checkpoint.lock import LOCK
from hpcdl.checkpoint.run_dir import checkpoint_paths
from hpcdl.errors import import_extra
from hpcdl.monitor.records import CONFIG, SUMMARY
from hpcdl.mpi.grouping import current_grouping
from hpcdl.mpi.launcher import current_launch
from hpcdl.torch.adapter import TrainerRun, refuse_any
from hpcdl.torch.data.sources import Data
from hpcdl.torch.devices import device
from hpcdl.torch.groups.group import own_group
from hpcdl.torch.groups.sharding import gathered, is_dtensor
from hpcdl.torch.loop import first_guess_of_place
from hpcdl.torch.script import Script
from hpcdl.torch.state.generators import Generators
from hpcdl.torch.state.kept import is_stateful

import_extra("transformers", "transformers")
import_extra("accelerate", "transformers")

import transformers
from accelerate import DistributedType, PartialState
from accelerate.utils import recursively_apply, send_to_device
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

NAME = "Transformers"
DECISIONS = (
    "should_training_stop",
    "should_epoch_stop",
    "should_log",
    "should_evaluate",
    "should_save",
)

if current_launch().size != 1:
    # With use_cpu, Accelerate would take MPI's ranks for its own, and train on the server too.
    PartialState._prepare_backend = lambda *_, **__: (None, DistributedType.NO)
    # It would advise torchrun when it finds a group's process group.
    logging.getLogger("transformers.training_args").addFilter(
        lambda record: "parallel_mode != ParallelMode.DISTRIBUTED" not in record.getMessage()
    )


class Trainer(transformers.Trainer):
    """Trains on hpcdl's workers in place of DDP. Import it before making `TrainingArguments`.

    The run's folder is `output_dir`. If that has a checkpoint of hpcdl's, `train` resumes from it.

    Args:
        overrides: Config keys, such as "easgd.wire", with their values.
        quiet: Whether hpcdl prints nothing.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *arguments: Any,
        overrides: Mapping[str, Any] | None = None,
        quiet: bool = False,
        **keywords: Any,
    ) -> None:
        args = args or transformers.TrainingArguments("tmp_trainer")
        _check(args)
        _place(args)
        self._overrides, self._quiet = overrides or {}, quiet
        self.run: Any = None  # a `TrainerRun`, from the start of `train` on
        self._predictions: deque[Any] = deque()
        super().__init__(model, args, *arguments, **keywords)

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *rest: Any, **named: Any
    ) -> Any:
        out, wanted = Path(str(self.args.output_dir)), resume_from_checkpoint
        if wanted is True:
            wanted = out.is_dir() and get_last_checkpoint(str(out))
        refuse_any(
            NAME,
            (trial is not None, "hyperparameter_search. Start a run for each trial."),
            (
                wanted and not (out / LOCK).exists() and not checkpoint_paths(out),
                "resume_from_checkpoint for another run's checkpoint. It resumes from output_dir "
                "by itself. To start from those weights, load them with from_pretrained.",
            ),
        )
        return super().train(None, None, *rest, **named)

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args) * first_guess_of_place()[1])

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        self.create_optimizer()
        self._kept = _TrainerState(self)
        self.run = run = TrainerRun(self._script(), self._quiet)
        with run:
            if run.trains:
                # On the instance, since a subclass may replace these without calling ours.
                self.get_train_dataloader = lambda: run
                own_step = cast(Any, self).training_step
                self.training_step = partial(self._leased_step, own_step)
                try:
                    return super()._inner_training_loop(*arguments, **keywords)
                finally:
                    del self.get_train_dataloader, self.training_step
        self._kept.apply()
        self.is_in_train, metrics = (
            False,
            dict(self.state.log_history[-1:] and self.state.log_history[-1]),
        )
        return TrainOutput(self.state.global_step, metrics.get("train_loss", math.nan), metrics)

    def _script(self) -> Script:
        args, out = self.args, Path(str(self.args.output_dir))
        loader = cast(Any, self).get_train_dataloader()
        # Scripts often save a tokenizer there first, so the folder need not be empty.
        builds_job = current_launch().rank == (1 if current_grouping.get() else 0)
        if builds_job and not any((out / e).exists() for e in (CONFIG, SUMMARY)):
            out.mkdir(parents=True, exist_ok=True)
            (out / LOCK).touch()
        optimizer: Any = self.optimizer
        steps = args.max_steps if args.max_steps > 0 else None
        return Script(
            self.model,
            [getattr(optimizer, "optimizer", optimizer)],
            Data(
                getattr(loader, "base_dataloader", loader),
                accumulate=args.gradient_accumulation_steps,
            ),
            out,
            epochs=None if steps else math.ceil(args.num_train_epochs),
            steps=steps,
            keep={"trainer": self._kept},
            overrides={"train.seed": (args.data_seed or args.seed) % 2**31, **self._overrides},
            trainer=NAME,
            more_roots=lambda: {
                "scheduler": self.lr_scheduler,
                "scaler": self.accelerator.scaler,
                "callbacks": {
                    type(each).__name__: each for each in self.callback_handler.callbacks
                },
            },
        )

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The run knows its steps best, since it may have begun on another number of workers."""
        _, per_epoch, *rest, steps = super().set_initial_training_values(args, dataloader)
        run = self.run
        if args.max_steps <= 0:
            steps = run.steps - math.floor(-args.num_train_epochs % 1 * per_epoch)
        epochs = run.first_epoch + math.ceil(
            (run.steps_done_in_epoch + steps - run.step) / per_epoch
        )
        return epochs, per_epoch, *rest, steps

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        super()._init_training_state(*arguments, **keywords)
        self._kept.apply()
        accumulate = self.args.gradient_accumulation_steps
        return self.run.first_epoch, self.run.steps_done_in_epoch * accumulate

    def _run_epoch(self, **keywords: Any) -> None:
        self.run.begin()
        if keywords["steps_trained_in_current_epoch"]:
            keywords["resume_from_checkpoint"] = self.args.output_dir  # so that it counts them
        super()._run_epoch(**keywords)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def _load_rng_state(self, checkpoint: Any) -> None:
        """The run has restored this worker's own."""

    def get_batch_samples(self, *arguments: Any, **keywords: Any) -> Any:
        batches, tokens = super().get_batch_samples(*arguments, **keywords)
        self.control.should_training_stop |= self.run.has_ended
        by_tokens = tokens is not None and self.args.average_tokens_across_devices
        self._weight = self.run.weigh(int(tokens)) if by_tokens else 1.0
        return batches, tokens

    def _leased_step(self, step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self.run.use_batch()
        loss = step(*arguments, **keywords)
        self.run.log(loss=loss * self.current_gradient_accumulation_steps)
        return loss * self._weight

    def _maybe_log_save_evaluate(self, tr_loss: Any, *arguments: Any, **keywords: Any) -> None:
        self._agree()
        control = self.control
        has_work = control.should_log or control.should_evaluate or control.should_save
        if control.should_log:
            losses = self.run.share(tr_loss.item())
            tr_loss.fill_(sum(losses) / len(losses))
        super()._maybe_log_save_evaluate(tr_loss, *arguments, **keywords)
        if has_work:
            self._agree()

    def _agree(self) -> None:
        """A callback may decide on one worker alone, and only the main one knows what it saved."""
        own = [getattr(self.control, name) for name in DECISIONS]
        shared = self.run.share([self.state.best_model_checkpoint, *map(bool, own)])
        (self.state.best_model_checkpoint, *_), *decisions = zip(*shared, strict=True)
        for name, answers in zip(DECISIONS, decisions, strict=True):
            setattr(self.control, name, any(answers))
        refuse_any(NAME, (self.control.should_epoch_stop, "a callback that ends an epoch early."))

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        if self.args.should_save:
            super()._save_checkpoint(*arguments, **keywords)
        elif self._is_sharded:
            gathered(self.model.state_dict())

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self._is_sharded and state_dict is None:
            state_dict = gathered(self.model.state_dict())
            for name, first in self.run.script.tensors.aliases.items() if self.run else ():
                state_dict[name] = state_dict[first]  # so that it is stored once
        super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._is_sharded:  # or else only the run's own checkpoints have all of its state
            super()._save_optimizer_and_scheduler(output_dir)

    @property
    def _is_sharded(self) -> bool:
        return any(map(is_dtensor, self.model.parameters()))

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        """During training the workers share the batches, unless their logits are too large."""
        can_share = not (self.preprocess_logits_for_metrics or self.args.batch_eval_metrics)
        if self.run is None or not self.is_in_train:
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        if can_share and len(self.run.share(None)) > 1:
            options = keywords.get("prediction_loss_only"), keywords.get("ignore_keys")
            dataloader = _SharedBatches(dataloader, self, *options)
        with (generators := Generators()).borrowed():
            generators.seed(0)  # so that all draw the same batches
            return super().evaluation_loop(dataloader, *arguments, **keywords)

    def prediction_step(self, *arguments: Any, **keywords: Any) -> Any:
        if self.run is not None:
            self.run.keep_alive()
        if self._predictions:
            return send_to_device(self._predictions.popleft(), self.args.device)
        return super().prediction_step(*arguments, **keywords)


class _SharedBatches:
    """Each worker predicts one of the next few batches, and hands the results to the others."""

    def __init__(self, loader: Any, trainer: Trainer, loss_only: bool | None, ignored: Any) -> None:
        self._loader, self._trainer, self.dataset = (
            loader,
            trainer,
            getattr(loader, "dataset", None),
        )
        self._loss_only = trainer.args.prediction_loss_only if loss_only is None else loss_only
        self._ignored = ignored

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        trainer, run, batches = self._trainer, self._trainer.run, iter(self._loader)
        size = trainer.args.eval_batch_size
        while group := [*islice(batches, run.workers)]:
            own = [
                trainer.prediction_step(
                    trainer.model, e, self._loss_only, ignore_keys=self._ignored
                )
                for e in group[run.worker :][:1] or group[: int(own_group().size > 1)]
            ][: int(run.worker < len(group))]  # FSDP needs all ranks of a group to run the model
            trainer._predictions.extend(result for each in run.share(own) for result in each)
            for batch in group:
                # Accelerate would cut a last batch's repeated loss to size, but it reads ahead too.
                count = find_batch_size(batch)
                trainer.gather_function = partial(_first_rows, None if count == size else count)
                yield batch


def _first_rows(count: int | None, tensors: Any) -> Any:
    return recursively_apply(lambda each: each[:count], tensors)


class _TrainerState:
    """Its `TrainerState`, and the state of its callbacks."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._saved = trainer, dict[str, Any]()

    def state_dict(self) -> dict[str, Any]:
        callbacks = self._callbacks().items()
        return {
            "state": asdict(self._trainer.state),
            "attributes": {
                k: v.state()["attributes"] for k, v in callbacks if isinstance(v, ExportableState)
            },
            "callbacks": {k: v.state_dict() for k, v in callbacks if is_stateful(v)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def apply(self) -> None:
        """The trainer's settings stay as the script has them now."""
        if not self._saved:
            return
        state, saved = self._trainer.state, TrainerState(**self._saved["state"])
        for name in "epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history":
            setattr(state, name, getattr(saved, name))
        for name in "best_metric", "best_global_step", "best_model_checkpoint":
            setattr(state, name, getattr(saved, name))
        for name, callback in self._callbacks().items():
            vars(callback).update(self._saved["attributes"].get(name, {}))
            if name in self._saved["callbacks"]:
                callback.load_state_dict(self._saved["callbacks"][name])

    def _callbacks(self) -> dict[str, Any]:
        return {type(each).__name__: each for each in self._trainer.callback_handler.callbacks}


def _check(args: Any) -> None:
    optimizer = str(getattr(args.optim, "value", args.optim))
    refuse_any(
        NAME,
        (args.deepspeed, "deepspeed. Use fully_shard, and give `hpcdl run` a --group-size."),
        (args.fsdp, "fsdp. Call fully_shard on the model, and give `hpcdl run` a --group-size."),
        (args.parallelism_config, "parallelism_config. Only fully_shard can shard the model."),
        (args.auto_find_batch_size, "auto_find_batch_size. Set the batch size yourself."),
        (args.enable_jit_checkpoint, "enable_jit_checkpoint. A signal writes a checkpoint anyway."),
        ("lomo" in optimizer or "layerwise" in optimizer, f"{optimizer}, which steps in backward."),
        (
            args.world_size > 1,
            "TrainingArguments that are distributed already. Import hpcdl.torch.transformers "
            "before you make them, and start the script with `hpcdl run`.",
        ),
    )


def _place(args: Any) -> None:
    """Gives this rank one device. Only the main worker is process 0, and so logs and saves."""
    where = torch.device("cpu") if args.device.type == "cpu" else device()
    if where.type != args.device.type:  # the server, which takes no GPU
        args.fp16, args.bf16, args.mixed_precision = False, False, "no"
    state = args.distributed_state
    vars(args)["_setup_devices"] = state.device = where
    args._n_gpu = int(where.type == "cuda")
    state.process_index = state.local_process_index = first_guess_of_place()[0]
