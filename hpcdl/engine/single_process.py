"""A run in one process: the server and one worker, with no MPI."""

import math
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace

from hpcdl.checkpoint.model import NamedArrays
from hpcdl.engine.program import JobLearner, Program, RankRun
from hpcdl.engine.protocol.actions import Answer
from hpcdl.engine.protocol.messages import (
    Gathered,
    Incoming,
    Lease,
    Order,
    Reply,
    Score,
    Validated,
    replies_in,
)
from hpcdl.engine.protocol.worker import Worker
from hpcdl.engine.roles import new_server, new_worker
from hpcdl.engine.server_loop import serve
from hpcdl.engine.stalls import StallWatch
from hpcdl.launch.cores import allowed_cores
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.mpi.launcher import current_run_group
from hpcdl.native.backends.base import HostArray


class _LocalTransport:
    exchanged_bytes = 0  # nothing leaves the process

    def __init__(self, worker: Worker, learner: JobLearner, stalls: StallWatch) -> None:
        self._worker, self._learner, self._stalls = worker, learner, stalls
        self._answer: Answer | None = None

    def send(self, rank: int, order: Order | Reply, payload: HostArray | None) -> None:
        assert isinstance(order, Order)
        self._order, self._was_broadcast, self._answer = order, False, None
        if not isinstance(
            order, Lease | Score | Validated
        ):  # work is left for `leases`, so reports go first
            self._worker.receive(order, payload)
            self._answer = self._worker.answer()

    def private_state(self) -> NamedArrays:
        return self._learner.private_state()

    def broadcast(self, order: Order, payload: HostArray) -> None:
        self.send(1, order, payload)
        self._was_broadcast = True

    def keep_alive(self) -> None:
        pass

    def check_ranks(self, owing: Collection[int]) -> None:
        """However slow, this worker is there."""

    def leases(self) -> Iterator[Worker]:
        if self._answer:
            return
        with self._stalls.working():
            self._worker.receive(self._order, None)
            if self._worker.leases:
                self._worker.take_notes(self._worker.leases[0].notes)
                yield self._worker
        self._answer = self._worker.answer()

    def wait(self, seconds: float, turn: int | None) -> bool:
        return True

    def receive(self) -> tuple[Incoming, HostArray | None]:
        assert self._answer
        reply, payload = self._answer
        return Gathered(replies_in(reply)) if self._was_broadcast else reply, payload


def run_alone(program: Program, quiet: bool) -> RankRun:
    job, start = program.start([[0]], math.inf)
    server, frozen = new_server(job, start), start.frozen
    job = replace(job, position=server.ledger.position())
    del start  # its state may be large
    with ExitStack() as cleanup:
        cores = {1: allowed_cores()}
        worker, learner, placement = new_worker(job, program.new_learner, 1, cores, cleanup)
        cleanup.enter_context(job.claim_folder())
        heartbeat.report_run(job.folder)
        program.has_begun(job)
        stalls = StallWatch(job.config.faults.silent_seconds)
        if current_run_group.get() and threading.current_thread() is threading.main_thread():
            cleanup.enter_context(stalls.watching())
        transport = _LocalTransport(worker, learner, stalls)
        outcome = yield from serve(
            server, job, frozen, transport, [placement], quiet, program.callback
        )
        worker.take_notes(server.loops.notes[1] if server.loops else ())
        return outcome
