"""Builds a rank's worker or leader."""

import os
import socket
from contextlib import ExitStack
from pathlib import Path

from hpcdl.checkpoint.optimizers import read_optimizer
from hpcdl.engine.job import Job, JobLearner, LearnerFactory, Seat
from hpcdl.engine.protocol.leader import Leader
from hpcdl.engine.protocol.worker import Worker
from hpcdl.errors import UserError
from hpcdl.launch.cores import limit_threads, thread_count
from hpcdl.monitor.utilization import Placement
from hpcdl.mpi.launcher import current_team
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import HostArray


def place_worker(
    job: Job,
    new_learner: LearnerFactory,
    rank: int,
    cores_on_node: dict[int, list[int]],
    cleanup: ExitStack,
    mailbox: HostArray | None = None,
) -> tuple[Worker, JobLearner, Placement]:
    """`cores_on_node` covers this node's ranks except server and leader, which take no GPU."""
    own = rank
    if team := current_team.get():  # it shares the node with other runs
        own, cores_on_node = team.rank_in_job, team.cores_on_node
    threads = job.config.train.threads or thread_count(
        cores_on_node[own], [*cores_on_node.values()]
    )
    cleanup.enter_context(limit_threads(threads))
    seat = Seat(sorted(cores_on_node).index(own), threads, trains=rank != job.tester)
    try:
        learner = new_learner(job, seat, cleanup)
        worker = Worker(
            rank, learner, job.alpha, job.codec(job.hub_of(rank)), _outbox(job, mailbox)
        )
    except MemoryError as error:
        refusal = UserError(
            f"the model and its batch do not fit in memory ({error}). "
            "Lower batch.size or the layers' sizes."
        )
        refusal.blames_settings = True
        raise refusal from error
    if seat.trains and job.optimizers_from:
        path = Path(os.fsdecode(job.optimizers_from[job.workers.index(rank)]))
        try:
            learner.restore_private_state(read_optimizer(path))
        except UserError as error:
            learner.notices.append(f"The optimiser of rank {rank} starts afresh: {error}.")
    where = rank, socket.gethostname(), *learner.hardware
    return worker, learner, Placement(*where, list(learner.notices), learner.precision)


def place_leader(job: Job, rank: int, mailbox: HostArray | None = None) -> Leader:
    easgd, outbox = job.config.easgd, _outbox(job, mailbox)
    rule = job.alpha, easgd.local_exchanges, job.has_outer
    return Leader(rank, job.teams[rank], job.codec(), outbox, *rule)


def _outbox(job: Job, mailbox: HostArray | None) -> HostArray:
    return host_backend().zeros((job.layout.size,)) if mailbox is None else mailbox
