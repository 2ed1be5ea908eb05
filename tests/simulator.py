"""Drives the real server, leaders and workers on a simulated clock, with no processes."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace as changed

from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.elastic import Elastic
from hpcdl.easgd.outer import Outer
from hpcdl.engine.protocol.actions import Answer, Broadcast, LeaveTree, Lost, Send
from hpcdl.engine.protocol.leader import Leader
from hpcdl.engine.protocol.ledger import Ledger
from hpcdl.engine.protocol.membership import TREE, Membership
from hpcdl.engine.protocol.messages import (
    Gathered,
    Gone,
    Lease,
    Pull,
    Push,
    Snapshot,
    Start,
    replies_in,
)
from hpcdl.engine.protocol.scheduler import Scheduler
from hpcdl.engine.protocol.scoring import Scoring
from hpcdl.engine.protocol.server import Server
from hpcdl.engine.protocol.worker import BatchResult, Tally, Worker
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.native.replica import ArrayReplica

SERVER, FAN_OUT = 0, 4


class Free:
    """What messages cost, in seconds: here, nothing."""

    def serving(self, hub, message):
        """The server or a leader is busy so long with a message."""
        return 0.0

    def pulling(self, rank):
        """A worker is busy so long with each exchange."""
        return 0.0

    def broadcasting(self, order):
        """Down the tree and back."""
        return 0.0


class Cluster:
    """Each rank takes its messages one at a time, in the order of their arrival.

    `train(rank, step)` takes one step. It gives up on a rank after `silent_seconds`, as the
    server's transport does.
    """

    def __init__(self, server, workers, leaders=None, silent_seconds=math.inf, train=None):
        self._silent_seconds, self._train, self._silences = silent_seconds, train, {}
        self.server, self.workers, self.leaders = server, workers, leaders or {}
        self.reports, self.orders, self.now = [], [], 0.0
        self.busy = defaultdict(float)  # seconds, of the server and each leader
        self._free_at, self._trained_until = defaultdict(float), defaultdict(float)
        self._timings = defaultdict(deque)  # of the leases whose pushes are yet to leave
        self._arrivals, self._tie_break, self._dead = [], itertools.count(), set()

    def run(self, delay=lambda rank, order: 1.0, messages=None, dies=lambda rank, order: False,
            costs=None):  # fmt: skip
        """`delay` is how long a worker takes over an order: for ever, if it is infinite.

        With `messages`, the job dies after so many. A rank that `dies` on an order is reported to
        the server, as ULFM does.
        """
        self._delay, self._dies, self._costs = delay, dies, costs or Free()
        server, membership = self.server, self.server.membership
        self._perform(SERVER, server.start())
        for handled in itertools.count():
            if server.done and not server.fault:
                unheard = (each[3] for each in self._arrivals if each[2] == SERVER)
                assert {
                    r.rank for message in unheard for r in replies_in(message)
                } <= membership.lost
            if server.done or handled == messages:
                return self
            assert membership.owed, "deadlock: the server waits for no one"
            self._silences = {rank: self._silences.get(rank, self.now) for rank in membership.owed}
            silent = min(self._silences, key=self._silences.get)
            deadline = self._silences[silent] + self._silent_seconds
            arrival = self._arrivals[0][0] if self._arrivals else math.inf
            assert min(arrival, deadline) < math.inf, "deadlock: no message is on its way"
            self.now = max(self.now, min(arrival, deadline))
            if arrival <= deadline:
                self._serve(*heapq.heappop(self._arrivals)[2:])
            else:
                del self._silences[silent]
                how = f"was silent for {self._silent_seconds:g} s"
                self._serve(SERVER, Gone(silent, how, timed_out=True), None)

    @property
    def losses(self):
        return [each for each in self.reports if isinstance(each, Lost)]

    def _post(self, time, hub, message, payload=None):
        if time < math.inf:
            heapq.heappush(self._arrivals, (time, next(self._tie_break), hub, message, payload))

    def _serve(self, hub, message, payload):
        is_from_the_dead = getattr(message, "rank", None) in self._dead
        if hub in self._dead or (hub == SERVER and is_from_the_dead and type(message) is not Gone):
            return
        began, cost = max(self.now, self._free_at[hub]), self._costs.serving(hub, message)
        self._free_at[hub] = began + cost
        self.busy[hub] += cost
        if hub == SERVER:
            self._count(None if isinstance(message, Gathered) else payload)
            for reply in () if isinstance(message, Gone) else replies_in(message):
                self._silences.pop(TREE if isinstance(message, Gathered) else reply.rank, None)
            self._perform(hub, self.server.handle(message, payload, began))
        elif not self._has_died(hub, message):
            self._perform(hub, self.leaders[hub].handle(message, payload))

    def _perform(self, hub, actions):
        now = self._free_at[hub]
        for action in actions:
            if hub == SERVER and isinstance(action, Send | Broadcast):
                self._count(action.payload, through_tree=isinstance(action, Broadcast))
            match action:
                case Answer():
                    self._post(now, SERVER, *action)
                case Send(rank, order, payload) if rank in self.leaders:
                    self._post(now, rank, order, payload)
                case Send(rank, order, payload):
                    if answer := self._obey(rank, order, payload, now):
                        self._post(self._free_at[rank], hub, *answer)
                case LeaveTree():
                    self._arrivals = sorted(e for e in self._arrivals if type(e[3]) is not Gathered)
                    self.reports.append(action)
                case Broadcast(order, payload):
                    self._broadcast(order, payload, now)
                case _:
                    self.reports.append(action)

    def _broadcast(self, order, payload, now):
        for leader in self.leaders.values():
            leader.handle(order, payload)
        members = sorted(self.server.membership.workers)
        if all(answers := [self._obey(rank, order, payload, now) for rank in members]):
            done = max(self._free_at[rank] for rank in members) + self._costs.broadcasting(order)
            gathered = Gathered([answer.reply for answer in answers])
            self._post(done, SERVER, gathered, self._sum(members, answers))
            self._count(None if answers[0].payload is None else payload, through_tree=True)

    def _sum(self, members, answers):
        """Unlike the real tree, it narrows each worker's share alone."""
        if answers[0].payload is None:
            return None
        total = np.zeros_like(answers[0].payload)
        for rank, (_, share) in zip(members, answers, strict=True):
            if codec := self.workers[rank].member.codec.for_sums:
                codec.add_sum(codec.pack_sum(share), total)
            else:
                total += share
        return total

    def _count(self, payload, through_tree=False):
        copies = min(FAN_OUT, len(self.server.membership.workers)) if through_tree else 1
        self.server.exchanged_bytes += 0 if payload is None else copies * payload.nbytes

    def _obey(self, rank, order, payload, now):
        if rank in self._dead:
            return None
        self.orders.append((rank, order))
        worker = self.workers[rank]
        worker.receive(order, payload)
        for step in worker.steps() if worker.lease else ():
            self._train(rank, step)
        answer = worker.answer()
        began = self._free_at[rank] = max(now, self._free_at[rank])
        if isinstance(order, Pull):
            self._free_at[rank] += self._costs.pulling(rank)
        elif order != Snapshot(broadcast=False):
            if self._has_died(rank, order):
                return None
            self._note_work(rank, order, began, self._delay(rank, order))
        if answer and isinstance(answer.reply, Push) and self._timings[rank]:
            return answer._replace(reply=changed(answer.reply, **self._timings[rank].popleft()))
        return answer

    def _note_work(self, rank, order, began, seconds):
        if isinstance(order, Start):
            self._timings[rank].clear()
        elif isinstance(order, Lease):
            idle = began - self._trained_until[rank]
            self._timings[rank].append({"compute_seconds": seconds, "idle_seconds": idle})
        self._free_at[rank] = self._trained_until[rank] = began + seconds

    def _has_died(self, rank, order):
        if dies := self._dies(rank, order):
            self._dead.add(rank)
            self._post(self.now + 1.0, SERVER, Gone(rank, "died"))
        return dies


