"""A run in one process: the server and one worker, with no MPI."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from hpcdl.checkpoint.model import NamedArrays
from hpcdl.engine.job import JobLearner, Program, RankRun, Turn
from hpcdl.engine.placement import place_worker
from hpcdl.engine.protocol.messages import Gathered, Incoming, Lease, Order, Score, replies_in
from hpcdl.engine.protocol.worker import Worker
from hpcdl.engine.server_loop import new_server, serve
from hpcdl.launch.cores import allowed_cores
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.native.backends.base import HostArray


class _LocalTransport:
    exchanged_bytes = 0  # nothing leaves the process

    def __init__(self, worker: Worker, learner: JobLearner) -> None:
        self._worker, self._learner = worker, learner

    def send(self, rank: int, order: Order, payload: HostArray | None) -> None:
        self._order, self._was_broadcast = order, False
        # Work is left for `turns`, so that reports are not held up.
        is_work = isinstance(order, Lease | Score)
        self._answer = None if is_work else self._worker.handle(order, payload)

    def private_state(self) -> NamedArrays:
        return self._learner.private_state()

    def broadcast(self, order: Order, payload: HostArray) -> None:
        self.send(1, order, payload)
        self._was_broadcast = True

    def tick(self) -> None:
        pass

    answer_pings = tick

    def leave_tree(self, ranks: Iterable[int]) -> None:
        pass

    def turns(self) -> Iterator[Turn]:
        if not self._answer:
            if lease := self._worker.receive(self._order, None):
                yield Turn(self._worker, lease)
            self._answer = self._worker.answer()

    def wait(self, seconds: float, turn: int | None) -> bool:
        return True

    def receive(self) -> tuple[Incoming, HostArray | None]:
        assert self._answer
        reply, payload = self._answer
        return Gathered(replies_in(reply)) if self._was_broadcast else reply, payload


def run_alone(program: Program, quiet: bool) -> RankRun:
    job, start = program.start([[0]])
    server, frozen = new_server(job, start), start.frozen
    del start  # its state may be large
    server.membership.silent_seconds = math.inf  # however slow, this worker is there
    with ExitStack() as cleanup:
        cores = {1: allowed_cores()}
        worker, learner, placement = place_worker(job, program.new_learner, 1, cores, cleanup)
        cleanup.enter_context(job.claim_folder())
        heartbeat.report_run(job.folder)
        program.has_begun(job)
        transport = _LocalTransport(worker, learner)
        return (
            yield from serve(server, job, frozen, transport, [placement], quiet, program.callback)
        )
