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
from hpcdl.easgd.gradients import Gradients
from hpcdl.easgd.outer import Outer
from hpcdl.easgd.rounds import ElasticRounds, Rounds
from hpcdl.engine.protocol.actions import Answer, Broadcast, Lost, Send
from hpcdl.engine.protocol.asynchronous import AsyncServer
from hpcdl.engine.protocol.gradients import GradientServer, GradientWorker
from hpcdl.engine.protocol.leader import Leader
from hpcdl.engine.protocol.ledger import Ledger
from hpcdl.engine.protocol.membership import TREE, Membership
from hpcdl.engine.protocol.messages import (
    Equalise,
    Gathered,
    Gone,
    Lease,
    Pull,
    Push,
    Round,
    Snapshot,
    Start,
    Sum,
    Summed,
    Update,
    replies_in,
)
from hpcdl.engine.protocol.pacing import Pace
from hpcdl.engine.protocol.rounds import RoundServer
from hpcdl.engine.protocol.scheduler import Scheduler
from hpcdl.engine.protocol.scoring import Scoring
from hpcdl.engine.protocol.worker import BatchResult, Tally
from hpcdl.engine.roles import worker_for
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.native.replica import ArrayReplica

SERVER, FAN_OUT = 0, 4
OF_EXCHANGES = Pull | Sum | Summed | Equalise | Update


def steps_in(order):
    leases = order.leases if isinstance(order, Round) else [order] * isinstance(order, Lease)
    return sum(each.count for each in leases)


class Free:
    """What messages cost, in seconds: here, nothing."""

    def serving(self, hub, message):
        """The server or a leader is busy so long with a message."""
        return 0.0

    def exchanging(self, rank, order):
        """A worker is busy so long with its part of an exchange."""
        return 0.0

    def sending(self, sender, receiver):
        """A round's payload is so long on its way, and its sender waits."""
        return 0.0


class Cluster:
    """Each rank takes its messages one at a time, in the order of their arrival.

    `train(rank, step)` takes one step. It gives up on a rank after `silent_seconds`, as the
    server's transport does.
    """

    tick_seconds = 1.0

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
            if self._has_ticked_until(min(arrival, deadline)):
                continue
            if arrival <= deadline:
                self._serve(*heapq.heappop(self._arrivals)[2:])
            else:
                del self._silences[silent]
                how = f"was silent for {self._silent_seconds:g} s"
                self._serve(SERVER, Gone(silent, how, timed_out=True), None)

    @property
    def losses(self):
        return [each for each in self.reports if isinstance(each, Lost)]

    def _has_ticked_until(self, time):
        """Moves the clock on. Returns whether the server has acted before it got there."""
        while self.now < time:
            lap = min(time - self.now, self.tick_seconds)
            self.now = time if lap == time - self.now else self.now + lap
            if actions := self.server.tick(lap):
                self._free_at[SERVER] = max(self._free_at[SERVER], self.now)
                self._perform(SERVER, actions)
                return True
        return False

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
            self._count(payload)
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
                    if isinstance(order, Update):
                        now = self._free_at[hub] = now + self._costs.sending(hub, rank)
                    if answer := self._obey(rank, order, payload, now):
                        self._post(self._free_at[rank], hub, *answer)
                case Broadcast(order, payload):
                    self._broadcast(order, payload, now)
                case _:
                    self.reports.append(action)

    def _broadcast(self, order, payload, now):
        for leader in self.leaders.values():
            leader.handle(order, payload)
        members = sorted(self.server.membership.workers)
        if all(answers := [self._obey(rank, order, payload, now) for rank in members]):
            done = max(self._free_at[rank] for rank in members)
            self._post(done, SERVER, Gathered([answer.reply for answer in answers]))

    def _count(self, payload, through_tree=False):
        copies = min(FAN_OUT, len(self.server.membership.workers)) if through_tree else 1
        self.server.exchanged_bytes += 0 if payload is None else copies * payload.nbytes

    def _obey(self, rank, order, payload, now):
        if rank in self._dead:
            return None
        self.orders.append((rank, order))
        worker = self.workers[rank]
        worker.receive(order, payload)
        for step in worker.steps() if worker.leases else ():
            self._train(rank, step)
        answer = worker.answer()
        began = self._free_at[rank] = max(now, self._free_at[rank])
        if isinstance(order, OF_EXCHANGES):
            if not isinstance(order, Pull) and self._has_died(rank, order):
                return None
            self._free_at[rank] += self._costs.exchanging(rank, order)
            self._pass_on(rank)
        elif order != Snapshot(broadcast=False):
            if self._has_died(rank, order):
                return None
            self._note_work(rank, order, began, self._delay(rank, order))
        if answer and isinstance(answer.reply, Push) and self._timings[rank]:
            return answer._replace(reply=changed(answer.reply, **self._timings[rank].popleft()))
        return answer

    def _pass_on(self, rank):
        sends, self.workers[rank].sends = self.workers[rank].sends, []
        for each in sends:
            if each.rank == SERVER:
                self._post(self._free_at[rank], SERVER, each.order, each.payload)
                continue
            self._free_at[rank] += self._costs.sending(rank, each.rank)
            if answer := self._obey(each.rank, each.order, each.payload, self._free_at[rank]):
                self._post(self._free_at[each.rank], SERVER, *answer)

    def _note_work(self, rank, order, began, seconds):
        if isinstance(order, Start):
            self._timings[rank].clear()
        elif isinstance(order, Lease | Round):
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


