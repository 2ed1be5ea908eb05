"""The run of every other rank: get the job, open a device, and train on leases until stopped."""

import sys
import time
from contextlib import ExitStack, closing

from hpcdl.easgd.messages import Failed
from hpcdl.errors import HpcdlError
from hpcdl.mpi.tree import Tree
from hpcdl.mpi.waiting import Unreachable
from hpcdl.mpi.world import World
from hpcdl.training.devices import allowed_cores, limit_threads, place_leader, place_worker
from hpcdl.training.job import Job, LearnerFactory
from hpcdl.transport.serialization import pack, unpack
from hpcdl.transport.server import Crashed
from hpcdl.transport.worker import LeaderClient, WorkerClient

CRASH_SECONDS = 4  # that a crashed worker gives the server to record the failure and end the job


def run_worker(world: World, new_learner: LearnerFactory, cleanup: ExitStack) -> Failed | None:
    """Returns the run's failure, if there was one."""
    base = world.share()
    everyone = world.tree(base or 2)
    if not base:
        return _refusal(everyone)
    job: Job = unpack(everyone.relay(), Job)
    try:
        client, report = _open(world, job, workers_tree(world, job, everyone), new_learner, cleanup)
    except HpcdlError as error:
        report = pack(Failed(world.rank, f"{world.name}: {error}", error.exit_status))
    everyone.gather(report, None)
    if refusal := _refusal(everyone):
        return refusal

    world.watchdog.silent_seconds = job.config.faults.silent_seconds
    try:
        if isinstance(client, LeaderClient):
            client.run()
        else:
            with closing(client):
                for lease in client:
                    client.worker.train(lease)
    except Unreachable as error:
        raise Unreachable(f"{world.name} leaves, as {error}.") from error
    except Exception as error:
        print(world.crash_report(), file=sys.stderr, flush=True)
        world.link(0).send(pack(Crashed(f"{world.name} crashed with {error!r:.500}")))
        time.sleep(CRASH_SECONDS)
        world.abort()
    return client.failure


def workers_tree(world: World, job: Job, everyone: Tree) -> Tree | None:
    """The tester stays out of it, so that no round waits for a score."""
    return world.tree_without(job.tester, job.config.easgd.base) if job.tester else everyone


def _open(
    world: World, job: Job, tree: Tree | None, new_learner: LearnerFactory, cleanup: ExitStack
) -> tuple[WorkerClient | LeaderClient, bytes]:
    """This rank's client, and its report to rank 0. Like the server, a leader takes no device."""
    rank, hub = world.rank, job.hub_of(world.rank)
    world.open_mailboxes(None if rank == job.tester else hub, job.layout.size)
    neighbours = world.on_this_node({} if rank in job.teams else {rank: allowed_cores()})
    mailbox = world.link(hub).mailbox
    if rank in job.teams:
        cleanup.enter_context(limit_threads(1))
        return LeaderClient(world, tree, place_leader(job, rank, mailbox)), b""
    cores = {rank: cores for each in neighbours for rank, cores in each.items()}
    worker, _, placement = place_worker(job, new_learner, rank, cores, cleanup, mailbox)
    return WorkerClient(world, tree, worker, hub, job.config.train.repeatable), pack(placement)


def _refusal(everyone: Tree) -> Failed | None:
    refusal: Failed | None = unpack(everyone.relay(), Failed | None)
    return refusal
