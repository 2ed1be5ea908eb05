"""A run under MPI. Rank 0 leads and the others follow, through the same steps:

1. Rank 0 checks config and data, and broadcasts the job or its refusal.
2. The others open their devices and data, and report up the tree.
3. Only then does rank 0 create the run's folder and serve.
"""

import sys
import time
from contextlib import ExitStack
from typing import Any

from hpcdl.checkpoint.restore import with_origin
from hpcdl.checkpoint.run_dir import RunFolder
from hpcdl.easgd.messages import Failed
from hpcdl.easgd.server import Server
from hpcdl.errors import HpcdlError
from hpcdl.mpi.launcher import Launch
from hpcdl.mpi.tree import Tree
from hpcdl.mpi.waiting import Unreachable
from hpcdl.mpi.world import World
from hpcdl.training.cores import allowed_cores
from hpcdl.training.devices import Placement, limit_threads, place_leader, place_worker
from hpcdl.training.job import Job, Request
from hpcdl.training.server_loop import new_server, serve
from hpcdl.training.setup import prepare
from hpcdl.training.single_process import run_alone
from hpcdl.transport.serialization import pack, unpack, unpack_all
from hpcdl.transport.server import Crashed, Ranks
from hpcdl.transport.worker import Follower, LeaderRank, WorkerRank

CRASH_SECONDS = 4  # that a crashed worker gives the server to record the failure and end the job


def run_rank(request: Request, launch: Launch, quiet: bool) -> dict[str, Any] | Failed | None:
    """Rank 0 returns the summary. Every rank returns the failure, if there was one."""
    world = World(launch)
    if world.size == 1:
        return run_alone(request, quiet)
    with ExitStack() as cleanup, world.ending_on_crash():
        if world.rank == 0:
            cleanup.enter_context(limit_threads(1))
            outcome = _lead(world, request, quiet)
        else:
            outcome = _follow(world, cleanup)
        world.close()
    return outcome


def _lead(world: World, request: Request, quiet: bool) -> dict[str, Any] | Failed | None:
    try:
        job, origin = with_origin(request, prepare(request, world.size, world.nodes))
    except HpcdlError as error:
        failure = Failed(0, str(error), error.exit_status)
        world.share(0)
        world.tree(2).broadcast(pack(failure))
        return failure
    everyone = world.tree(world.share(job.config.easgd.base))
    everyone.broadcast(pack(job))
    crew = Ranks(world, _workers_tree(world, job, everyone), len(origin.state))
    world.open_mailboxes(None, len(origin.state))
    world.on_this_node({})

    reports = list(unpack_all(everyone.gather(b"", None), Placement | Failed))
    reports.sort(key=lambda report: report.rank)
    try:
        if failures := [report for report in reports if isinstance(report, Failed)]:
            raise failures[0].error()
        folder = RunFolder(request.out, job.config, request.resume)
    except HpcdlError as error:
        failure = Failed(0, str(error), error.exit_status)
        everyone.broadcast(pack(failure))
        return failure
    everyone.broadcast(pack(None))

    world.watchdog.silent_seconds = job.config.faults.silent_seconds
    server = new_server(job, origin)
    outcome = serve(server, job, crew, reports, folder, quiet)
    _end(world, crew, server, outcome if isinstance(outcome, Failed) else None)
    return outcome


def _end(world: World, crew: Ranks, server: Server, failure: Failed | None) -> None:
    """Only now that all is saved: a worker that left sooner would spin in MPI_Finalize."""
    roll = server.roll
    orphans = {rank for rank, leader in roll.leader_of.items() if leader in crew.dead}
    waiting = {*roll.idle, *roll.teams, *orphans} - crew.dead
    if server.fault or roll.lost - crew.dead - orphans or not crew.dismiss(waiting, failure):
        world.abandon(failure.exit_status if failure else 0)


def _follow(world: World, cleanup: ExitStack) -> Failed | None:
    base = world.share()
    everyone = world.tree(base or 2)
    if not base:
        return _verdict(everyone)
    job: Job = unpack(everyone.relay(), Job)
    tree = _workers_tree(world, job, everyone)
    try:
        follower, report = _place(world, job, tree, cleanup)
    except HpcdlError as error:
        report = pack(Failed(world.rank, f"{world.name}: {error}", error.exit_status))
    everyone.gather(report, None)
    if refusal := _verdict(everyone):
        return refusal

    world.watchdog.silent_seconds = job.config.faults.silent_seconds
    try:
        return follower.run()
    except Unreachable as error:
        raise Unreachable(f"{world.name} leaves, as {error}.") from error
    except Exception as error:
        print(world.crash_report(), file=sys.stderr, flush=True)
        world.link(0).send(pack(Crashed(f"{world.name} crashed with {error!r:.500}")))
        time.sleep(CRASH_SECONDS)
        world.abort()


def _place(world: World, job: Job, tree: Tree | None, cleanup: ExitStack) -> tuple[Follower, bytes]:
    """This rank's loop, and its report to rank 0. Like the server, a leader takes no device."""
    rank, hub = world.rank, job.hub_of(world.rank)
    world.open_mailboxes(None if rank == job.tester else hub, job.design.architecture().state_size)
    neighbours = world.on_this_node({} if rank in job.teams else {rank: allowed_cores()})
    mailbox = world.link(hub).mailbox
    if rank in job.teams:
        cleanup.enter_context(limit_threads(1))
        return LeaderRank(world, tree, place_leader(job, rank, mailbox)), b""
    cores = {rank: cores for each in neighbours for rank, cores in each.items()}
    worker, _, placement = place_worker(job, rank, cores, cleanup, mailbox)
    return WorkerRank(world, tree, worker, hub, job.config.train.repeatable), pack(placement)


def _verdict(everyone: Tree) -> Failed | None:
    refusal: Failed | None = unpack(everyone.relay(), Failed | None)
    return refusal


def _workers_tree(world: World, job: Job, everyone: Tree) -> Tree | None:
    """The tester stays out of it, so that no round waits for a score."""
    return world.tree_without(job.tester, job.config.easgd.base) if job.tester else everyone