class Unconnected:
    """Peers and averager of a worker that takes its steps at once, and so can average nothing."""

    def gather(self, row):
        return row[None]

    def regroup(self):
        pass

    def end_step(self):
        return 1, 1


class ToyLearner:
    """`step(learner, epoch, batch)` changes `state`. A score is the snapshot's first number."""

    def __init__(self, ops, rank, size, statistics, step):
        self.ops, self.rank, self.parameter_size, self._step = ops, rank, size, step
        self.state = ops.zeros((size + statistics,))
        self.trained, self.steps, self.notices, self._unreported = [], [], [], 0

    def replica(self, outbox):
        return ArrayReplica(self.ops, self.state, self.parameter_size)

    def batches(self, lease, step):
        shared = range(lease.start, lease.stop)[lease.part :: lease.parts or 1]
        return [*map(ToyBatch, shared if lease.parts else [step])]

    def train(self, step):
        self.steps.append(step)
        for batch in step.batches:
            self.trained.append((step.epoch, batch.number))
            self._step(self, *self.trained[-1])
            self._unreported += 1

    def averager(self, member):
        return Unconnected()

    def results(self):
        count, self._unreported = self._unreported, 0
        return [BatchResult(1, 0.0, 0.1)] * count

    def load_snapshot(self, state):
        self._snapshot = state.copy()

    def score(self, split, start, stop):
        return Tally(np.array([1, self._snapshot[0]], float) * (stop - start), [])


class Simulation(Cluster):
    """A cluster of toy learners. With `per_node`, they are grouped into nodes.

    It is asynchronous, unless it is `synchronous`, or has a rule for `rounds`, or a way of
    `sharing` steps. An asynchronous node has a leader.
    """

    def __init__(self, plan, workers, step, *, start=(0.0,), statistics=0, epochs=1, tau=1,
                 alpha=0.5, tester=False, sizes=None, patience=0, progress=None,
                 silent_seconds=math.inf, overlap=False, per_node=0, local_exchanges=1,
                 longest_tau=0, wire=Float32Codec, ops=None, outer=None, score_every=0,
                 synchronous=False, rounds=None, sharing=None, clock=None):  # fmt: skip
        ops = ops or ReferenceBackend(np.float64 if wire is Float32Codec else np.float32)
        strategy = Outer(lr=outer[0], momentum=outer[1]) if outer else Elastic(alpha=alpha)
        if synchronous and workers > 1:
            diloco = outer and Rounds(lr=outer[0], momentum=outer[1], is_paced=False)
            strategy = diloco or ElasticRounds(alpha=alpha)
        strategy = Gradients() if sharing else rounds or strategy
        ranks, size = range(1, workers + 1 + tester), len(start) - statistics
        width = per_node or workers
        nodes = [ranks[:workers][at : at + width] for at in range(0, workers, width)]
        has_leaders = per_node and isinstance(strategy, Elastic | Outer)
        node_workers = dict(enumerate(nodes, len(ranks) + 1)) if has_leaders else {}

        def ends(form):
            return form(ops, len(start), size), ops.zeros((len(start),))

        self.learners = {rank: ToyLearner(ops, rank, size, statistics, step) for rank in ranks}
        members = {
            rank: worker_for(strategy, rank, learner, *ends(Float32Codec if node_workers else wire))
            for rank, learner in self.learners.items()
        }
        for each in (each for each in members.values() if isinstance(each, GradientWorker)):
            each.join = lambda ranks: Unconnected()
            each.member.copy_from = lambda source, arrays: None
        leaders = {
            rank: Leader(rank, members, strategy.node(len(members), *ends(wire)), local_exchanges)
            for rank, members in node_workers.items()
        }
        scoring = Scoring(
            sizes or {},
            1024,
            lambda t, _: {"samples": t[0], "score": t[1] / t[0]},
            lambda m: m["score"],
            patience,
            score_every,
        )
        membership = Membership(ranks[:workers], ranks[-1] if tester else None, node_workers)
        centre = strategy.centre(np.array(start), ends(wire)[0], len(membership.members))
        ledger = Ledger(plan, epochs, tau, progress.ledger if progress else None, clock)
        parts = centre, ledger, membership, scoring
        if sharing:
            server = GradientServer(*parts, sharing, max(longest_tau, tau), math.inf)
        elif isinstance(strategy, Rounds):
            nodes = [[SERVER, *nodes[0]], *nodes[1:]]
            server = RoundServer(*parts, nodes, FAN_OUT, Pace(centre.is_paced))
        else:
            scheduler = Scheduler(ledger, membership, overlap, local_exchanges, longest_tau)
            server = AsyncServer(centre, scheduler, scoring)

        def train(rank, step):
            self.learners[rank].train(step)

        super().__init__(server, members, leaders, silent_seconds, train)
        if progress:
            self.server.restore(progress)
