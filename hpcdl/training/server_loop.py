"""Rank 0's loop: receive, call the server, act."""

import time
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from typing import Any, Protocol

from hpcdl.backends.base import HostArray
from hpcdl.checkpoint.restore import Origin
from hpcdl.checkpoint.run_dir import RunFolder
from hpcdl.checkpoint.saver import Checkpointer
from hpcdl.easgd.actions import Action, Broadcast, Send
from hpcdl.easgd.centre import Centre
from hpcdl.easgd.ledger import Ledger
from hpcdl.easgd.membership import Roll
from hpcdl.easgd.messages import Failed, Incoming, Order
from hpcdl.easgd.scheduler import Dealer
from hpcdl.easgd.scoring import Scoring
from hpcdl.easgd.server import Server
from hpcdl.errors import HpcdlError, Interrupted
from hpcdl.monitor.console import Display
from hpcdl.monitor.logger import Reporter
from hpcdl.monitor.trace import Trace
from hpcdl.mpi.waiting import Stopwatch, Unreachable
from hpcdl.training.alarm import Alarm
from hpcdl.training.devices import Placement
from hpcdl.training.evaluator import SCORERS
from hpcdl.training.job import Job

TICK_SECONDS = 0.1
DRAIN_SECONDS = 20.0  # well within the warning that a Slurm job gets


class Crew(Protocol):
    """The server's way to its workers."""

    def send(self, rank: int, order: Order, payload: HostArray | None) -> None: ...

    def broadcast(self, order: Order, payload: HostArray) -> None: ...

    def wait(self, seconds: float, turn: int | None) -> bool:
        """True if a message came in time: from anyone, or only from the rank whose turn it is."""

    def receive(self) -> tuple[Incoming, HostArray | None]: ...

    def tick(self) -> None:
        """Shows the workers that the server lives. Raises `Unreachable` if a broadcast is stuck."""

    def private_state(self) -> dict[str, HostArray]:
        """What a checkpoint should keep of the workers: nothing, unless this is one process."""


def new_server(job: Job, origin: Origin) -> Server:
    config, task, pace, progress = job.config, job.design.task(), job.pace(), origin.progress
    metric, easgd = str(config.validation.metric), config.easgd
    ledger = Ledger(
        job.plan(), config.train.epochs, pace.tau, progress.ledger if progress else None
    )
    roll = Roll(job.workers, job.tester, config.faults.silent_seconds, job.teams)
    server = Server(
        Centre(origin.state, job.wire(), roll.live_members, job.alpha),
        Dealer(ledger, roll, pace.overlap, easgd.local_exchanges, pace.longest_tau),
        Scoring(
            sizes={split: part.items for split, part in job.scored.items()},
            piece=SCORERS[job.design.schema.kind].items_per_piece,
            to_metrics=task.metrics,
            merit=lambda metrics: task.criteria[metric] * metrics[metric],
            patience=config.validation.patience,
        ),
        synchronous=easgd.mode == "sync",
        score_every=config.validation.every,
    )
    if progress:
        server.restore(progress)
    return server


def serve(
    server: Server,
    job: Job,
    crew: Crew,
    placements: Sequence[Placement],
    folder: RunFolder,
    quiet: bool,
) -> dict[str, Any] | Failed:
    """The run's summary, or why it ended early. The workers are left waiting."""
    with closing(folder), Display(quiet) as display:
        reporter = Reporter(job, placements, folder, display)
        trace = Trace(folder.path, placements, reporter.say) if job.config.train.trace else None
        checkpointer = Checkpointer(
            job, folder, server.progress, crew.private_state, reporter.say, trace
        )
        try:
            reporter.start(server)
            _Service(job, server, crew, reporter, checkpointer, trace).run()
        except Unreachable as error:
            server.halt(str(error))
        except BaseException as error:
            kind = Interrupted if isinstance(error, KeyboardInterrupt) else HpcdlError
            crash = Failed(0, str(error) or type(error).__name__, kind.exit_status)
            with suppress(HpcdlError):  # the first error is the one to show
                reporter.end_early(server, crash)
            raise
        finally:
            checkpointer.wait()
            if trace:
                with suppress(HpcdlError):  # even its warning may find the disk full
                    trace.flush()
        ending = server.failure or _stopped(server)
        try:
            if not ending:
                return reporter.finish(server)
            checkpointer.save_now(with_workers=not server.failure)
        except HpcdlError as error:
            ending = server.failure or Failed(0, str(error))
        with suppress(HpcdlError):
            reporter.end_early(server, ending)
        return ending


def _stopped(server: Server) -> Failed | None:
    if server.interruption:
        text = f"stopped by {server.interruption}, at a checkpoint. Run it again with --resume."
    elif server.fault:
        slow = " If it was only slow, raise faults.silent_seconds." * ("silent" in server.fault)
        text = f"stopped at a checkpoint, as {server.fault}. Run it again with --resume.{slow}"
    else:
        return None
    return Failed(0, text, Interrupted.exit_status)


class _Service:
    def __init__(
        self,
        job: Job,
        server: Server,
        crew: Crew,
        reporter: Reporter,
        checkpointer: Checkpointer,
        trace: Trace | None,
    ) -> None:
        self._server, self._crew, self._trace = server, crew, trace
        self._reporter, self._checkpointer = reporter, checkpointer
        self._alarm, self._takes_turns = Alarm(job.config.checkpoint), job.config.train.repeatable
        self._stopwatch, self._next_tick, self._drained_for = Stopwatch(), 0.0, 0.0

    def run(self) -> None:
        server = self._server
        self._perform(server.start())
        while not server.done:
            if not server.interruption and (cause := self._alarm.reason()):
                self._checkpointer.save()  # before the drain too: SIGKILL may soon follow
                server.interrupt(cause)
            elif time.monotonic() >= self._next_tick:
                self._tick()
            else:
                if self._checkpointer.is_due() and not server.failure:
                    self._checkpointer.save()
                self._serve_one()

    def _serve_one(self) -> None:
        server, began = self._server, time.monotonic()
        called = self._crew.wait(TICK_SECONDS, server.roll.owing[0] if self._takes_turns else None)
        now = time.monotonic()
        self._reporter.load.server_waited += now - began
        if called:
            message, payload = self._crew.receive()
            with self._trace.handling(message, now) if self._trace else nullcontext():
                self._perform(server.handle(message, payload, time.monotonic()))
            self._reporter.heard(message)

    def _tick(self) -> None:
        server, seconds = self._server, self._stopwatch.lap()
        self._next_tick = time.monotonic() + TICK_SECONDS
        self._crew.tick()
        self._perform(server.tick(seconds))
        self._reporter.tick(server)
        if self._trace:
            self._trace.flush()
        self._drained_for += seconds if server.interruption else 0
        if self._drained_for > DRAIN_SECONDS:
            server.halt("the leases that were out did not come in")

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            if self._trace:
                self._trace.note(action)
            match action:
                case Send():
                    self._crew.send(action.rank, action.order, action.payload)
                case Broadcast():
                    self._crew.broadcast(action.order, action.payload)
                case _:
                    self._reporter.report(action)
