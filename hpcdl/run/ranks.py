"""A run under MPI. Rank 0 leads and the others follow, through the same steps:

1. Rank 0 checks config and data, and broadcasts the job or its refusal.
2. The others open their devices and data, and report up the tree.
3. Only then does rank 0 create the run's folder and serve.
"""

import sys
import time
from contextlib import ExitStack
from typing import Any

from threadpoolctl import threadpool_limits

from hpcdl.easgd.messages import Failed, Order, Stop
from hpcdl.easgd.server import Server
from hpcdl.easgd.worker import Worker
from hpcdl.errors import HpcdlError
from hpcdl.mpi.launcher import Launch
from hpcdl.mpi.link import Link, TransportError
from hpcdl.mpi.tree import Tree
from hpcdl.mpi.waiting import Unreachable
from hpcdl.mpi.world import World
from hpcdl.run.alone import run_alone
from hpcdl.run.cores import allowed_cores
from hpcdl.run.crew import Crashed, Ranks
from hpcdl.run.folder import RunFolder
from hpcdl.run.job import Job, Request
from hpcdl.run.origin import with_origin
from hpcdl.run.placement import Placement, place_worker
from hpcdl.run.preparation import prepare
from hpcdl.run.serving import new_server, serve
from hpcdl.run.wire import pack, unpack, unpack_all

CRASH_SECONDS = 4  # that a crashed worker gives the server to record the failure and end the job


def run_rank(request: Request, launch: Launch, quiet: bool) -> dict[str, Any] | Failed | None:
    """Rank 0 returns the summary. Every rank returns the failure, if there was one."""
    world = World(launch)
    if world.size == 1:
        return run_alone(request, quiet)
    with ExitStack() as cleanup, world.ending_on_crash():
        if world.rank == 0:
            cleanup.enter_context(threadpool_limits(1))
            outcome = _lead(world, request, quiet)
        else:
            outcome = _follow(world, cleanup)
        world.close()
    return outcome


def _lead(world: World, request: Request, quiet: bool) -> dict[str, Any] | Failed | None:
    try:
        job, origin = with_origin(request, prepare(request, world.size))
    except HpcdlError as error:
        failure = Failed(0, str(error), error.exit_status)
        world.share(0)
        world.tree(2).broadcast(pack(failure))
        return failure
    everyone = world.tree(world.share(job.config.easgd.base))
    everyone.broadcast(pack(job))
    crew = Ranks(world, _workers_tree(world, job, everyone))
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
    is_stuck = server.fault or server.roll.lost - crew.dead
    if is_stuck or not crew.dismiss(server.roll.idle, failure):
        world.abandon(failure.exit_status if failure else 0)


def _follow(world: World, cleanup: ExitStack) -> Failed | None:
    base = world.share()
    everyone = world.tree(base or 2)
    if not base:
        return _verdict(everyone)
    job: Job = unpack(everyone.relay(), Job)
    tree = _workers_tree(world, job, everyone)
    neighbours = world.on_this_node({world.rank: allowed_cores()})
    cores = {rank: cores for each in neighbours for rank, cores in each.items()}

    report: Placement | Failed
    try:
        worker, _, report = place_worker(job, world.rank, cores, cleanup)
    except HpcdlError as error:
        report = Failed(world.rank, f"{world.name}: {error}", error.exit_status)
    everyone.gather(pack(report), None)
    if refusal := _verdict(everyone):
        return refusal

    world.watchdog.silent_seconds = job.config.faults.silent_seconds
    try:
        return _work(worker, world, tree)
    except Unreachable as error:
        raise Unreachable(f"{world.name} leaves, as {error}.") from error
    except Exception as error:
        print(world.crash_report(), file=sys.stderr, flush=True)
        world.link(0).send(pack(Crashed(f"{world.name} crashed with {error!r:.500}")))
        time.sleep(CRASH_SECONDS)
        world.abort()


def _verdict(everyone: Tree) -> Failed | None:
    refusal: Failed | None = unpack(everyone.relay(), Failed | None)
    return refusal


def _workers_tree(world: World, job: Job, everyone: Tree) -> Tree | None:
    """The tester stays out of it, so that no round waits for a score."""
    return world.tree_without(job.tester, job.config.easgd.base) if job.tester else everyone


def _work(worker: Worker, world: World, tree: Tree | None) -> Failed | None:
    while True:
        try:
            return _obey(worker, world.link(0), tree)
        except TransportError as error:  # under ULFM
            if tree is None or 0 in world.dead_ranks():
                raise Unreachable("the server died") from error
            tree = None  # the server no longer uses one that has a gap


def _obey(worker: Worker, server: Link, tree: Tree | None) -> Failed | None:
    links = [server, tree.parent] if tree and tree.parent else [server]
    while True:
        caller = server.wait_until(
            lambda: next((each for each in links if each.has_header()), None)
        )
        if tree and caller is tree.parent:
            answer = worker.handle(unpack(tree.relay(worker.inbox), Order))
            assert answer
            tree.gather(pack(answer.reply), answer.payload, total=worker.inbox)
            continue
        order: Order = unpack(server.receive(worker.inbox), Order)
        if isinstance(order, Stop):
            server.send(b"")
            return order.failure
        if answer := worker.handle(order):
            server.send(pack(answer.reply), answer.payload)
