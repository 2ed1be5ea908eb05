"""Builds a rank's state machine for the job's strategy: the server, a worker or a leader."""

import os
import secrets
import socket
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import cast

from hpcdl.checkpoint.optimizers import read_optimizer
from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.equalising import matrices_of
from hpcdl.easgd.gradients import GradientMember
from hpcdl.easgd.held import HeldGradients, HeldRounds
from hpcdl.easgd.pushes import AsyncCentre, AsyncMember, AsyncStrategy
from hpcdl.easgd.rounds import RoundCentre, RoundMember, Rounds
from hpcdl.easgd.strategy import Centre, Strategy
from hpcdl.engine.job import Job
from hpcdl.engine.program import JobLearner, LearnerFactory, LocalRank, StartingPoint
from hpcdl.engine.protocol.asynchronous import AsyncServer, AsyncWorker
from hpcdl.engine.protocol.gradients import GradientServer, GradientWorker, Sharing
from hpcdl.engine.protocol.groups import (
    GroupAsyncWorker,
    GroupGradientWorker,
    GroupLearner,
    GroupRoundServer,
    GroupRoundWorker,
)
from hpcdl.engine.protocol.leader import Leader
from hpcdl.engine.protocol.ledger import Ledger
from hpcdl.engine.protocol.loops import Loops
from hpcdl.engine.protocol.membership import Membership
from hpcdl.engine.protocol.pacing import Pace
from hpcdl.engine.protocol.rounds import RoundServer, RoundWorker
from hpcdl.engine.protocol.scheduler import Scheduler
from hpcdl.engine.protocol.scoring import Scoring
from hpcdl.engine.protocol.server import Server
from hpcdl.engine.protocol.worker import Learner, Worker
from hpcdl.errors import UserError
from hpcdl.launch.cores import limit_threads, thread_count
from hpcdl.monitor.utilization import Placement
from hpcdl.mpi.launcher import current_run_group
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import HostArray


def new_server(job: Job, start: StartingPoint) -> Server:
    config, scaled, progress = job.config, job.scaled_settings(), start.progress
    left = progress.ledger if progress else None
    clock, plan = job.clock(), start.plan or job.steps()
    ledger = Ledger(plan, config.train.epochs, scaled.tau, left, clock, job.deals_in_order)
    membership = Membership(job.workers, job.tester, job.node_workers)
    new_centre = Centre if job.is_centre_held else scaled.strategy.centre
    centre = new_centre(start.state, job.codec(), job.members)
    scoring = Scoring(
        sizes={split: part.items for split, part in job.scored.items()},
        piece=job.piece,
        to_metrics=job.metrics,
        selection_score=job.selection_score,
        patience=config.validation.patience,
        every=0 if clock.every else config.validation.every,
        is_large=job.layout.is_large and not job.is_centre_held,
    )
    server: Server
    if isinstance(centre, AsyncCentre):
        limits = config.easgd.local_exchanges, scaled.longest_tau
        server = AsyncServer(
            centre, Scheduler(ledger, membership, scaled.overlap, *limits), scoring
        )
    elif isinstance(scaled.strategy, Rounds):
        pace = Pace(adapts=scaled.strategy.is_paced and not config.train.repeatable)
        if isinstance(centre, RoundCentre):
            tree = job.nodes, config.easgd.base
            server = RoundServer(centre, ledger, membership, scoring, *tree, pace)
        else:
            server = GroupRoundServer(centre, ledger, membership, scoring, pace, scaled.longest_tau)
    else:
        # A worker must report in good time, even if it has waited for a lost one.
        longest = scaled.longest_tau, config.faults.silent_seconds / 4
        server = GradientServer(centre, ledger, membership, scoring, _sharing(job), *longest)
    if job.script:
        server.loops = Loops(job.script.is_trainer, bool(job.groups))
        server.loops.keep_state = job.script.keeps_state
    if job.is_centre_held:  # an earlier start may have stored other weights for the same step
        server.shards = f"model-{secrets.token_hex(4)}-"
    if progress:
        server.restore(progress)
    return server


