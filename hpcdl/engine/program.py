"""What the engine is given to run, and what comes of it."""

from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, TypeAlias

from hpcdl.checkpoint.model import Frozen
from hpcdl.data.plans import Spans
from hpcdl.engine.job import Callback, Job, Nodes
from hpcdl.engine.protocol.messages import Failed
from hpcdl.engine.protocol.server import Progress
from hpcdl.engine.protocol.worker import Learner, Worker
from hpcdl.native.backends.base import HostArray


class StartingPoint(NamedTuple):
    state: HostArray
    progress: Progress | None = None
    frozen: Frozen = tuple
    plan: Spans | None = None  # if only rank 0 knows how many batches each epoch has


class LocalRank(NamedTuple):
    """A worker's place on its node."""

    number: int  # among the ranks there that compute
    threads: int
    worker: int | None  # its place among all workers. A tester has none

    @property
    def trains(self) -> bool:
        return self.worker is not None


class Hardware(NamedTuple):
    device: str
    description: str
    hardware_id: str  # equal on ranks of one host that share a GPU
    threads: int


class JobLearner(Learner, Protocol):
    hardware: Hardware
    precision: str


# Each worker calls it. What it puts on the stack is closed when the run ends.
LearnerFactory: TypeAlias = Callable[[Job, LocalRank, ExitStack], JobLearner]


class Program(NamedTuple):
    """What a run trains: a config's model, or one in a user's own loop."""

    # Rank 0 calls it with the nodes and their link's Gbit/s. It may refuse.
    start: Callable[[Nodes, float], tuple[Job, StartingPoint]]
    new_learner: LearnerFactory
    has_begun: Callable[[Job], None] = lambda job: None  # once the folder is the run's own
    lingers: bool = False  # its main rank may have more to do after the run
    callback: Callback | None = None


class Outcome(NamedTuple):
    failure: Failed | None = None
    summary: dict[str, Any] | None = None
    # The rest is for a script.
    centre: HostArray | None = None
    checkpoint: int = 0  # the last one's number, if the workers have saved their state for it
    main: int = 0  # the rank that goes on with the script for all
    is_awaited: bool = False  # rank 0 waits for this rank's exit, and then aborts the job
    lost: tuple[int, ...] = ()  # on rank 0 of a job with groups: ranks that it will not hear again


# A rank's whole run. It yields None once all ranks are ready, and then its worker whenever that
# has a lease to train on. An error that is thrown into it ends the job.
RankRun: TypeAlias = Generator[Worker | None, None, Outcome]
