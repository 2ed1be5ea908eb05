"""Drives the real server and workers with seeded delays, and no processes."""

import heapq
import itertools
import math

import numpy as np

from hpcdl.backends.reference import ReferenceBackend
from hpcdl.easgd.actions import Broadcast, Lost, Send
from hpcdl.easgd.centre import Centre
from hpcdl.easgd.ledger import Ledger
from hpcdl.easgd.messages import Gathered, Gone
from hpcdl.easgd.roll import TREE, Roll
from hpcdl.easgd.scoring import Scoring
from hpcdl.easgd.server import Server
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
                 silent_seconds=math.inf, **options):  # fmt: skip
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
        roll = Roll(self._crew, ranks[-1] if tester else None, silent_seconds)
        self.server = Server(centre, ledger, scoring, roll, **options)
        if progress:
            self.server.restore(progress)
        self.reports, self.orders = [], []

    def run(self, delay=lambda rank, order: 1.0, messages=None, dies=lambda rank, order: False):
        """`delay` is how long a rank takes over an order: for ever, if it is infinite.

        With `messages`, the job dies after the server has handled so many. A rank that `dies`
        on an order is reported to the server, as ULFM does.
        """
        server, replies, tie_break, now = self.server, [], itertools.count(), 0.0
        actions = server.start()
        for handled in itertools.count():
            for action in actions:
                if not isinstance(action, Send | Broadcast):
                    self.reports.append(action)
                elif answer := self._deliver(action, delay, dies):
                    heapq.heappush(replies, (now + answer[0], next(tie_break), *answer[1:]))
            if server.done or handled == messages:
                if server.done and not server.fault:
                    assert {reply.rank for _, _, reply, _ in replies} <= server.roll.lost
                return self
            assert server.roll.owing, "deadlock: the server waits for no one"
            limit = server.roll.silent_seconds
            if replies[0][0] - now > limit and TREE in server.roll.owing:
                server.halt("the tree was silent")  # as its transport would
                return self
            passed = min(replies[0][0] - now, limit)
            now += passed
            if not (actions := server.tick(passed)) and replies[0][0] <= now + 1e-9:
                _, _, reply, payload = heapq.heappop(replies)
                server.centre.inbox[...] = np.nan if payload is None else payload
                actions = server.handle(reply, now)

    @property
    def losses(self):
        return [each for each in self.reports if isinstance(each, Lost)]

    def _deliver(self, action, delay, dies):
        ranks = [action.rank] if isinstance(action, Send) else self._crew
        answers = []
        for rank in ranks:
            self.orders.append((rank, action.order))
            if action.payload is not None:
                self._workers[rank].inbox[...] = action.payload
            answers.append(self._workers[rank].handle(action.order))
        if not answers[0]:
            return None
        if dead := [rank for rank in ranks if dies(rank, action.order)]:
            return 1.0, Gone(dead[0], "died"), None
        payloads = [answer.payload for answer in answers if answer.payload is not None]
        replies = [answer.reply for answer in answers]
        return (
            max(delay(rank, action.order) for rank in ranks),
            replies[0] if isinstance(action, Send) else Gathered(replies),
            sum(payloads) if payloads else None,
        )