def _sharing(job: Job) -> Sharing:
    batch = job.config.batch
    if batch.total:
        return Sharing(batches=1)
    if job.train.path and (job.has_lanes or len(job.steps().spans(0)) > 1):
        return Sharing(batches=None, apart=True)
    if not job.script or job.train.batches:
        return Sharing(batches=None, per_worker=job.batches_per_worker)
    # A script's loop must run on every worker.
    samples, last = job.least_samples * job.group_size, (job.train.items - 1) % batch.size + 1
    return Sharing(None, False, lambda workers: 1 - (last - samples * workers) // batch.size)


def new_worker(
    job: Job,
    new_learner: LearnerFactory,
    rank: int,
    cores_on_node: dict[int, list[int]],
    cleanup: ExitStack,
    mailbox: HostArray | None = None,
) -> tuple[Worker, JobLearner, Placement]:
    """Puts a worker on its device, with its share of the cores.

    `cores_on_node` covers this node's ranks except server and leader, which take no GPU.
    """
    own = rank
    if group := current_run_group.get():  # it shares the node with other runs
        own, cores_on_node = group.rank_in_job, group.cores_on_node
    share = thread_count(cores_on_node[own], [*cores_on_node.values()])
    threads = job.config.train.threads or share
    cleanup.enter_context(limit_threads(threads))
    worker_number = None if rank == job.tester else job.workers.index(job.group_of(rank)[0])
    local = LocalRank(sorted(cores_on_node).index(own), threads, worker_number)
    try:
        learner = new_learner(job, local, cleanup)
        if job.groups:
            worker = _group_worker(job, rank, cast(GroupLearner, learner))
        else:
            strategy, codec = job.scaled_settings().strategy, job.codec(job.hub_of(rank))
            worker = worker_for(strategy, rank, learner, codec, _outbox(job, mailbox))
    except MemoryError as error:
        refusal = UserError(
            f"the model and its batch do not fit in memory ({error}). "
            "Lower batch.size or the layers' sizes."
        )
        refusal.blames_settings = True
        raise refusal from error
    if job.optimizers_from and (local.trains or job.script):  # `validate` may step a scheduler
        path = Path(os.fsdecode(job.optimizers_from[local.worker or 0]))
        keeps_state = bool(job.groups or (job.script and job.script.keeps_state))
        try:
            learner.restore_private_state(read_optimizer(path, keeps_state))
        except UserError as error:
            if keeps_state:
                cure = "Delete the newest checkpoint, to resume from the one before."
                raise UserError(f"{str(error).rstrip('.')}. {cure}") from error
            learner.notices.append(f"The optimiser of rank {rank} starts afresh: {error}.")
    where = rank, socket.gethostname(), *learner.hardware
    return worker, learner, Placement(*where, list(learner.notices), learner.precision)


def worker_for(
    strategy: Strategy, rank: int, learner: Learner, codec: Float32Codec, outbox: HostArray
) -> Worker:
    member = strategy.member(learner.replica(outbox), codec, outbox)
    if isinstance(member, RoundMember):
        return RoundWorker(rank, learner, member)
    if isinstance(member, GradientMember):
        return GradientWorker(rank, learner, member)
    assert isinstance(member, AsyncMember)
    return AsyncWorker(rank, learner, member)


def _group_worker(job: Job, rank: int, learner: GroupLearner) -> Worker:
    strategy, group = job.scaled_settings().strategy, job.group_of(rank)
    layout = job.layout.shard(group.index(rank), len(group))
    codec, outbox = job.codec(layout=layout), host_backend().zeros((layout.size,))
    replica = learner.replica(outbox)
    if isinstance(strategy, AsyncStrategy):
        return GroupAsyncWorker(rank, learner, strategy.member(replica, codec, outbox))
    if isinstance(strategy, Rounds):
        rule = replace(strategy, matrices=strategy.matrices and matrices_of(job.layout, layout))
        return GroupRoundWorker(rank, learner, HeldRounds(replica, codec, outbox, rule))
    member = HeldGradients(replica, codec, outbox, may_go_back=len(job.workers) > 1)
    return GroupGradientWorker(rank, learner, member)


def new_leader(job: Job, rank: int, mailbox: HostArray | None = None) -> Leader:
    workers, strategy = job.node_workers[rank], job.scaled_settings().strategy
    assert isinstance(strategy, AsyncStrategy)
    node = strategy.node(len(workers), job.codec(), _outbox(job, mailbox))
    return Leader(rank, workers, node, job.config.easgd.local_exchanges)


def _outbox(job: Job, mailbox: HostArray | None) -> HostArray:
    return host_backend().zeros((job.layout.size,)) if mailbox is None else mailbox
