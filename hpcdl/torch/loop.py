"""`elastic`: a user's own training loop, as one of hpcdl's workers."""

import io
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from msgspec.structs import replace as changed
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcdl.checkpoint.optimizers import final_state
from hpcdl.checkpoint.run_dir import model_path
from hpcdl.config import ScheduleSettings, parse_table
from hpcdl.easgd.scaling_rules import scale_schedule
from hpcdl.engine import run as engine
from hpcdl.engine.job import Callback, Job
from hpcdl.engine.program import LocalRank, Program
from hpcdl.errors import Finished, UserError
from hpcdl.files import PathLike
from hpcdl.launch.preemption import listening
from hpcdl.monitor.records import read_summary
from hpcdl.mpi.grouping import Grouping, current_grouping, place_among
from hpcdl.mpi.launcher import current_launch
from hpcdl.native.optimizer import rate_factor
from hpcdl.native.stored import load_model
from hpcdl.torch.batches import Portion
from hpcdl.torch.data.sources import Data
from hpcdl.torch.devices import scalar
from hpcdl.torch.script import Script
from hpcdl.torch.script_learner import Logger, ScriptLearner
from hpcdl.torch.state.loop_state import Inventory
from hpcdl.torch.trees import from_arrays


def elastic(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    dataset: Any = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    out: PathLike | None = None,
    *,
    steps: int | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    num_workers: int = 0,
    accumulate: int = 1,
    validate: Callable[..., Mapping[str, Any]] | None = None,
    valid: Any = None,
    callback: Callback | None = None,
    keep: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> "Run":
    """Makes your own training loop one of hpcdl's workers.

    Use it in a `with` statement on every rank, and loop once over the `Run` that it gives.

    Args:
        model: The plain module, or in a group one under DDP or `fully_shard`. After the loop it
            holds the final weights.
        optimizer: Its optimiser, or a list of them.
        dataset: A map-style or iterable dataset, a `DataLoader`, or the path of an hpcdl dataset.
            With None the loop draws its own batches, and is given step numbers.
        batch_size: The samples in one worker's batch, unless "batch.total" is set. A group's
            ranks split it.
        epochs: The passes over the data, by all workers together.
        out: The run's folder. If it holds a checkpoint, the run resumes from that.
        steps: The optimiser steps as DDP would count them, in place of `epochs`.
        collate_fn: As for a `DataLoader`.
        num_workers: As for a `DataLoader`.
        accumulate: The batches in one optimiser step.
        validate: A function that is given the model with the centre's weights, and returns
            metrics by name. With `valid` it is also given a batch, and returns that batch's means.
        valid: A dataset or a `DataLoader`, whose batches the workers share in a validation.
        callback: Called where `is_main` is true after each validation, with a dict of "step",
            "epochs", "metrics" and "best". It stops the run early by returning True.
        keep: Further objects with `state_dict` and `load_state_dict` to checkpoint, by name.
            Schedulers, a `GradScaler` and an `AveragedModel` need not be listed.
        overrides: Config keys, such as "easgd.tau", with their values.
        quiet: Whether to print nothing.

    Returns:
        The `Run`, which starts when the `with` block is entered.

    Raises:
        UserError: On entering the block, if the arguments cannot work.
        Interrupted: From the loop, if a signal or a deadline stopped the run at a checkpoint.
        HpcdlError: From the loop, if the run failed.
    """
    if out is None:
        raise UserError("give `out`, the run's folder.")
    optimizers: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    data = Data(dataset, batch_size, collate_fn, num_workers, accumulate)
    options = validate, valid, callback, keep or {}, overrides or {}
    return Run(Script(model, optimizers, data, Path(out), epochs, steps, *options), quiet)


def first_guess_of_place() -> tuple[int, int]:
    """This rank's number among the workers, and theirs, if all but the server train."""
    launch = current_launch()
    if grouping := current_grouping.get():
        return place_among(grouping.groups, launch.rank), sum(map(len, grouping.groups))
    workers = max((launch.size or 2) - 1, 1)
    return 0 if launch.size == 1 else launch.rank - 1 if launch.rank else workers, workers


class Run:
    """Iterating gives this worker's batches of all epochs. Exchanges happen between them."""

    def __init__(self, script: Script, quiet: bool) -> None:
        # As DDP's rank and world size. On a rank that does not train, both are the same.
        self.worker, self.workers = first_guess_of_place()
        self.is_main = self.worker == 0  # in one process only: the first live worker
        self.ends_step = True  # whether the batch is the last of those to accumulate
        self.lengths: Tensor | None = None  # of its lanes, if it is of an hpcdl dataset's sequences
        self.reset: Tensor | None = None  # its lanes of recordings that start afresh
        self.weights: Tensor | None = None  # of its samples or steps, if an hpcdl dataset has some
        self.summary: dict[str, Any] = {}  # once the loop has ended
        self._clock: dict[str, Any] = {"step": 0, "steps": 0, "epoch": 0, "progress": 0.0}
        self._script, self._quiet, self._rank = script, quiet, current_launch().rank
        self._cleanup = ExitStack()
        self._batches: Iterator[Any] | None = None
        self._learner: ScriptLearner | None = None  # the server and the leaders have none
        self._schedule: tuple[dict[str, Any], float, ScheduleSettings] | None = None  # the last
        self._has_begun = self._has_concluded = self._was_finished = False

    @property
    def step(self) -> int:
        """The optimiser steps before this batch's, as DDP would count them, over all restarts."""
        return int(self._read("step"))

    @property
    def steps(self) -> int:
        """Those of the whole run."""
        return int(self._read("steps"))

    @property
    def epoch(self) -> int:
        return int(self._read("epoch"))

    @property
    def progress(self) -> float:
        """From 0 to 1. If a loop sets its rate from this, fast workers may take more steps."""
        return self._read("progress")

    def __enter__(self) -> Self:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            raise UserError("torchrun starts no MPI ranks. Use `hpcdl run -n`, mpirun or srun.")
        if current_launch().size != 1 and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True, write_through=False)  # ranks share a pipe
        with ExitStack() as undo:
            undo.push(self._cleanup)
            self._cleanup.enter_context(listening())
            self._threads = torch.get_num_threads()
            self._cleanup.callback(torch.set_num_threads, self._threads)
            self._start_processes()
            if grouping := current_grouping.get():
                self._join_as_group(grouping)
            program = Program(self._script.start, self._new_learner, self._note_job, not grouping)
            self._steps = engine.Run(program, self._quiet).__enter__()
            self._conclude()  # if it was refused, or is finished already
            undo.pop_all()
        self._batches = self._all_batches()
        return self

    def __iter__(self) -> Iterator[Any]:
        if self._batches is None:
            raise UserError("write `with elastic(...) as run:` around the loop over `run`.")
        return self._batches

    def rate(self, peak: float, **schedule: Any) -> float:
        """The learning rate for this batch, by the rule that hpcdl's recipes follow.

        Args:
            peak: The highest rate, as it suits two workers.
            **schedule: The keys of a config's [schedule], such as `warmup`, `kind` and `tuned_for`.

        Raises:
            UserError: Outside the loop, or for a keyword that is not valid.
        """
        if not self._learner:
            raise UserError("call `run.rate` inside the loop over `run`.")
        if self._schedule is None or self._schedule[0] != schedule:
            settings = parse_table(ScheduleSettings, {"tuned_for": 2} | schedule, "schedule.")
            job = self._learner.job
            gain, warmup = scale_schedule(
                settings, 1 if job.config.batch.total else len(job.workers)
            )
            self._schedule = schedule, gain, changed(settings, warmup=warmup)
        _, gain, settings = self._schedule
        return peak * gain * rate_factor(settings, self.progress)

    def log(self, **values: Tensor | float) -> None:
        """Sends the means of these values to the log and TensorBoard, without waiting for a GPU."""
        if self._learner and self._has_begun:
            self._learner.log.log({name: scalar(value) for name, value in values.items()})

    def log_to(self, logger: Logger) -> None:
        """Where `is_main` is true, calls `logger(metrics, step)` after exchanges and validations.

        The metrics are "train/NAME", the means over all workers of what they gave to `log`, or
        "valid/NAME". `mlflow.log_metrics` and the `log` of a W&B run are such functions.
        """
        if self._learner:
            self._learner.loggers.append(logger)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._cleanup:
            self._batches = iter(())
            try:
                if not error:
                    self._begin()
            except UserError as refusal:
                kind, error = UserError, refusal
                raise
            finally:
                try:
                    self._steps.__exit__(kind, error, traceback)
                finally:
                    self._conclude()

    def _read(self, name: str) -> float:
        if self._learner:
            self._learner.note_read(name)
        return float(self._clock[name])

    def _all_batches(self) -> Iterator[Any]:
        for portions in self._all_steps():
            for number, portion in enumerate(portions):
                self._use(portion, number, len(portions))
                yield portion.batch

    def _all_steps(self) -> Iterator[list[Portion]]:
        self._begin()
        for step in self._steps:
            assert self._learner
            lease, epoch = step.lease, self._script.source.epoch(step.epoch)
            steps = max(lease.run_steps, 1)
            self._clock = {"step": min(step.number, steps - 1), "steps": steps}
            self._clock |= {"epoch": epoch, "progress": step.progress}
            self.is_main = lease.main == (self._rank or 1)
            self._learner.begin_step(step._replace(epoch=epoch))
            yield step.batches
        self._conclude()

    def _use(self, portion: Portion, number: int, count: int) -> None:
        """The loop is about to train on this one of a step's portions."""
        assert self._learner
        self.lengths, self.reset, self.weights = portion[2:]
        self.ends_step = number == count - 1
        self._learner.begin_batch(portion, number, count)

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        if self._was_finished:
            self._load_final_state()
        elif self._learner:
            self._learner.begin(self._script.roots())

    def _conclude(self) -> None:
        """Once the run has ended, gives the model its final weights, or raises its failure."""
        if self._has_concluded or not self._steps.outcome:
            return
        self._has_concluded = True
        script, (failure, summary, centre, _, main, *_) = self._script, self._steps.outcome
        if failure and failure.exit_status == Finished.exit_status:
            centre = script.tensors.state_of(load_model(model_path(script.out, "final")))
            if not self._rank:
                print(f"Note: {failure.text}", file=sys.stderr)
            failure, summary, self._was_finished = None, read_summary(script.out), True
        if centre is not None and not (self._rank and failure):
            script.tensors.load(centre)
        if failure:
            raise failure.error()
        assert summary
        self.summary, self.is_main = summary, self._rank == main
        self._clock["step"] = summary.get("steps", 0)
        self._clock["steps"] = self._clock["steps"] or self._clock["step"]
        self._clock["progress"] = self._clock["progress"] if summary["stopped_early"] else 1.0
        if self._was_finished:
            self._load_final_state()
        elif self.worker == self.workers:
            with suppress(UserError):  # the main worker has it in any case
                self._load_final_state()

    def _load_final_state(self) -> None:
        """For a process that has not trained, as the script may go on to use those objects."""
        script = self._script
        found = Inventory(script.roots(), script.optimizers, script.tensors).found
        if script.kept or found.averages:
            tree = from_arrays(final_state(script.out))
            script.restore_kept(tree)
            if self._has_begun or found.averages:  # or else the block may yet make them
                found.restore(tree.get("found", {}))

    def _join_as_group(self, grouping: Grouping) -> None:
        from hpcdl.training.group_server import join_run

        with suppress(UserError):  # it is left for the ranks to report together
            self._script.tensors.fingerprint()  # for which all of a group gather frozen tensors
        join_run(lambda: self._script.job(grouping.nodes, math.inf, grouping.groups), self._quiet)

    def _start_processes(self) -> None:
        script, launch = self._script, current_launch()
        os.environ.setdefault("RDMAV_FORK_SAFE", "1")  # also for a loader that the script starts
        with suppress(UserError):  # it is left for the ranks to report together
            if launch.rank or launch.size == 1:
                script.source.start_processes(script.tensors.device.type == "cuda", self._cleanup)

    def _new_learner(self, job: Job, local: LocalRank, cleanup: ExitStack) -> ScriptLearner:
        torch.set_num_threads(job.config.train.threads or min(local.threads, self._threads))
        if job.groups:
            from hpcdl.torch.groups.learner import GroupScriptLearner

            self._learner = GroupScriptLearner(self._script, job, local.worker or 0, cleanup)
        else:
            self._learner = ScriptLearner(self._script, job, local.worker, cleanup)
        return self._learner

    def _note_job(self, job: Job) -> None:
        rank = self._rank or int(job.nodes == ((0,),))  # a single process is worker 1 too
        self.workers, self._position = job.processes, job.position
        if not job.groups:
            self.worker = job.workers.index(rank) if rank in job.workers else self.workers
        self.is_main, (epoch, _, step, steps, *_) = self.worker == 0, job.position
        self._clock = {"step": step, "steps": steps, "epoch": epoch, "progress": step / steps}
        if job.layout.is_large and not self._learner:
            self._script.tensors.release()
