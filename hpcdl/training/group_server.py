"""Rank 0 of a job with groups. It runs no script, and so never builds the model.

Every other rank tells it when its script joins a run, and when the script ends. The first of them
also sends the job, which a server that runs the script would build for itself.
"""

import atexit
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NoReturn

from hpcdl.engine.job import Job, Nodes
from hpcdl.engine.program import Outcome, Program, StartingPoint
from hpcdl.engine.protocol.messages import Failed, Message
from hpcdl.engine.run import Run
from hpcdl.engine.transport.serialization import pack, unpack
from hpcdl.errors import HpcdlError, Interrupted, UserError
from hpcdl.launch.preemption import listening
from hpcdl.launch.supervisor import NEVER_JOINED
from hpcdl.mpi.grouping import Grouping, check_group_size, current_grouping, split_into_groups
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.mpi.launcher import current_launch
from hpcdl.mpi.waiting import Unreachable, wait_until
from hpcdl.mpi.world import World, abandon, ending_on_crash, job_link
from hpcdl.training.builder import find_group_start


class Joins(Message, frozen=True):
    job: Job | None = None
    refusal: Failed | None = None
    quiet: bool = False


class Ends(Message, frozen=True):
    status: int


def form_groups(size: int, introduce: Callable[[Grouping], Any]) -> list[Any]:
    """Every rank calls it, and gets what `introduce` has given on each that trains."""
    world = World(current_launch())
    with ending_on_crash():
        check_group_size(world.size, size)  # some launchers do not tell the size earlier
        nodes = tuple(sorted({*world.everyones(tuple(world.on_this_node(world.rank)))}))
        grouping = Grouping(split_into_groups(nodes, size), nodes, world.rank)
        current_grouping.set(grouping)
        answers = world.everyones(introduce(grouping) if world.rank else None)
        world.close()
    heartbeat.report(phase="starting its script")
    if world.rank:
        atexit.register(_report_end)
    return answers


def join_run(build: Callable[[], Job], quiet: bool) -> None:
    """A script's ranks call it before each run. Only rank 1 builds the job."""
    joins = Joins(quiet=quiet)
    if current_launch().rank == 1:
        try:
            joins = Joins(build(), quiet=quiet)
        except HpcdlError as error:
            joins = Joins(refusal=Failed.of(error))
    _tell_server(joins)


def _tell_server(message: Joins | Ends) -> None:
    """The rank then sleeps until all have done so, where MPI's own calls would spin."""
    with ending_on_crash():
        job_link(0).send(pack(message))
        job_link(0).receive_header()


def _report_end() -> None:
    sys.stdout.flush()
    heartbeat.report_exit(status := heartbeat.exit_status())
    _tell_server(Ends(status))


def serve_groups(ranks: int) -> int:
    """Serves each run that the script starts. Returns the job's exit status."""
    live, outcome = set(range(1, ranks)), None
    with ending_on_crash():
        while isinstance(news := _hear_all(live), Joins):
            if World.has_lost_ranks:
                raise Unreachable("the run before has lost ranks")
            _wake(live)
            outcome = _serve(news)
            live -= {*outcome.lost}
        if not outcome and not news.status:
            print(f"Error: {NEVER_JOINED}", file=sys.stderr)
            news = Ends(UserError.exit_status)
        if outcome and World.has_lost_ranks:
            status = outcome.failure.exit_status if outcome.failure and not live else news.status
            abandon(status)
            return status
        _wake(live)
    return news.status


def _wake(ranks: Collection[int]) -> None:
    for rank in ranks:
        job_link(rank).send(b"")


def _hear_all(ranks: Collection[int]) -> Joins | Ends:
    """Rank 1's message once all join a run, or else the first failure once all have ended."""
    heard: dict[int, Joins | Ends] = {}

    def next_message() -> int | None:
        return next((r for r in ranks if r not in heard and job_link(r).has_header()), None)

    while len(heard) < len(ranks):
        rank = wait_until(next_message)
        heard[rank] = unpack(job_link(rank).receive_header()[0], Joins | Ends)
        ended = [rank for rank, each in heard.items() if isinstance(each, Ends)]
        if 0 < len(ended) < len(heard):
            raise HpcdlError(f"rank {ended[0]} ended before it joined the other ranks.")
    statuses = [each.status for _, each in sorted(heard.items()) if isinstance(each, Ends)]
    return (
        Ends(next(filter(None, statuses), 0)) if len(statuses) == len(ranks) else heard[min(ranks)]
    )


def _serve(joins: Joins) -> Outcome:
    def start(nodes: Nodes, gigabits: float) -> tuple[Job, StartingPoint]:
        if joins.refusal:
            raise joins.refusal.error()
        assert joins.job
        return find_group_start(replace(joins.job, link_gigabits=gigabits))

    def no_learner(*_: object) -> NoReturn:
        raise AssertionError("the server never trains")

    with listening(), Run(Program(start, no_learner), joins.quiet) as run:
        pass
    assert run.outcome
    if failure := run.outcome.failure:
        titles = {0: "Note:", Interrupted.exit_status: "The run was"}
        print(titles.get(failure.exit_status, "Error:"), failure.text, file=sys.stderr, flush=True)
    return run.outcome
