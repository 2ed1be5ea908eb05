"""The run of every other rank: get the job, open a device, and train on leases until stopped."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

from hpcdl.checkpoint.optimizers import save_optimizer
from hpcdl.engine.job import Job
from hpcdl.engine.program import JobLearner, LearnerFactory, Outcome, Program, RankRun
from hpcdl.engine.protocol.asynchronous import AsyncWorker
from hpcdl.engine.protocol.groups import InGroup
from hpcdl.engine.protocol.messages import Failed
from hpcdl.engine.protocol.worker import Worker
from hpcdl.engine.roles import new_leader, new_worker
from hpcdl.engine.transport.serialization import pack, unpack
from hpcdl.engine.transport.server import Crashed
from hpcdl.engine.transport.worker import AsyncClient, LeaderClient, LockstepClient, WorkerClient
from hpcdl.errors import HpcdlError
from hpcdl.launch.cores import allowed_cores, limit_threads
from hpcdl.mpi.heartbeat import SAVING, heartbeat
from hpcdl.mpi.tree import Tree
from hpcdl.mpi.waiting import Unreachable, sleep_until_killed
from hpcdl.mpi.world import World, abort, crash_report, has_lost_a_groupmate

CRASH_SECONDS = 4  # that a crashed worker gives the server to record the failure and end the job


def run_worker(world: World, program: Program, cleanup: ExitStack) -> RankRun:
    world.link_gigabits()
    base = world.share()
    everyone = world.tree(base or 2)
    if not base:
        return Outcome(_refusal(everyone))
    job: Job = unpack(everyone.relay(), Job)
    heartbeat.report(phase="opening its device and data")
    try:
        tree = workers_tree(world, job, everyone)
        client, learner, report = _open(world, job, tree, program.new_learner, cleanup)
    except HpcdlError as error:
        report = pack(Failed.of(error, world.rank, f"{world.name}: "))
    everyone.gather(report)
    if refusal := _refusal(everyone):
        return Outcome(refusal)

    heartbeat.report(phase="training")
    program.has_begun(job)
    world.watchdog.silent_seconds = job.config.faults.silent_seconds
    try:
        yield None
        if isinstance(client, LeaderClient):
            client.run()
        else:
            assert learner
            if isinstance(client.worker, InGroup):
                yield from _group_leases(client, client.worker, job.group_of(world.rank)[0])
            else:
                yield from _leases(client, learner, job, world.rank)
    except Unreachable as error:
        raise Unreachable(f"{world.name} leaves, as {error}.") from error
    except (Exception, SystemExit) as error:
        if has_lost_a_groupmate():
            sleep_until_killed()
        print(crash_report(), file=sys.stderr, flush=True)
        world.link(0).send(pack(Crashed(f"{world.name} crashed with {error!r:.500}")))
        time.sleep(CRASH_SECONDS)
        abort(1)
    stop = client.stop
    return Outcome(
        stop.failure, stop.summary, client.inbox, stop.checkpoint, stop.main, stop.awaits_exit
    )


def _leases(client: WorkerClient, learner: JobLearner, job: Job, rank: int) -> Iterator[Worker]:
    def save(checkpoint: int) -> None:
        try:
            place = job.workers.index(rank), len(job.workers)
            number = checkpoint if job.script else 0
            save_optimizer(learner.private_state(), job.folder, *place, number)
        except HpcdlError as error:
            learner.notices.append(f"the optimiser's state was not saved: {error}.")

    saved = 0
    with closing(client):
        for lease in client:
            client.worker.take_notes(lease.notes)
            if lease.checkpoint > saved:
                save(saved := lease.checkpoint)
            yield client.worker
    client.worker.take_notes(client.stop.notes.get(rank, ()))
    if client.stop.checkpoint and rank in job.workers:
        save(client.stop.checkpoint)
    client.acknowledge()  # only now, as a launcher may kill all ranks once rank 0 has ended


def _group_leases(client: WorkerClient, worker: InGroup, speaker: int) -> Iterator[Worker]:
    saved = 0
    with closing(client):
        for lease in client:
            worker.take_notes(lease.notes)
            if lease.checkpoint > saved:
                worker.save(saved := lease.checkpoint, lease.main == speaker, is_last=False)
            yield worker
    worker.take_notes(client.stop.notes.get(speaker, ()))
    heartbeat.report(phase=SAVING)
    if client.stop.checkpoint:
        worker.save(client.stop.checkpoint, client.stop.first == speaker, is_last=True)
    known = len(worker.learner.notices)
    worker.learner.finish_checkpoint()
    for notice in worker.learner.notices[known:]:  # the server takes no more
        print(f"Warning: {notice}", file=sys.stderr, flush=True)
    client.inbox = worker.final_state()
    client.acknowledge()


def workers_tree(world: World, job: Job, everyone: Tree) -> Tree | None:
    """The tester stays out of it, so that no round waits for a score."""
    return world.tree_without(job.tester, job.config.easgd.base) if job.tester else everyone


def _open(
    world: World, job: Job, tree: Tree | None, new_learner: LearnerFactory, cleanup: ExitStack
) -> tuple[WorkerClient | LeaderClient, JobLearner | None, bytes]:
    """This rank's client and learner, and its report. Like the server, a leader takes no device."""
    rank, hub = world.rank, job.hub_of(world.rank)
    world.open_mailboxes(None if rank == job.tester or job.groups else hub, job.layout.size)
    neighbours = world.on_this_node({} if rank in job.node_workers else {rank: allowed_cores()})
    mailbox = world.link(hub).mailbox
    if rank in job.node_workers:
        cleanup.enter_context(limit_threads(1))
        return LeaderClient(world, tree, new_leader(job, rank, mailbox)), None, b""
    cores = {rank: cores for each in neighbours for rank, cores in each.items()}
    worker, learner, placement = new_worker(job, new_learner, rank, cores, cleanup, mailbox)
    if isinstance(worker, AsyncWorker):
        takes_turns = job.config.train.repeatable or bool(job.groups)
        client = AsyncClient(world, tree, worker, hub, takes_turns)
        return client, learner, pack(placement)
    return LockstepClient(world, tree, worker), learner, pack(placement)


def _refusal(everyone: Tree) -> Failed | None:
    refusal: Failed | None = unpack(everyone.relay(), Failed | None)
    return refusal
