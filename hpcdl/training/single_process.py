"""A run in one process: the server and one worker, with no MPI."""

import math
from contextlib import ExitStack
from typing import Any

from hpcdl.backends.base import HostArray
from hpcdl.checkpoint.run_dir import claim_folder
from hpcdl.easgd.messages import Failed, Gathered, Incoming, Lease, Order, Score, replies_in
from hpcdl.easgd.worker import Worker
from hpcdl.training.devices import allowed_cores, place_worker
from hpcdl.training.job import JobLearner, LearnerFactory, Request
from hpcdl.training.server_loop import new_server, serve
from hpcdl.training.setup import prepare, starting_point


class _LocalTransport:
    def __init__(self, worker: Worker, learner: JobLearner) -> None:
        self._worker, self._learner = worker, learner

    def send(self, rank: int, order: Order, payload: HostArray | None) -> None:
        self._order, self._was_broadcast = order, False
        # Work is left for `wait`, so that reports are not held up.
        is_work = isinstance(order, Lease | Score)
        self._answer = None if is_work else self._worker.handle(order, payload)

    def private_state(self) -> dict[str, HostArray]:
        return self._learner.private_state()

    def broadcast(self, order: Order, payload: HostArray) -> None:
        self.send(1, order, payload)
        self._was_broadcast = True

    def tick(self) -> None:
        pass

    def wait(self, seconds: float, turn: int | None) -> bool:
        self._answer = self._answer or self._worker.handle(self._order)
        return True

    def receive(self) -> tuple[Incoming, HostArray | None]:
        assert self._answer
        reply, payload = self._answer
        return Gathered(replies_in(reply)) if self._was_broadcast else reply, payload


def run_alone(
    request: Request, new_learner: LearnerFactory, quiet: bool
) -> dict[str, Any] | Failed:
    job, start = starting_point(request, prepare(request, ranks=1))
    with ExitStack() as cleanup:
        cores = {1: allowed_cores()}
        worker, learner, placement = place_worker(job, new_learner, 1, cores, cleanup)
        if start.checkpoint and start.checkpoint.private_state:
            learner.restore_private_state(start.checkpoint.private_state)
        cleanup.enter_context(claim_folder(request.out, job.config, request.resume))
        server = new_server(job, start)
        server.membership.silent_seconds = math.inf  # however slow, this worker is there
        return serve(server, job, _LocalTransport(worker, learner), [placement], request.out, quiet)
