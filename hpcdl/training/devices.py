"""Puts a worker on its device, with its share of the cores that it is really allowed."""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

from threadpoolctl import threadpool_limits

from hpcdl.backends import host_backend
from hpcdl.backends.base import HostArray
from hpcdl.checkpoint.optimizers import read_optimizer
from hpcdl.easgd.leader import Leader
from hpcdl.easgd.worker import Worker
from hpcdl.errors import UserError
from hpcdl.monitor.utilization import Placement
from hpcdl.mpi.launcher import current_team
from hpcdl.training.job import Job, JobLearner, LearnerFactory, Seat

CPUS = Path("/sys/devices/system/cpu")
CGROUPS = Path("/sys/fs/cgroup")


def allowed_cores() -> list[int]:
    """Each physical core that this process may run on. Hyperthreads do not speed up products."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted({_first_sibling(cpu) for cpu in os.sched_getaffinity(0)})


def _first_sibling(cpu: int) -> int:
    with suppress(OSError, ValueError):
        siblings = (CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    return cpu


def cpu_quota() -> float | None:
    """A container's limit, in cores, which the affinity mask does not show."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((CGROUPS / n).read_text() for n in names).split())
            return quota / period if quota > 0 else None
    return None


def thread_count(mine: Sequence[int], on_node: Sequence[Sequence[int]]) -> int:
    """`on_node` has the cores of each rank on this node that computes, this one included."""
    users = Counter(core for cores in on_node for core in cores)
    share = sum(1 / users[core] for core in mine)
    if quota := cpu_quota():
        share = min(share, quota / len(on_node))
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        share = min(share, int(asked))
    return max(1, int(share + 1e-6))


def limit_threads(threads: int) -> AbstractContextManager[object]:
    host_backend()  # the limit reaches only the libraries that are loaded
    limits: AbstractContextManager[object] = threadpool_limits(threads)
    return limits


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
