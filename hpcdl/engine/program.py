"""What the engine is given to run, and how a rank's worker or leader is built from it."""

import os
import socket
from collections.abc import Callable, Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from hpcdl.checkpoint.model import Frozen, NamedArrays
from hpcdl.checkpoint.optimizers import read_optimizer
from hpcdl.engine.job import Callback, Job, Nodes
from hpcdl.engine.protocol.leader import Leader
from hpcdl.engine.protocol.messages import Failed
from hpcdl.engine.protocol.server import Progress
from hpcdl.engine.protocol.worker import Learner, Worker
from hpcdl.errors import UserError
from hpcdl.launch.cores import limit_threads, thread_count
from hpcdl.monitor.utilization import Placement
from hpcdl.mpi.launcher import current_team
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import HostArray


class StartingPoint(NamedTuple):
    state: HostArray
    progress: Progress | None = None
    frozen: Frozen = tuple


class LocalRank(NamedTuple):
    """A worker's place on its node."""

    number: int  # among the ranks there that compute
    threads: int
    trains: bool  # or else it only scores


class Hardware(NamedTuple):
    device: str
    description: str
    hardware_id: str  # equal on ranks of one host that share a GPU
    threads: int


class JobLearner(Learner, Protocol):
    hardware: Hardware
    precision: str

    def private_state(self) -> NamedArrays:
        """What a worker has beyond the centre. The arrays are valid until its next step."""

    def restore_private_state(self, state: dict[str, HostArray]) -> None: ...


# Each worker calls it. What it puts on the stack is closed when the run ends.
LearnerFactory: TypeAlias = Callable[[Job, LocalRank, ExitStack], JobLearner]


class Program(NamedTuple):
    """What a run trains: a config's model, or one in a user's own loop."""

    start: Callable[[Nodes], tuple[Job, StartingPoint]]  # called on rank 0, and may refuse
    new_learner: LearnerFactory
    has_begun: Callable[[Job], None] = lambda job: None  # on rank 0, once the folder is its own
    lingers: bool = False  # rank 0 may have more to do after the run
    callback: Callback | None = None


class Outcome(NamedTuple):
    failure: Failed | None = None
    summary: dict[str, Any] | None = None
    centre: HostArray | None = None  # for a script


# A rank's whole run. It yields None once all ranks are ready, and then its worker whenever that
# has a lease to train on. An error that is thrown into it ends the job.
RankRun: TypeAlias = Generator[Worker | None, None, Outcome]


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
    if team := current_team.get():  # it shares the node with other runs
        own, cores_on_node = team.rank_in_job, team.cores_on_node
    share = thread_count(cores_on_node[own], [*cores_on_node.values()])
    threads = job.config.train.threads or share
    cleanup.enter_context(limit_threads(threads))
    local = LocalRank(sorted(cores_on_node).index(own), threads, trains=rank != job.tester)
    try:
        learner, strategy = new_learner(job, local, cleanup), job.scaled_settings().strategy
        worker = Worker(rank, learner, strategy, job.codec(job.hub_of(rank)), _outbox(job, mailbox))
    except MemoryError as error:
        refusal = UserError(
            f"the model and its batch do not fit in memory ({error}). "
            "Lower batch.size or the layers' sizes."
        )
        refusal.blames_settings = True
        raise refusal from error
    if local.trains and job.optimizers_from:
        path = Path(os.fsdecode(job.optimizers_from[job.workers.index(rank)]))
        try:
            learner.restore_private_state(read_optimizer(path))
        except UserError as error:
            learner.notices.append(f"The optimiser of rank {rank} starts afresh: {error}.")
    where = rank, socket.gethostname(), *learner.hardware
    return worker, learner, Placement(*where, list(learner.notices), learner.precision)


def new_leader(job: Job, rank: int, mailbox: HostArray | None = None) -> Leader:
    workers, strategy = job.node_workers[rank], job.scaled_settings().strategy
    node = strategy.node(len(workers), job.codec(), _outbox(job, mailbox))
    return Leader(rank, workers, node, job.config.easgd.local_exchanges)


def _outbox(job: Job, mailbox: HostArray | None) -> HostArray:
    return host_backend().zeros((job.layout.size,)) if mailbox is None else mailbox
