"""A run in one process: the server and one worker, with no MPI."""

import math
from contextlib import ExitStack
from typing import Any

from hpcdl.backends.base import HostArray
from hpcdl.checkpoint.restore import with_origin
from hpcdl.checkpoint.run_dir import RunFolder
from hpcdl.easgd.messages import Failed, Gathered, Incoming, Lease, Order, Score, replies_in
from hpcdl.easgd.worker import Worker
from hpcdl.training.cores import allowed_cores
from hpcdl.training.devices import place_worker
from hpcdl.training.job import Request
from hpcdl.training.learner import JobLearner
from hpcdl.training.server_loop import new_server, serve
from hpcdl.training.setup import prepare


class _LoneWorker:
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


def run_alone(request: Request, quiet: bool) -> dict[str, Any] | Failed:
    job, origin = with_origin(request, prepare(request, ranks=1))
    with ExitStack() as cleanup:
        worker, learner, placement = place_worker(job, 1, {1: allowed_cores()}, cleanup)
        if origin.private_state:
            learner.restore_private_state(origin.private_state)
        folder = RunFolder(request.out, job.config, request.resume)
        server = new_server(job, origin)
        server.roll.silent_seconds = math.inf  # however slow, this worker is there
        return serve(server, job, _LoneWorker(worker, learner), [placement], folder, quiet)
