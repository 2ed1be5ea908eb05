"""Rank 0's run: receive, call the server and act, until the models can be saved."""

import socket
import tempfile
import time
import uuid
from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import closing, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from xxhash import xxh3_64_intdigest

from hpcdl.checkpoint.format import Checkpoint, as_model
from hpcdl.checkpoint.model import Frozen, NamedArrays, save_model
from hpcdl.checkpoint.saver import Saver
from hpcdl.checkpoint.shards import checkpoint_folder
from hpcdl.engine.job import Callback, Job, is_yes
from hpcdl.engine.overview import first_lines, start_event
from hpcdl.engine.program import Outcome, RankRun
from hpcdl.engine.protocol.actions import Action, Broadcast, Send
from hpcdl.engine.protocol.messages import Failed, Incoming, Order, Reply
from hpcdl.engine.protocol.scoring import CentreSnapshot, Evaluated
from hpcdl.engine.protocol.server import Server
from hpcdl.engine.protocol.worker import Worker
from hpcdl.errors import HpcdlError, Interrupted, WriteError
from hpcdl.files import cache_folder
from hpcdl.launch.preemption import Preemption
from hpcdl.monitor.console import Console
from hpcdl.monitor.logger import Logger
from hpcdl.monitor.trace import Trace
from hpcdl.monitor.utilization import Placement
from hpcdl.monitor.writer import Patience
from hpcdl.mpi.waiting import Stopwatch, Unreachable
from hpcdl.native.backends.base import HostArray

TICK_SECONDS = 0.1
DRAIN_SECONDS = 20.0  # well within the warning that a Slurm job gets


class Transport(Protocol):
    """The server's way to its workers."""

    @property
    def exchanged_bytes(self) -> int:
        """Of all payloads that it has sent and received."""

    def send(self, rank: int, order: Order | Reply, payload: HostArray | None) -> None: ...

    def broadcast(self, order: Order, payload: HostArray) -> None: ...

    def leases(self) -> Iterable[Worker]:
        """The worker in this very process, if it must train before a message can come."""

    def wait(self, seconds: float, turn: int | None) -> bool:
        """True if a message came in time: from anyone, or only from the rank whose turn it is."""

    def receive(self) -> tuple[Incoming, HostArray | None]: ...

    def keep_alive(self) -> None:
        """Shows the workers that the server lives, and moves the transfers on."""

    def check_ranks(self, owing: Collection[int]) -> None:
        """Does that too, and has `receive` report the ranks that were silent for too long."""

    def private_state(self) -> NamedArrays:
        """What a checkpoint should keep of the workers: nothing, unless this is one process."""


def serve(
    server: Server,
    job: Job,
    frozen: Frozen,
    transport: Transport,
    placements: Sequence[Placement],
    quiet: bool,
    callback: Callback | None,
) -> RankRun:
    """Serves until the run ends, and saves its models. The workers are left waiting."""
    with Console(quiet) as console:
        run, settings = job.folder, job.config.train
        patience = Patience(job.config.faults.disk_seconds, transport.keep_alive)
        work = placements, job.workers, job.flops_per_sample
        logger = Logger(run, console, settings, *work, patience, bool(job.groups))
        trace = Trace(run, placements, logger.say, logger.writer) if settings.trace else None
        with closing(logger):
            loop = _Loop(server, job, frozen, transport, logger, trace, patience, callback)
            return (yield from loop.run(placements))


