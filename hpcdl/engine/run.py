"""`Run`, the one iterator that every training loop gets its steps from.

    with Run(program) as run:
        for step in run:
            ...  # forward, backward and update
    outcome = run.outcome

All else happens between two steps, or inside the first `next` on a rank that never trains: leases,
exchanges, scores and checkpoints. See server_loop.py for rank 0, and worker_loop.py for the rest.
"""

from collections.abc import Iterator
from types import TracebackType
from typing import Self

from hpcdl.engine.program import Outcome, Program, RankRun
from hpcdl.engine.protocol.messages import Failed
from hpcdl.engine.protocol.worker import Step, Worker
from hpcdl.engine.single_process import run_alone
from hpcdl.errors import Finished, HpcdlError
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.mpi.launcher import load_mpi, run_launch


class Run:
    """One rank's part in a run: alone, or as one of the launcher's ranks."""

    def __init__(self, program: Program, quiet: bool = False) -> None:
        self.outcome: Outcome | None = None  # once the run has ended
        self._rank_run = _rank_run(program, quiet)
        self._worker: Worker | None = None
        self._is_running = True
        self._steps: Iterator[Step] = self._all_steps()

    def __enter__(self) -> Self:
        """Returns once all ranks are ready, or the run has been refused."""
        self._advance()
        return self

    def __iter__(self) -> Iterator[Step]:
        return self._steps

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """An error that hpcdl can explain fails the run in good order. Any other ends the job."""
        self._steps = iter(())
        is_reported = False
        if isinstance(error, HpcdlError) and self._worker and self._worker.leases:
            self._worker.fail(error)
            is_reported = True
        elif error and self._is_running:
            self._rank_run.throw(error)
        # After `break`, this rank stays to exchange and to score, until the others are done.
        while self._is_running:
            if self._worker and self._worker.leases:
                self._worker.leave()
            self._advance()
        if is_reported and self.outcome and self.outcome.failure:
            raise self.outcome.failure.error() from error  # as every other rank does

    def _all_steps(self) -> Iterator[Step]:
        while worker := self._advance():
            yield from worker.steps()

    def _advance(self) -> Worker | None:
        """Runs the engine until there is a lease to train on. Rank 0 serves in here."""
        if not self._is_running:
            return None
        self._is_running = False  # unless it yields
        try:
            self._worker, self._is_running = next(self._rank_run), True
            return self._worker
        except StopIteration as end:
            self.outcome = end.value
        except Finished as error:
            self.outcome = Outcome(Failed.of(error))
        return None


def _rank_run(program: Program, quiet: bool) -> RankRun:
    heartbeat.report(has_joined=True)
    launch = run_launch()
    if launch.size == 1:
        return run_alone(program, quiet)
    load_mpi()
    from hpcdl.engine.ranks import run_rank

    return run_rank(program, launch, quiet)
