"""A run under MPI. Rank 0 here, and the others in worker_loop.py, take the same steps:

1. Rank 0 checks config and data, and broadcasts the job or its refusal.
2. The others open their devices and data, and report up the tree.
3. Only then does rank 0 create the run's folder and serve.
"""

from contextlib import ExitStack
from dataclasses import replace

from hpcdl.engine.job import Job
from hpcdl.engine.program import Outcome, Program, RankRun
from hpcdl.engine.protocol.messages import Failed, Stop
from hpcdl.engine.protocol.server import Server
from hpcdl.engine.roles import new_server
from hpcdl.engine.server_loop import serve
from hpcdl.engine.single_process import run_alone
from hpcdl.engine.transport.groups import GroupTransport
from hpcdl.engine.transport.serialization import pack, unpack_all
from hpcdl.engine.transport.server import MpiTransport
from hpcdl.engine.worker_loop import run_worker, workers_tree
from hpcdl.errors import Finished, HpcdlError
from hpcdl.launch.cores import limit_threads
from hpcdl.monitor.utilization import Placement
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.mpi.launcher import Launch
from hpcdl.mpi.waiting import Unreachable
from hpcdl.mpi.world import World, abandon, ending_on_crash, leave_after, report_at_exit


def run_rank(program: Program, launch: Launch, quiet: bool) -> RankRun:
    """Rank 0 returns the summary. Every rank returns the failure, if there was one."""
    world = World(launch)
    if world.size == 1:
        return (yield from run_alone(program, quiet))
    with ExitStack() as cleanup, ending_on_crash():
        if world.rank == 0:
            outcome = yield from _run_server(world, program, cleanup, quiet)
        else:
            outcome = yield from run_worker(world, program, cleanup)
        world.close()
    if outcome.failure and outcome.failure.exit_status == Finished.exit_status:
        outcome = outcome._replace(main=1)
    if program.lingers:
        leave_after(outcome.main)
    if outcome.is_awaited:
        report_at_exit()
    return outcome


def _run_server(world: World, program: Program, cleanup: ExitStack, quiet: bool) -> RankRun:
    gigabits = world.link_gigabits()
    try:
        cleanup.enter_context(limit_threads(1))
        job, start = program.start(world.nodes, gigabits)
    except HpcdlError as error:
        failure = Failed.of(error)
        world.share(0)
        world.tree(2).broadcast(pack(failure))
        return Outcome(failure)
    heartbeat.report(phase="starting the run", silent_seconds=job.config.faults.silent_seconds)
    server, frozen, is_fresh = new_server(job, start), start.frozen, not start.progress
    job = replace(job, position=server.ledger.position())
    del start  # its state may be large
    everyone = world.tree(world.share(job.config.easgd.base))
    everyone.broadcast(pack(job))
    transport = MpiTransport(world, workers_tree(world, job, everyone), job.layout)
    world.open_mailboxes(None, job.layout.size)
    world.on_this_node({})

    reports = list(unpack_all(everyone.gather(b""), Placement | Failed))
    reports.sort(key=lambda report: report.rank)
    try:
        if failures := [report for report in reports if isinstance(report, Failed)]:
            raise failures[0].error()
        lock = job.claim_folder()
    except HpcdlError as error:
        failure = Failed.of(error)
        everyone.broadcast(pack(failure))
        return Outcome(failure)
    everyone.broadcast(pack(None))

    world.watchdog.silent_seconds = job.config.faults.silent_seconds
    with lock:
        heartbeat.report_run(job.folder, survives_losses=True)
        program.has_begun(job)
        groups = GroupTransport(transport, job.groups, job.layout) if job.groups else None
        if groups and is_fresh and not job.is_centre_held:
            server.centre.state[...] = groups.first_state()
        way = groups or transport
        outcome = yield from serve(server, job, frozen, way, reports, quiet, program.callback)
    outcome = outcome._replace(main=0 if outcome.failure else server.membership.main)
    if groups:
        return outcome._replace(lost=_end_groups(groups, server, outcome, world.size))
    _end(world, transport, server, job, outcome)
    return outcome


def _end_groups(
    groups: GroupTransport, server: Server, outcome: Outcome, ranks: int
) -> tuple[int, ...]:
    """Dismisses the groups that are between two orders. Returns the ranks of the others."""
    assert server.loops
    lost = tuple(range(1, ranks))
    if not (server.fault or server.membership.owed or groups.has_failed):
        failure, summary, _, checkpoint, main, *_ = outcome
        stop = Stop(
            failure, summary, checkpoint, main, server.loops.notes, first=server.membership.main
        )
        if not groups.dismiss(stop, server.centre.state):
            raise Unreachable("a rank was lost as the run ended")
        lost = tuple(sorted(groups.lost))
    World.has_lost_ranks |= bool(lost) or server.has_unread_messages
    heartbeat.report(lost=lost)
    return lost


def _end(world: World, transport: MpiTransport, server: Server, job: Job, outcome: Outcome) -> None:
    """Dismisses the others, now that all is saved. Any sooner, they would spin in MPI_Finalize."""
    membership, failure = server.membership, outcome.failure
    orphans = {rank for rank, leader in membership.leader_of.items() if leader in transport.dead}
    waiting = {*membership.idle, *membership.node_workers, *orphans} - transport.dead
    stuck = membership.lost - transport.dead - orphans
    summary, notes = outcome.summary if job.script else None, server.loops and server.loops.notes
    is_littered = server.has_unread_messages and not transport.dead  # MPICH could not end
    awaits = bool(job.script and not failure and (stuck or is_littered))
    stop = Stop(failure, summary, outcome.checkpoint, outcome.main, notes or {}, awaits)
    payloads = {}
    if job.script and not failure:  # each rank continues with the rest of its script
        waiting -= {membership.leader_of.get(rank) for rank in stuck}  # which may be stuck itself
        has_gaps = membership.lost or transport.dead
        centre = server.centre.state
        payloads = dict.fromkeys(waiting if has_gaps else waiting & {job.tester}, centre)
        if not has_gaps:
            transport.hand_out(centre)
    may_leave = not server.fault and (payloads or not stuck)
    have_left = may_leave and transport.dismiss(waiting, stop, payloads)
    if not have_left or stuck or is_littered:
        abandon(failure.exit_status if failure else 0, waiting if have_left and awaits else ())
