"""`elastic`: a user's own training loop, as one of hpcdl's workers."""

import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from msgspec.structs import replace as changed
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcdl.checkpoint.run_dir import model_path
from hpcdl.config import ScheduleSettings, parse_table
from hpcdl.easgd.scaling_rules import scale_schedule
from hpcdl.engine import run as engine
from hpcdl.engine.job import Job
from hpcdl.engine.program import LocalRank, Program
from hpcdl.errors import Finished, UserError
from hpcdl.files import PathLike
from hpcdl.launch.preemption import listening
from hpcdl.monitor.records import read_summary
from hpcdl.mpi.launcher import current_launch
from hpcdl.native.optimizer import rate_factor
from hpcdl.native.stored import load_model
from hpcdl.torch.devices import scalar
from hpcdl.torch.loader import Loader
from hpcdl.torch.script import Script
from hpcdl.torch.script_learner import ScriptLearner


def elastic(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    dataset: Any,
    batch_size: int,
    epochs: int,
    out: PathLike,
    *,
    collate_fn: Callable[[Any], Any] | None = None,
    num_workers: int = 0,
    accumulate: int = 1,
    validate: Callable[[Any], Mapping[str, Any]] | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> "Run":
    """Makes your own training loop one of hpcdl's workers.

    Use it in a `with` statement on every rank, and loop once over the `Run` that it gives.

    Args:
        model: The plain module, without a DDP wrapper. After the loop it holds the final weights.
        optimizer: Its optimiser, or a list of them.
        dataset: A map-style PyTorch dataset, or the path of an hpcdl dataset.
        batch_size: The samples in one worker's batch, unless "batch.total" is set.
        epochs: The passes over the data, by all workers together.
        out: The run's folder. If it holds a checkpoint, the run resumes from that.
        collate_fn: As for a `DataLoader`.
        num_workers: As for a `DataLoader`.
        accumulate: The batches in one optimiser step.
        validate: A function that is given the model with the centre's weights, and returns
            metrics by name.
        overrides: Config keys, such as "easgd.tau", with their values.
        quiet: Whether to print nothing.

    Returns:
        The `Run`, which starts when the `with` block is entered.

    Raises:
        UserError: On entering the block, if the arguments cannot work.
        Interrupted: From the loop, if a signal or a deadline stopped the run at a checkpoint.
        HpcdlError: From the loop, if the run failed.
    """
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    sizes = batch_size, epochs, Path(out)
    options = collate_fn, num_workers, accumulate, validate, overrides or {}
    return Run(Script(model, optimizers, dataset, *sizes, *options), quiet)  # type: ignore[arg-type]


class Run:
    """Iterating gives this worker's batches of all epochs. Exchanges happen between them."""

    def __init__(self, script: Script, quiet: bool) -> None:
        self.is_main = current_launch().rank == 0
        self.progress = 0.0  # from 0 to 1, over all workers and restarts
        self.epoch = 0  # of the batch
        self.ends_step = True  # whether the batch is the last of those to accumulate
        self.lengths: Tensor | None = None  # of its lanes, if it is of an hpcdl dataset's sequences
        self.reset: Tensor | None = None  # its lanes of recordings that start afresh
        self.weights: Tensor | None = None  # of its samples or steps, if an hpcdl dataset has some
        self.summary: dict[str, Any] = {}  # once the loop has ended
        self._script, self._quiet = script, quiet
        self._cleanup = ExitStack()
        self._batches: Iterator[Any] | None = None
        self._learner: ScriptLearner | None = None  # the server and the leaders have none
        self._schedule: tuple[dict[str, Any], float, ScheduleSettings] | None = None  # the last
        self._has_concluded = False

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
            self._loader = self._new_loader()
            program = Program(self._script.start, self._new_learner, self._has_begun, lingers=True)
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
        if self._learner:
            self._learner.log.log({name: scalar(value) for name, value in values.items()})

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._cleanup:
            self._batches = iter(())
            try:
                self._steps.__exit__(kind, error, traceback)
            finally:
                self._conclude()

    def _all_batches(self) -> Iterator[Any]:
        for step in self._steps:
            assert self._learner
            self.epoch, self.progress = step.epoch, step.progress
            for number, portion in enumerate(step.batches, 1):
                self.lengths, self.reset, self.weights = portion[2:]
                self.ends_step = number == len(step.batches)
                self._learner.arm(self.ends_step)
                self._learner.log.begin_batch(portion.samples, number == 1, self.ends_step)
                yield portion.batch
        self._conclude()

    def _conclude(self) -> None:
        """Once the run has ended, gives the model its final weights, or raises its failure."""
        if self._has_concluded or not self._steps.outcome:
            return
        self._has_concluded = True
        script, (failure, summary, centre) = self._script, self._steps.outcome
        if failure and failure.exit_status == Finished.exit_status:
            centre = load_model(model_path(script.out, "final")).state
            if self.is_main:
                print(f"Note: {failure.text}", file=sys.stderr)
            failure, summary = None, read_summary(script.out)
        if centre is not None and (self.is_main or not failure):
            script.tensors.load(centre)
        if failure:
            raise failure.error()
        assert summary
        self.summary, self.progress = summary, self.progress if summary["stopped_early"] else 1.0

    def _new_loader(self) -> Loader | None:
        """What is wrong with the arguments is left for the ranks to report together."""
        script, launch = self._script, current_launch()
        try:
            is_on_gpu = script.tensors.device.type == "cuda"
        except UserError:
            return None
        if script.is_stored or (launch.rank == 0 and launch.size != 1):
            return None
        os.environ.setdefault("RDMAV_FORK_SAFE", "1")  # for any loader that the script starts later
        loader = Loader(script.dataset, script.collate_fn, script.num_workers, is_on_gpu)
        self._cleanup.callback(loader.close)
        return loader

    def _new_learner(self, job: Job, local: LocalRank, cleanup: ExitStack) -> ScriptLearner:
        script, loader = self._script, self._loader
        torch.set_num_threads(job.config.train.threads or min(local.threads, self._threads))
        if not loader and not script.is_stored:  # only MPI could tell that this rank trains
            loader = Loader(script.dataset, script.collate_fn, 0, False)
        self._learner = ScriptLearner(script, job, loader, cleanup)
        return self._learner

    def _has_begun(self, job: Job) -> None:
        if job.layout.is_large and not self._learner:
            self._script.tensors.release()
