"""A run under MPI. Rank 0 here, and the others in worker_loop.py, take the same steps:

1. Rank 0 checks config and data, and broadcasts the job or its refusal.
2. The others open their devices and data, and report up the tree.
3. Only then does rank 0 create the run's folder and serve.
"""

from contextlib import ExitStack
from typing import Any

from hpcdl.checkpoint.run_dir import claim_folder
from hpcdl.easgd.messages import Failed
from hpcdl.easgd.server import Server
from hpcdl.errors import HpcdlError
from hpcdl.monitor.utilization import Placement
from hpcdl.mpi.launcher import Launch
from hpcdl.mpi.world import World
from hpcdl.training.devices import limit_threads
from hpcdl.training.job import LearnerFactory, Request
from hpcdl.training.server_loop import new_server, serve
from hpcdl.training.setup import prepare, starting_point
from hpcdl.training.single_process import run_alone
from hpcdl.training.worker_loop import run_worker, workers_tree
from hpcdl.transport.serialization import pack, unpack_all
from hpcdl.transport.server import MpiTransport


def run_rank(
    request: Request, launch: Launch, new_learner: LearnerFactory, quiet: bool
) -> dict[str, Any] | Failed | None:
    """Rank 0 returns the summary. Every rank returns the failure, if there was one."""
    world = World(launch)
    if world.size == 1:
        return run_alone(request, new_learner, quiet)
    with ExitStack() as cleanup, world.ending_on_crash():
        if world.rank == 0:
            cleanup.enter_context(limit_threads(1))
            outcome = _run_server(world, request, quiet)
        else:
            outcome = run_worker(world, new_learner, cleanup)
        world.close()
    return outcome


def _run_server(world: World, request: Request, quiet: bool) -> dict[str, Any] | Failed | None:
    try:
        job, start = starting_point(request, prepare(request, world.size, world.nodes))
    except HpcdlError as error:
        failure = Failed(0, str(error), error.exit_status)
        world.share(0)
        world.tree(2).broadcast(pack(failure))
        return failure
    everyone = world.tree(world.share(job.config.easgd.base))
    everyone.broadcast(pack(job))
    transport = MpiTransport(world, workers_tree(world, job, everyone), job.layout.size)
    world.open_mailboxes(None, job.layout.size)
    world.on_this_node({})

    reports = list(unpack_all(everyone.gather(b"", None), Placement | Failed))
    reports.sort(key=lambda report: report.rank)
    try:
        if failures := [report for report in reports if isinstance(report, Failed)]:
            raise failures[0].error()
        lock = claim_folder(request.out, job.config, request.resume)
    except HpcdlError as error:
        failure = Failed(0, str(error), error.exit_status)
        everyone.broadcast(pack(failure))
        return failure
    everyone.broadcast(pack(None))

    world.watchdog.silent_seconds = job.config.faults.silent_seconds
    server = new_server(job, start)
    with lock:
        outcome = serve(server, job, transport, reports, request.out, quiet)
    _end(world, transport, server, outcome if isinstance(outcome, Failed) else None)
    return outcome


def _end(world: World, transport: MpiTransport, server: Server, failure: Failed | None) -> None:
    """Only now that all is saved: a worker that left sooner would spin in MPI_Finalize."""
    membership = server.membership
    orphans = {rank for rank, leader in membership.leader_of.items() if leader in transport.dead}
    waiting = {*membership.idle, *membership.teams, *orphans} - transport.dead
    stuck = membership.lost - transport.dead - orphans
    if server.fault or stuck or not transport.dismiss(waiting, failure):
        world.abandon(failure.exit_status if failure else 0)
