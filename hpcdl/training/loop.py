"""hpcdl's own training loop, for native layers and registered PyTorch models alike."""

import traceback
from contextlib import ExitStack
from typing import Any

from hpcdl.engine.job import Job, Nodes
from hpcdl.engine.program import JobLearner, LocalRank, Program, StartingPoint
from hpcdl.engine.run import Run
from hpcdl.errors import HpcdlError
from hpcdl.mpi.launcher import current_run_group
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

    def start(nodes: Nodes, gigabits: float) -> tuple[Job, StartingPoint]:
        return starting_point(request, prepare(request, sum(map(len, nodes)), nodes, gigabits))

    def new_learner(job: Job, local: LocalRank, cleanup: ExitStack) -> JobLearner:
        learners.append(definition_of(job.spec).new_learner(job, local, cleanup))
        return learners[0]

    with Run(Program(start, new_learner, callback=request.callback), quiet) as steps:
        for step in steps:
            try:
                learners[0].train(step)
            except Exception as error:
                if isinstance(error, HpcdlError) or not current_run_group.get():
                    raise
                raise _crash(error) from error
    assert steps.outcome
    if steps.outcome.failure:
        raise steps.outcome.failure.error()
    return steps.outcome.summary


def _crash(error: Exception) -> HpcdlError:
    """An error that ends this run in good order, where `error` would abort the others beside it."""
    traceback.print_exception(error)
    crash = HpcdlError(f"{type(error).__name__}: {error}")
    crash.blames_settings = crash.is_crash = True
    return crash
