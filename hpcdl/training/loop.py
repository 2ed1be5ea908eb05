"""hpcdl's own training loop, for native layers and registered PyTorch models alike."""

from contextlib import ExitStack
from typing import Any

from hpcdl.engine.job import Job, Nodes
from hpcdl.engine.program import JobLearner, LocalRank, Program, StartingPoint
from hpcdl.engine.run import Run
from hpcdl.mpi.launcher import crashing_alone
from hpcdl.training.definitions import StepLearner, definition_of
from hpcdl.training.request import Request
from hpcdl.training.setup import prepare, starting_point


def run(request: Request, quiet: bool) -> dict[str, Any] | None:
    """Trains on this rank.

    Returns:
        The run's summary on rank 0, and None on the others.

    Raises:
        HpcdlError: On every rank, if the run was refused, failed or was interrupted.
    """
    learners: list[StepLearner] = []  # the server and the leaders get none

    @crashing_alone()
    def start(nodes: Nodes, gigabits: float) -> tuple[Job, StartingPoint]:
        return starting_point(request, prepare(request, sum(map(len, nodes)), nodes, gigabits))

    @crashing_alone()
    def new_learner(job: Job, local: LocalRank, cleanup: ExitStack) -> JobLearner:
        learners.append(definition_of(job.spec).new_learner(job, local, cleanup))
        return learners[0]

    with Run(Program(start, new_learner, callback=request.callback), quiet) as steps:
        for step in steps:
            with crashing_alone():
                learners[0].train(step)
    assert steps.outcome
    if steps.outcome.failure:
        raise steps.outcome.failure.error()
    return steps.outcome.summary
