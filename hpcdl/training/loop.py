"""hpcdl's own training loop."""

from typing import Any

from hpcdl.engine.job import Job, Nodes, Outcome, Program, RankRun, StartingPoint
from hpcdl.engine.single_process import run_alone
from hpcdl.mpi.launcher import load_mpi, run_launch
from hpcdl.training.definitions import new_learner
from hpcdl.training.request import Request
from hpcdl.training.setup import prepare, starting_point


def run(request: Request, quiet: bool) -> dict[str, Any] | None:
    """Trains with the learner that the config names."""

    def start(nodes: Nodes) -> tuple[Job, StartingPoint]:
        return starting_point(request, prepare(request, sum(map(len, nodes)), nodes))

    turns = rank_run(Program(start, new_learner, callback=request.callback), quiet)
    try:
        turn = next(turns)
        while True:
            try:
                if turn:
                    turn.worker.train(turn.lease)
            except BaseException as error:
                turns.throw(error)
            turn = next(turns)
    except StopIteration as end:
        outcome: Outcome = end.value
    if outcome.failure:
        raise outcome.failure.error()
    return outcome.summary


def rank_run(program: Program, quiet: bool) -> RankRun:
    """Alone or as one of the launcher's ranks."""
    launch = run_launch()
    if launch.size == 1:
        return run_alone(program, quiet)
    load_mpi()
    from hpcdl.engine.ranks import run_rank

    return run_rank(program, launch, quiet)
