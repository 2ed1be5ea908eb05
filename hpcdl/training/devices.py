"""Puts a worker on its device and cores, and tells where all of them ended up."""

import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack

from threadpoolctl import threadpool_limits

from hpcdl.backends import host_backend, open_backend
from hpcdl.backends.base import HostArray
from hpcdl.easgd.leader import Leader
from hpcdl.easgd.messages import Message
from hpcdl.easgd.worker import Worker
from hpcdl.errors import UserError, some
from hpcdl.training.cores import thread_count
from hpcdl.training.job import Job
from hpcdl.training.learner import JobLearner


class Placement(Message, frozen=True):
    rank: int
    host: str
    device: str
    description: str
    hardware_id: str
    threads: int
    notices: list[str]
    precision: str = "float32"


def limit_threads(threads: int) -> AbstractContextManager[object]:
    host_backend()  # the limit reaches only the libraries that are loaded
    limits: AbstractContextManager[object] = threadpool_limits(threads)
    return limits


def place_worker(
    job: Job,
    rank: int,
    cores_on_node: dict[int, list[int]],
    cleanup: ExitStack,
    mailbox: HostArray | None = None,
) -> tuple[Worker, JobLearner, Placement]:
    """`cores_on_node` covers this node's ranks except server and leader, which take no GPU."""
    threads = job.config.train.threads or thread_count(
        cores_on_node[rank], list(cores_on_node.values())
    )
    cleanup.enter_context(limit_threads(threads))
    ops = open_backend(job.config.train.device, sorted(cores_on_node).index(rank))
    cleanup.callback(ops.close)
    if job.config.train.tf32:
        ops.allow_tf32()
    try:
        learner = JobLearner(job, ops, rank != job.tester, cleanup)
        worker = Worker(rank, learner, job.alpha, job.wire(job.hub_of(rank)), _outbox(job, mailbox))
    except MemoryError as error:
        raise UserError(
            f"the model and its batch do not fit in memory ({error}). "
            "Lower batch.size or the layers' sizes."
        ) from error
    where = rank, socket.gethostname(), ops.device, ops.description, ops.hardware_id
    return worker, learner, Placement(*where, threads, list(ops.notices), learner.precision)


def place_leader(job: Job, rank: int, mailbox: HostArray | None = None) -> Leader:
    easgd, outbox = job.config.easgd, _outbox(job, mailbox)
    return Leader(rank, job.teams[rank], job.wire(), outbox, job.alpha, easgd.local_exchanges)


def _outbox(job: Job, mailbox: HostArray | None) -> HostArray:
    size = job.design.architecture().state_size
    return host_backend().zeros((size,)) if mailbox is None else mailbox


def describe_placements(placements: Sequence[Placement]) -> list[str]:
    """One line for each kind of worker, then one for each thing that the user should know."""
    kinds = Counter(
        (each.description, each.device, each.precision, each.threads) for each in placements
    )
    lines = [
        f"{count} x {device} ({description}; {precision}; {threads} thread{'s' * (threads > 1)})"
        for (description, device, precision, threads), count in kinds.items()
    ]
    notices = list(dict.fromkeys(notice for each in placements for notice in each.notices))
    gpu_users = defaultdict(list)
    for each in placements:
        if each.hardware_id:
            gpu_users[each.host, each.hardware_id].append(str(each.rank))
    for (host, gpu), ranks in gpu_users.items():
        if len(ranks) > 1:
            notices.append(f"Ranks {some(ranks)} share one GPU, at {gpu} on {host}.")
    return lines + [f"Note: {notice}" for notice in notices]