class ToyBatch(NamedTuple):
    number: int
    samples: int = 1


class ToyLearner:
    """`step(learner, epoch, batch)` changes `state`. A score is the snapshot's first number."""

    def __init__(self, ops, rank, size, statistics, step):
        self.ops, self.rank, self.parameter_size, self._step = ops, rank, size, step
        self.state = ops.zeros((size + statistics,))
        self.trained, self.steps, self.notices, self._unreported = [], [], [], 0

    def replica(self, outbox):
        return ArrayReplica(self.ops, self.state, self.parameter_size)

    def batches(self, lease, step):
        return [ToyBatch(step)]

    def train(self, step):
        self.steps.append(step)
        self.trained.append((step.epoch, step.batches[0].number))
        self._step(self, *self.trained[-1])
        self._unreported += 1

    def results(self):
        count, self._unreported = self._unreported, 0
        return [BatchResult(1, 0.0, 0.1)] * count

    def load_snapshot(self, state):
        self._snapshot = state.copy()

    def score(self, split, start, stop):
        return Tally(np.array([1, self._snapshot[0]], float) * (stop - start), [])


class Simulation(Cluster):
    """A cluster of toy learners. With a `team` size, they are grouped under leaders."""

    def __init__(self, plan, workers, step, *, start=(0.0,), statistics=0, epochs=1, tau=1,
                 alpha=0.5, tester=False, sizes=None, patience=0, progress=None,
                 silent_seconds=math.inf, overlap=False, team=0, local_exchanges=1,
                 longest_tau=0, wire=Float32Codec, ops=None, outer=None,
                 synchronous=False, **options):  # fmt: skip
        ops = ops or ReferenceBackend(np.float64 if wire is Float32Codec else np.float32)
        strategy = Outer(lr=outer[0], momentum=outer[1]) if outer else Elastic(alpha=alpha)
        ranks, size = range(1, workers + 1 + tester), len(start) - statistics
        firsts = range(0, workers, team) if team else ()
        teams = {len(ranks) + 1 + n: ranks[:workers][at:][:team] for n, at in enumerate(firsts)}

        def ends(form):
            return form(ops, len(start), size), ops.zeros((len(start),))

        self.learners = {rank: ToyLearner(ops, rank, size, statistics, step) for rank in ranks}
        members = {
            rank: Worker(rank, learner, strategy, *ends(Float32Codec if team else wire))
            for rank, learner in self.learners.items()
        }
        leaders = {
            rank: Leader(rank, members, strategy.node(len(members), *ends(wire)), local_exchanges)
            for rank, members in teams.items()
        }
        scoring = Scoring(
            sizes or {},
            1024,
            lambda t, _: {"samples": t[0], "score": t[1] / t[0]},
            lambda m: m["score"],
            patience,
        )
        membership = Membership(ranks[:workers], ranks[-1] if tester else None, teams)
        centre = strategy.centre(np.array(start), ends(wire)[0], len(membership.members))
        ledger = Ledger(plan, epochs, tau, progress.ledger if progress else None)
        scheduler = Scheduler(ledger, membership, overlap, local_exchanges, longest_tau)
        server = Server(
            centre, scheduler, scoring, in_rounds=synchronous and workers > 1, **options
        )

        def train(rank, step):
            self.learners[rank].train(step)

        super().__init__(server, members, leaders, silent_seconds, train)
        if progress:
            self.server.restore(progress)
