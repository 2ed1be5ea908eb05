"""Averaged gradients, from the leases to the commit.

1. The server sends each worker a `Round` with one lease for each step, for about two seconds.
2. The workers take those steps together, and each reports a `Push`.
3. The server asks the first of them for its weights with `Sum`, unless they are groups and so hold
   the centre themselves. It then commits the steps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace as changed

from hpcdl.easgd.gradients import Averager, GradientMember, StepEnd
from hpcdl.easgd.peers import Peers
from hpcdl.easgd.strategy import Centre
from hpcdl.engine.protocol.actions import Action, Send
from hpcdl.engine.protocol.ledger import Ledger
from hpcdl.engine.protocol.membership import Membership
from hpcdl.engine.protocol.messages import (
    Incoming,
    Lease,
    Order,
    Push,
    Reply,
    Round,
    Sum,
    Summed,
)
from hpcdl.engine.protocol.peers import EVERYONE, PeerServer
from hpcdl.engine.protocol.scoring import Scoring
from hpcdl.engine.protocol.worker import Learner, Trained, Worker
from hpcdl.errors import HpcdlError
from hpcdl.native.backends.base import HostArray

LEASE_SECONDS = 2.0
MOST_COMMIT_SHARE = 0.03  # of the time, for fetching the weights
MOST_GROWTH = 8  # of a lease, from one to the next


class Sharing(NamedTuple):
    """How a step's batches are dealt out."""

    batches: int | None  # of the ledger in a step; None is one for each worker
    apart: bool = False  # each worker walks a span of its own, and reads only that
    least_batches: Callable[[int], int] = lambda workers: 1  # in a span's last step
    per_worker: int = 1  # batches in a step, if each rank of a group gets one of its own


class GradientServer(PeerServer):
    def __init__(
        self,
        centre: Centre,
        ledger: Ledger,
        membership: Membership,
        scoring: Scoring,
        sharing: Sharing,
        longest_tau: int,
        longest_seconds: float,
    ) -> None:
        ledger.clock.is_shared, ledger.clock.fixed_width = True, sharing.batches
        ledger.clock.per_worker = sharing.per_worker
        super().__init__(centre, ledger, membership, scoring)
        self._sharing, self._longest_seconds = sharing, longest_seconds
        self._shortest_tau, self._longest_tau = ledger.tau, longest_tau
        self._steps: list[dict[int, Lease]] = []  # of this round, each by its holder in the ledger
        self._began = self._trained_at = 0.0

    def _begin_round(self, ranks: list[int]) -> Iterator[Action]:
        ledger, every = self.ledger, self.scoring.every
        count = min(ledger.tau, every - self.exchanges % every) if every else ledger.tau
        count = math.ceil(min(count, ledger.clock.room / ledger.clock.width))
        self._round, self._steps, self._began = {rank: [] for rank in ranks}, [], self._seconds
        epoch = int(ledger.epochs_leased)  # at whose end a validation is due
        while (
            len(self._steps) < count and not ledger.all_leased and ledger.epochs_leased < epoch + 1
        ):
            self._lease_step(ranks)
        earlier, peers, source = self._peers, self._join(ranks), None
        if peers and (earlier or self.exchanges):  # their optimisers may differ by now
            source = next((n for n, rank in enumerate(ranks) if rank in earlier), 0)
        for rank, leases in self._round.items():
            self.membership.ask(rank)
            yield Send(rank, Round(leases, peers, source))

    def _lease_step(self, ranks: list[int]) -> None:
        ledger, sharing, before = self.ledger, self._sharing, self.ledger.progress
        if sharing.apart:
            held = {rank: lease for rank in ranks if (lease := ledger.lease(rank, 1))}
            other = next(iter(held.values()))
            parts = [(held[rank], 0, 1) if rank in held else (other, 1, 1) for rank in ranks]
        else:
            count = sharing.batches or len(ranks) * sharing.per_worker
            shared = ledger.lease(EVERYONE, count, sharing.least_batches(len(ranks)))
            assert shared
            held, parts = {EVERYONE: shared}, [(shared, n, len(ranks)) for n in range(len(ranks))]
        self._steps.append(held)
        ledger.clock.shared_steps_out += 1
        pace = {"progress": before, "progress_per_batch": ledger.progress - before}
        for rank, (lease, part, count) in zip(ranks, parts, strict=True):
            self._round[rank].append(changed(lease, part=part, parts=count, **pace))

    def _take(
        self, message: Incoming, pushes: list[Push], payload: HostArray | None
    ) -> Iterator[Action]:
        if isinstance(message, Push) and self._completes_round(message):
            self._trained_at, first = self._seconds, min(self._round)
            if self.shards:
                yield from self._commit()
                self._round = {}
            else:
                self.membership.ask(first)
                yield Send(first, Sum(0, [], True))
        elif isinstance(message, Summed):
            assert payload is not None
            if self.centre.replace(payload):
                yield from self._commit()
            else:
                self._diverge(self._pushes[message.rank], self._round[message.rank][-1])
            self._round = {}

    def _commit(self) -> Iterator[Action]:
        ledger, before = self.ledger, self._totals()
        taken = len(self._steps) - max(push.unused or 0 for push in self._pushes.values())
        for holder in EVERYONE, *self._round:
            unused = (step[holder] for step in self._steps[taken:] if holder in step)
            ledger.commit_all(holder, sum(each.stop - each.start for each in unused))
        ledger.clock.commit_shared(taken)
        yield from self._counted(before)
        self._end_exchange([*self._pushes.values()], taken)
        training, fetching = self._trained_at - self._began, self._seconds - self._trained_at
        seconds = min(max(LEASE_SECONDS, fetching / MOST_COMMIT_SHARE), self._longest_seconds)
        tau = min(int(seconds * len(self._steps) / max(training, 1e-9)), MOST_GROWTH * ledger.tau)
        ledger.tau = max(min(tau, self._longest_tau), self._shortest_tau)


