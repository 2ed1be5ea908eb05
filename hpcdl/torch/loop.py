"""`elastic`: a user's own training loop, as one of hpcdl's workers."""

import io
import math
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from msgspec.structs import replace as changed
from torch import Tensor, nn
from torch.optim import Optimizer

from hpcdl.checkpoint.fingerprint import first_difference
from hpcdl.checkpoint.run_dir import model_path
from hpcdl.config import ScheduleSettings, parse_table
from hpcdl.data.plans import SamplePlan
from hpcdl.easgd.scaling_rules import scale_schedule
from hpcdl.engine.job import Job, Outcome, Program, Seat, Turn
from hpcdl.engine.protocol.messages import Failed, Lease
from hpcdl.errors import Finished, HpcdlError, UserError
from hpcdl.files import PathLike
from hpcdl.launch.preemption import listening
from hpcdl.monitor.records import read_summary
from hpcdl.mpi.launcher import current_launch
from hpcdl.native.optimizer import rate_factor
from hpcdl.native.stored import load_model
from hpcdl.torch.batches import Portion, as_tensors, in_portions
from hpcdl.torch.devices import generator_of, scalar
from hpcdl.torch.loader import Loader, Order
from hpcdl.torch.script import Script, ScriptLearner
from hpcdl.torch.steps import StepLog, Witness
from hpcdl.training.loop import rank_run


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
    """Use it in a `with` statement on every rank, and loop once over the `Run` that it gives.

    `dataset` is a map-style PyTorch dataset, or the path of one of hpcdl's. `accumulate` is the
    number of batches in one optimiser step. `validate` is given the model with the centre's
    weights, and returns metrics by name. `overrides` maps config keys, such as "easgd.tau", to
    values. Run again with the same `out`, it resumes.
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
        self._turn: Turn | None = None
        self._steps: StepLog | None = None
        self._schedule: tuple[dict[str, Any], float, ScheduleSettings] | None = None  # the last
        self._leases, self._is_worker, self._has_ended = 0, False, False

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
            self._turns = rank_run(program, self._quiet)
            self._advance()
            undo.pop_all()
        self._batches = self._all_batches()
        return self

    def __iter__(self) -> Iterator[Any]:
        if self._batches is None:
            raise UserError("write `with elastic(...) as run:` round the loop over `run`.")
        return self._batches

    def rate(self, peak: float, **schedule: Any) -> float:
        """The learning rate for this batch, by the rule that hpcdl's recipes follow.

        `peak` is the rate that suits two workers. The keywords are the keys of a config's
        [schedule], such as `warmup`, `kind` and `tuned_for`.
        """
        if not self._is_worker:
            raise UserError("call `run.rate` inside the loop over `run`.")
        if self._schedule is None or self._schedule[0] != schedule:
            settings = parse_table(ScheduleSettings, {"tuned_for": 2} | schedule, "schedule.")
            gain, warmup = scale_schedule(settings, len(self._job.workers))
            self._schedule = schedule, gain, changed(settings, warmup=warmup)
        _, gain, settings = self._schedule
        return peak * gain * rate_factor(settings, self.progress)

    def log(self, **values: Tensor | float) -> None:
        """Their means go to the log and TensorBoard. It does not wait for the device."""
        if self._steps:
            self._steps.log({name: scalar(value) for name, value in values.items()})

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._cleanup:
            self._batches = iter(())
            if error and not self._has_ended:
                self._turns.throw(error)  # it ends the job, or raises this again
            # After `break`, this rank stays to exchange and to score, until the others are done.
            while not self._has_ended:
                if self._turn:
                    self._hand_in(self._turn, is_leaving=True)
                self._advance()

    def _all_batches(self) -> Iterator[Any]:
        while turn := self._advance():
            try:
                yield from self._batches_of(turn)
                self._hand_in(turn)
            except HpcdlError as error:
                turn.worker.fail(error)
                self._turn = self._steps = None

    def _batches_of(self, turn: Turn) -> Iterator[Any]:
        lease = turn.lease
        self._prepare(lease)
        self._steps = steps = StepLog(self._witness, self._script.optimizers[0])
        for index in range(lease.start, lease.stop):
            turn.worker.between_steps()
            self.epoch, self.progress = lease.epoch, lease.progress_at(index)
            asked = time.perf_counter()
            portions = self._portions(lease, index)
            steps.begin_step(time.perf_counter() - asked)
            for number, portion in enumerate(portions, 1):
                self.lengths, self.reset, self.weights = portion[2:]
                self.ends_step = number == len(portions)
                steps.begin_batch(portion.samples, self.ends_step)
                yield portion.batch
                steps.end_batch()

    def _hand_in(self, turn: Turn, is_leaving: bool = False) -> None:
        lease, steps = turn.lease, self._steps
        done = steps.cut_short() if steps and is_leaving else 0
        unused = lease.stop - lease.start - done if is_leaving else None
        turn.worker.trained(lease, steps.results() if steps else [], unused)
        self._turn = self._steps = None

    def _advance(self) -> Turn | None:
        """Runs the engine until there is a lease to train on. Rank 0 serves in here."""
        if self._has_ended:
            return None
        self._has_ended = True  # unless it yields
        try:
            self._turn, self._has_ended = next(self._turns), False
            return self._turn
        except StopIteration as end:
            outcome: Outcome = end.value
        except Finished as error:
            outcome = Outcome(Failed(0, str(error), error.exit_status))
        self._conclude(outcome)
        return None

    def _conclude(self, outcome: Outcome) -> None:
        script, (failure, summary, centre) = self._script, outcome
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

    def _new_learner(self, job: Job, seat: Seat, cleanup: ExitStack) -> ScriptLearner:
        script, self._job, self._is_worker = self._script, job, True
        threads = job.config.train.threads or min(seat.threads, self._threads)
        learner = ScriptLearner(script, job, seat._replace(threads=threads), cleanup)
        self._witness = Witness(script.tensors, script.optimizers, cleanup)
        if script.is_stored:
            self._batcher = job.open_batcher(cleanup)
        else:
            self._loader = self._loader or Loader(script.dataset, script.collate_fn, 0, False)
            plan = job.plan()
            assert isinstance(plan, SamplePlan)
            self._loader.follow(Order(plan, script.accumulate))
        return learner

    def _has_begun(self, job: Job) -> None:
        if job.layout.is_large and not self._is_worker:
            self._script.tensors.release()

    def _portions(self, lease: Lease, index: int) -> list[Portion]:
        if self._loader:
            return self._loader.portions(lease, index)
        tensors = as_tensors(self._batcher.batch(lease.epoch, index), self._job.spec.schema)
        if lease.upcoming and index == lease.stop - 1:
            self._batcher.prefetch(*lease.upcoming)
        return in_portions(tensors, self._script.accumulate)

    def _prepare(self, lease: Lease) -> None:
        tensors = self._script.tensors
        if not self._leases and len(self._job.workers) > 1:
            # Each rank has most likely set the same seed, and would draw the same noise.
            for generator in {torch.default_generator, generator_of(tensors.device)}:
                self._cleanup.callback(generator.set_state, generator.get_state())
                generator.manual_seed(zlib.crc32(f"{torch.initial_seed()} {lease}".encode()))
        for name in (name for name in tensors.frozen_names if tensors[name].requires_grad):
            raise UserError(
                f"the model's {name} was frozen when the run began, and so is not exchanged. To "
                "unfreeze it later, freeze it inside the `with` block."
            )
        self._leases += 1
        # Ever more rarely, as it reads them all.
        if tensors.frozen_names and self._leases > 1 and math.log2(self._leases).is_integer():
            now = tensors.fingerprint()
            if change := first_difference(now, {key: self._job.fingerprint[key] for key in now}):
                raise UserError(
                    f"{change} than when the run began, but frozen parameters are not exchanged. "
                    "If the loop changes it, freeze it only inside the `with` block."
                )
