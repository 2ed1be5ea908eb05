"""Drives the real server and workers with seeded delays, and no processes."""

import heapq
import itertools

import numpy as np

from hpcdl.backends.reference import ReferenceBackend
from hpcdl.easgd.centre import Centre
from hpcdl.easgd.ledger import Ledger
from hpcdl.easgd.messages import Gathered
from hpcdl.easgd.scoring import Scoring
from hpcdl.easgd.server import Broadcast, Send, Server
from hpcdl.easgd.worker import Step, Worker

OPS = ReferenceBackend(np.float64)


class ToyLearner:
    """`step(learner, epoch, batch)` changes `state`. A score is the snapshot's first number."""

    ops = OPS

    def __init__(self, rank, size, statistics, step):
        self.rank, self.parameter_size, self._step = rank, size, step
        self.state = np.zeros(size + statistics)
        self.batches = []

    def train(self, lease):
        for batch in range(lease.start, lease.stop):
            self.batches.append((lease.epoch, batch))
            self._step(self, lease.epoch, batch)
        return [Step(1, 0.0, 0.1)] * (lease.stop - lease.start)

    def load_snapshot(self, state):
        self._snapshot = state.copy()

    def score(self, split, start, stop):
        return np.array([1, self._snapshot[0]]) * (stop - start), []


class Simulation:
    def __init__(self, plan, workers, step, *, start=(0.0,), statistics=0, epochs=1, tau=1,
                 alpha=0.5, tester=False, sizes=None, patience=0, progress=None,
                 **options):  # fmt: skip
        ranks, size = range(1, workers + 1 + tester), len(start) - statistics
        self.learners = {rank: ToyLearner(rank, size, statistics, step) for rank in ranks}
        self._workers = {rank: Worker(rank, each, alpha) for rank, each in self.learners.items()}
        self._crew = ranks[:workers]
        scoring = Scoring(
            sizes or {},
            1024,
            lambda t: {"samples": t[0], "score": t[1] / t[0]},
            lambda m: m["score"],
            patience,
        )
        centre = Centre(OPS, np.array(start, float), size, workers, alpha)
        ledger = Ledger(plan, epochs, tau, progress.ledger if progress else None)
        self.server = Server(
            centre, ledger, scoring, self._crew, ranks[-1] if tester else None, **options
        )
        if progress:
            self.server.restore(progress)
        self.reports, self.orders = [], []

    def run(self, delay=lambda rank, order: 1.0, messages=None):
        """`delay` is how long a rank takes over an order. Running out of replies is a deadlock.

        With `messages`, the job dies after the server has handled so many.
        """
        replies, tie_break, now = [], itertools.count(), 0.0
        actions = self.server.start()
        for handled in itertools.count():
            for action in actions:
                if not isinstance(action, Send | Broadcast):
                    self.reports.append(action)
                elif answer := self._deliver(action, delay):
                    heapq.heappush(replies, (now + answer[0], next(tie_break), *answer[1:]))
            if self.server.done:
                assert not replies
            if self.server.done or handled == messages:
                return self
            now, _, reply, payload = heapq.heappop(replies)
            self.server.centre.inbox[...] = np.nan if payload is None else payload
            actions = self.server.handle(reply, now)

    def _deliver(self, action, delay):
        ranks = [action.rank] if isinstance(action, Send) else self._crew
        answers = []
        for rank in ranks:
            self.orders.append((rank, action.order))
            if action.payload is not None:
                self._workers[rank].inbox[...] = action.payload
            answers.append(self._workers[rank].handle(action.order))
        if not answers[0]:
            return None
        payloads = [answer.payload for answer in answers if answer.payload is not None]
        replies = [answer.reply for answer in answers]
        return (
            max(delay(rank, action.order) for rank in ranks),
            replies[0] if isinstance(action, Send) else Gathered(replies),
            sum(payloads) if payloads else None,
        )
