"""Rank 0's loop: receive, call the server, act."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from hpcdl.backends import host_backend
from hpcdl.backends.base import HostArray
from hpcdl.easgd.centre import Centre
from hpcdl.easgd.ledger import Ledger
from hpcdl.easgd.messages import Failed, Gathered, Order, Reply
from hpcdl.easgd.scoring import Evaluated, Scoring
from hpcdl.easgd.server import Action, Broadcast, Committed, Send, Server
from hpcdl.errors import HpcdlError
from hpcdl.run.display import Display
from hpcdl.run.folder import RunFolder
from hpcdl.run.job import Job
from hpcdl.run.placement import Placement
from hpcdl.run.reporter import Reporter
from hpcdl.run.scorer import SCORERS


class Crew(Protocol):
    """The server's way to its workers."""

    def send(self, rank: int, order: Order, payload: HostArray | None) -> None: ...

    def broadcast(self, order: Order, payload: HostArray) -> None: ...

    def receive(self, inbox: HostArray) -> Reply | Gathered: ...


def new_server(job: Job) -> Server:
    config, task, architecture = job.config, job.design.task(), job.design.architecture()
    state = architecture.initial_state(config.train.seed)
    metric = str(config.validation.metric)
    return Server(
        Centre(host_backend(), state, architecture.parameter_size, len(job.workers), job.alpha),
        Ledger(job.plan(), config.train.epochs, config.easgd.tau),
        Scoring(
            sizes={split: part.items for split, part in job.scored.items()},
            piece=SCORERS[job.design.schema.kind].items_per_piece,
            to_metrics=task.metrics,
            merit=lambda metrics: task.criteria[metric] * metrics[metric],
        ),
        job.workers,
        job.tester,
        synchronous=config.easgd.mode == "sync",
        score_every=config.validation.every,
    )


def serve(
    job: Job, crew: Crew, placements: Sequence[Placement], folder: RunFolder, quiet: bool
) -> dict[str, Any] | Failed:
    """The run's summary, or why it failed. If this raises, the workers have not been stopped."""
    server = new_server(job)
    with Display(quiet) as display:
        reporter = Reporter(job, placements, folder, display)
        try:
            reporter.start()
            _perform(server.start(), crew, reporter)
            while not server.done:
                message = crew.receive(server.centre.inbox)
                _perform(server.handle(message, time.monotonic()), crew, reporter)
        except BaseException as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            with suppress(HpcdlError):  # the first error is the one to show
                reporter.end_early(server, status, str(error) or type(error).__name__)
            raise
        try:
            if not server.failure:
                return reporter.finish(server)
        except HpcdlError as error:
            server.failure = Failed(0, str(error))
        with suppress(HpcdlError):
            reporter.end_early(server, "failed", server.failure.text)
        return server.failure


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