class GradientWorker(Worker):
    member: GradientMember

    def __init__(self, rank: int, learner: Learner, member: GradientMember) -> None:
        super().__init__(rank, learner, member)
        self.join: Callable[[Sequence[int]], Peers] | None = None  # for the transport to set
        self._averager: Averager | None = None
        self._has_failed = False  # anywhere, so that not all peers would answer a collective

    def leave(self) -> None:
        with self._reporting_errors():
            steps = max(self._steps_begun, 1)
            steps -= not self._end_step(leaves=True).is_taken
            self._end_leases(unused=len(self.leases) - steps)

    def fail(self, error: HpcdlError) -> None:
        if self.leases and self._averager and not self._has_failed:
            self.member.end_step(self._averager, fails=True)
        super().fail(error)

    def _obey(self, order: Order, payload: HostArray | None) -> Reply | None:
        match order:
            case Round():
                if order.peers:  # this fails if one of them dies, and then nothing is trained
                    self._regroup(order.peers, order.source)
                self.leases = order.leases
            case Sum():
                self.sends.append(Send(0, Summed(self._rank), self.member.centre()))
        return super()._obey(order, payload)

    def _own_centre(self) -> HostArray:
        return self.member.centre()

    def _regroup(self, ranks: list[int], source: int | None) -> None:
        assert self.join
        self.member.join(self.join(ranks))
        self._averager = self._averager or self._learner.averager(self.member)
        self._averager.regroup()
        if source is not None:
            self._copy_optimizer(source)

    def _note_batches(self, samples: int) -> None:
        self.member.samples = samples

    def _after_step(self) -> bool:
        return self._end_step().is_last

    def _end_step(self, leaves: bool = False) -> StepEnd:
        assert self._averager
        end = self.member.end_step(self._averager, leaves)
        self._has_failed = end.has_failed
        if end.is_last and not end.is_taken and self._steps_begun:
            self._learner.cut_step_short()
        if end.source is not None:
            self._copy_optimizer(end.source)
            if copy := self._copy_from(end.source, lambda: {"state": self.member.centre()}):
                self.replica.load(copy["state"])
        return end

    def _copy_optimizer(self, source: int) -> None:
        if copy := self._copy_from(source, lambda: dict(self._learner.private_state())):
            self._learner.restore_private_state(copy)

    def _copy_from(
        self, source: int, own_arrays: Callable[[], dict[str, HostArray]]
    ) -> dict[str, HostArray] | None:
        copy = self.member.copy_from(source, own_arrays)
        return None if self.member.any_in_group(copy is None) else copy

    def _end_leases(self, unused: int | None) -> None:
        assert self._averager
        if not self._has_failed:
            state = self.member.centre()  # which may fail, and so comes before a last roll call
            if not self.member.end_step(self._averager).has_failed:
                self.member.agree(state)
        super()._end_leases(unused)

    def _end_training(self, trained: Trained) -> None:
        self._unsent = reply = self._report(trained)
        if isinstance(reply, Push):
            self._unsent = changed(reply, sent_bytes=self.member.take_sent_bytes())