class _Loop:
    def __init__(
        self,
        server: Server,
        job: Job,
        frozen: Frozen,
        transport: Transport,
        logger: Logger,
        trace: Trace | None,
        patience: Patience,
        callback: Callback | None,
    ) -> None:
        self._callback = callback
        self._server, self._job, self._transport = server, job, transport
        self._frozen = self._own_frozen = frozen  # the first may come to name the run's file
        self._logger, self._trace, settings = logger, trace, job.config.checkpoint
        self._saver = Saver(job.folder, self._checkpoint, settings, logger.say, trace, patience)
        # A script's workers save their state as a lease begins, and the centre must match it.
        self._saves_with_lease = bool(job.script) and job.nodes != ((0,),)
        self._last_checkpoint = 0  # if the workers' state belongs to it
        self._first_weights = None if server.samples else self._weights_checksum()
        self._preemption = Preemption(settings.deadline_seconds, settings.margin_seconds)
        self._next_tick = self._drained_for = 0.0
        self._exchange = job.choice()._asdict()
        self._earlier_bytes = server.exchanged_bytes

    def run(self, placements: Sequence[Placement]) -> RankRun:
        server = self._server
        try:
            self._logger.start(server, self._job.epochs, **start_event(self._job))
            self._logger.say(*first_lines(self._job, placements))
            if self._job.saves_at_end:  # a study copies its runs' models, which must be whole
                self._frozen = self._saver.save_frozen(self._frozen, self._job.fingerprint)
            if server.scoring.best:  # the file may be from after the checkpoint
                self._save_model("best", server.scoring.best.snapshot)
            yield None
            yield from self._train()
        except Unreachable as error:
            server.halt(str(error))
        except BaseException as error:
            kind = Interrupted if isinstance(error, KeyboardInterrupt) else HpcdlError
            self._end_early(Failed(0, str(error) or type(error).__name__, kind.exit_status))
            raise
        finally:
            self._saver.wait()
            if self._trace:
                self._trace.flush()
        ending = server.failure or _stopped(server, bool(self._job.script)) or self._in_vain()
        try:
            if not ending:
                return Outcome(None, self._finish(), server.centre.state, self._last_checkpoint)
            if self._has_trained_nothing():  # a mended script must not resume after it
                self._saver.discard()
            else:
                self._save_last(bool(server.interruption) and not (server.failure or server.fault))
        except HpcdlError as error:
            ending = server.failure or Failed(0, str(error))
        self._end_early(ending)
        return Outcome(ending, None, server.centre.state, self._last_checkpoint)

    def _train(self) -> Generator[Worker, None, None]:
        server, self._stopwatch = self._server, Stopwatch()
        self._perform(server.start())
        while not server.done:
            if not server.interruption and (cause := self._preemption.reason()):
                if not self._saves_with_lease:
                    self._saver.save()  # before the drain too: SIGKILL may soon follow
                server.interrupt(cause)
            elif time.monotonic() >= self._next_tick:
                self._tick()
            else:
                if self._saver.is_due() and not server.failure:
                    server.ledger.checkpoint = self._saver.next_number
                    if not self._saves_with_lease:
                        self._saver.save()
                yield from self._serve_one()

    def _serve_one(self) -> Generator[Worker, None, None]:
        server, began = self._server, time.monotonic()
        turn = server.turn if self._job.config.train.repeatable else None
        yield from self._transport.leases()
        called = self._transport.wait(TICK_SECONDS, turn)
        now = time.monotonic()
        self._logger.utilization.server_waited += now - began
        if called:
            message, payload = self._transport.receive()
            with self._trace.handling(message, now) if self._trace else nullcontext():
                self._perform(server.handle(message, payload, time.monotonic()))
            self._logger.heard(message)

    def _tick(self) -> None:
        server, seconds = self._server, self._stopwatch.lap()
        self._next_tick = time.monotonic() + TICK_SECONDS
        self._transport.check_ranks(server.membership.owed)
        self._perform(server.tick(seconds))
        self._logger.tick(server)
        if self._trace:
            self._trace.flush()
        self._drained_for += seconds if server.interruption else 0
        if self._drained_for > DRAIN_SECONDS:
            self._perform(server.stop_waiting())

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            if self._trace:
                self._trace.note(action)
            match action:
                case Send():
                    self._transport.send(action.rank, action.order, action.payload)
                case Broadcast():
                    self._transport.broadcast(action.order, action.payload)
                case _:
                    self._logger.report(action)
                    if isinstance(action, Evaluated) and action.is_best:
                        self._save_model("best", action.snapshot)
                    if isinstance(action, Evaluated) and action.split == "valid":
                        self._call_back(action)
        since_start = self._transport.exchanged_bytes + self._server.relayed_bytes
        self._server.exchanged_bytes = self._earlier_bytes + since_start
        if self._server.ledger.leased_checkpoint == self._saver.next_number:
            self._saver.save()
            if self._job.groups:
                self._saver.remove_unused_shards(self._server.model_shards())

    def _call_back(self, result: Evaluated) -> None:
        facts = {"epochs": result.snapshot.epochs, "best": result.is_best}
        facts |= {"step": result.snapshot.steps} if self._job.config.train.steps else {}
        try:
            answer = self._callback and self._callback(
                facts | {"metrics": deepcopy(result.metrics)}
            )
        except Exception:
            self._saver.save()
            raise
        self._server.scoring.is_stopped |= is_yes(answer)

    def _in_vain(self) -> Failed | None:
        """Why a run that has reached its end has no model to show."""
        server, job = self._server, self._job
        scored = server.scoring.latest.get("valid")
        if self._has_trained_nothing():
            text = (
                "nothing was trained, as no optimiser took a step on gradients. The loop must "
                "call backward() and then step() on its batches."
            )
        elif scored and not server.scoring.best and job.saves_at_end:
            name = job.config.validation.metric or next(iter(scored.metrics))
            text = (
                f"no validation gave a finite {name}, so no model is the best. The last gave "
                f"{scored.metrics.get(name, 'NaN')}. Check the validation data and that metric."
            )
        else:
            return None
        server.failure = Failed(0, text)
        return server.failure

    def _has_trained_nothing(self) -> bool:
        server = self._server
        if not server.final or not server.samples:
            return bool(server.final)
        has_stood_still = bool(server.loops and not server.loops.have_stepped)
        return has_stood_still and self._weights_checksum() == self._first_weights

    def _weights_checksum(self) -> int:
        return xxh3_64_intdigest(self._server.centre.state[: self._job.layout.parameter_size].data)

    def _save_last(self, with_workers: bool) -> None:
        if self._server.shards and not with_workers:  # only they have the weights
            return
        number = self._saver.next_number
        self._saver.save_now(with_workers)
        self._last_checkpoint = number if with_workers else 0

    def _finish(self) -> dict[str, Any]:
        assert self._server.final
        for name in ["final"] if self._server.scoring.best else ["final", "best"]:
            self._save_model(name, self._server.final)
        try:
            self._saver.wait_for_models()
        except WriteError as error:
            raise error if self._server.shards else self._rescued(error) from error
        if self._server.left_by:
            self._save_last(with_workers=True)
        elif self._job.has_last_checkpoint or self._keeps_state:
            self._last_checkpoint = self._saver.next_number
            self._saver.save()
            self._saver.wait()
        if self._job.groups:
            self._saver.remove_unused_shards(self._server.model_shards()).result()
        script = self._job.script
        facts = {"script": script.checksum, "sources": script.sources} if script else {}
        return self._logger.finish(self._server, facts)

    def _rescued(self, error: WriteError) -> WriteError:
        """Tries another disk for the model of a run that has trained to its end."""
        job, chosen = self._job, self._server.chosen
        assert chosen
        for folder in cache_folder("models"), Path(tempfile.gettempdir()):
            path = folder / f"{job.folder.absolute().name}-{uuid.uuid4().hex[:8]}.h5"
            with suppress(WriteError):
                save_model(as_model(job.spec, job.layout, chosen, self._own_frozen), path)
                host = socket.gethostname()
                return WriteError(f"{error}. The best model was saved as {path} on {host} instead.")
        return error

    def _end_early(self, ending: Failed) -> None:
        """Keeps the centre, which is always finite, under a name that no command takes unasked."""
        with suppress(HpcdlError):  # the first error is the one to show
            self._logger.end_early(self._server, ending)
            if not self._server.shards:
                self._save_model("last", self._server.snapshot(copies=False))
            self._saver.wait_for_models()

    def _save_model(self, name: str, snapshot: CentreSnapshot) -> None:
        job = self._job
        self._saver.save_model(name, as_model(job.spec, job.layout, snapshot, self._frozen))
        if job.groups:
            self._saver.remove_unused_shards(self._server.model_shards())

    def _checkpoint(self, with_workers: bool) -> Checkpoint:
        job, progress = self._job, self._server.progress()
        self._server.ledger.checkpoint = number = self._saver.next_number
        if self._server.shards:  # the main group writes the centre into this checkpoint's folder
            centre = replace(progress.centre, shards=checkpoint_folder(number))
            progress = replace(progress, centre=centre, unscored=[centre][: len(progress.unscored)])
        private = self._transport.private_state() if with_workers else ()
        stored = job.spec, job.layout, job.identity(), progress, private, self._frozen
        # Without its workers' state, a checkpoint of a loop that keeps some cannot be resumed.
        needs_files = self._saves_with_lease if with_workers else self._keeps_state
        writers = max(len(self._server.membership.live_workers), 1) if needs_files else 0
        return Checkpoint(*stored, self._exchange, writers)

    @property
    def _keeps_state(self) -> bool:
        return bool(self._server.loops and self._server.loops.keep_state)


def _stopped(server: Server, is_script: bool) -> Failed | None:
    again = "Run it again to resume." if is_script else "Run it again with --resume."
    if server.interruption:
        text = f"stopped by {server.interruption}, at a checkpoint. {again}"
    elif server.fault:
        text = f"stopped at a checkpoint, as {server.fault}. {again}"
        if server.has_timed_out:
            text += " If it was only slow, raise faults.silent_seconds."
    else:
        return None
    is_stuck = server.has_timed_out and not server.interruption
    return Failed(0, text, Interrupted.exit_status, is_crash=is_stuck)
