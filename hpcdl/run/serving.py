"""Rank 0's loop: receive, call the server, act."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any, Protocol

from hpcdl.backends import host_backend
from hpcdl.backends.base import HostArray
from hpcdl.easgd.centre import Centre
from hpcdl.easgd.ledger import Ledger
from hpcdl.easgd.messages import Failed, Gathered, Order, Reply
from hpcdl.easgd.scoring import Evaluated, Scoring
from hpcdl.easgd.server import Action, Broadcast, Committed, Send, Server
from hpcdl.errors import HpcdlError, Interrupted
from hpcdl.run.alarm import Alarm
from hpcdl.run.checkpointer import Checkpointer
from hpcdl.run.display import Display
from hpcdl.run.folder import RunFolder
from hpcdl.run.job import Job
from hpcdl.run.origin import Origin
from hpcdl.run.placement import Placement
from hpcdl.run.reporter import Reporter
from hpcdl.run.scorer import SCORERS


class Crew(Protocol):
    """The server's way to its workers."""

    def send(self, rank: int, order: Order, payload: HostArray | None) -> None: ...

    def broadcast(self, order: Order, payload: HostArray) -> None: ...

    def receive(self, inbox: HostArray, give_up: Callable[[], bool]) -> Reply | Gathered | None: ...

    def private_state(self) -> dict[str, HostArray]:
        """What a checkpoint should keep of the workers: nothing, unless this is one process."""


def new_server(job: Job, origin: Origin) -> Server:
    config, task, architecture = job.config, job.design.task(), job.design.architecture()
    progress, split = origin.progress, architecture.parameter_size
    metric = str(config.validation.metric)
    server = Server(
        Centre(host_backend(), origin.state, split, len(job.workers), job.alpha),
        Ledger(
            job.plan(),
            config.train.epochs,
            config.easgd.tau,
            progress.ledger if progress else None,
        ),
        Scoring(
            sizes={split: part.items for split, part in job.scored.items()},
            piece=SCORERS[job.design.schema.kind].items_per_piece,
            to_metrics=task.metrics,
            merit=lambda metrics: task.criteria[metric] * metrics[metric],
            patience=config.validation.patience,
        ),
        job.workers,
        job.tester,
        synchronous=config.easgd.mode == "sync",
        score_every=config.validation.every,
    )
    if progress:
        server.restore(progress)
    return server


def serve(
    job: Job,
    origin: Origin,
    crew: Crew,
    placements: Sequence[Placement],
    folder: RunFolder,
    quiet: bool,
) -> dict[str, Any] | Failed:
    """The run's summary, or why it ended early. If this raises, the workers are still waiting."""
    server = new_server(job, origin)
    with closing(folder), Display(quiet) as display:
        reporter = Reporter(job, placements, folder, display)
        checkpointer = Checkpointer(job, folder, server.progress, crew.private_state, reporter.say)
        try:
            reporter.start(server)
            _loop(server, crew, reporter, checkpointer, Alarm(job.config.checkpoint))
        except BaseException as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            with suppress(HpcdlError):  # the first error is the one to show
                reporter.end_early(server, status, str(error) or type(error).__name__)
            raise
        finally:
            checkpointer.wait()
        ending = server.failure or server.interruption
        try:
            if not ending:
                return reporter.finish(server)
            checkpointer.save_now(with_workers=not server.failure)
        except HpcdlError as error:
            ending = server.failure or Failed(0, str(error))
        status = "interrupted" if ending is server.interruption else "failed"
        with suppress(HpcdlError):
            reporter.end_early(server, status, ending.text)
        return ending


def _loop(
    server: Server, crew: Crew, reporter: Reporter, checkpointer: Checkpointer, alarm: Alarm
) -> None:
    def must_stop() -> bool:
        return not server.interruption and alarm.reason() is not None

    _perform(server.start(), crew, reporter)
    while not server.done:
        if must_stop():
            checkpointer.save()  # before the drain too, as some launchers soon follow with SIGKILL
            text = f"stopped by {alarm.reason()}, at a checkpoint. Run it again with --resume."
            actions = server.interrupt(Failed(0, text, Interrupted.exit_status))
        else:
            if checkpointer.is_due() and not server.failure:
                checkpointer.save()
            message = crew.receive(server.centre.inbox, must_stop)
            actions = server.handle(message, time.monotonic()) if message else []
        _perform(actions, crew, reporter)


def _perform(actions: list[Action], crew: Crew, reporter: Reporter) -> None:
    for action in actions:
        match action:
            case Send():
                crew.send(action.rank, action.order, action.payload)
            case Broadcast():
                crew.broadcast(action.order, action.payload)
            case Committed():
                reporter.committed(action)
            case Evaluated():
                reporter.evaluated(action)
