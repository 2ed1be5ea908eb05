"""Workers that are groups of ranks.

Every rank of a group gets the same orders, and runs the same state machine on its own shard. The
server hears one reply, which transport/groups.py merges from theirs. Whatever one rank decides
alone is first shared, since its group would wait for it in PyTorch's next collective.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from msgspec.structs import replace as changed

from hpcdl.easgd.held import HeldGradients, HeldRounds, Holder
from hpcdl.easgd.peers import Peers
from hpcdl.easgd.strategy import Centre, Member
from hpcdl.engine.protocol.actions import Action, Send
from hpcdl.engine.protocol.asynchronous import AsyncWorker
from hpcdl.engine.protocol.gradients import GradientWorker
from hpcdl.engine.protocol.ledger import Ledger
from hpcdl.engine.protocol.membership import Membership
from hpcdl.engine.protocol.messages import (
    Incoming,
    Order,
    Push,
    Reply,
    Revoke,
    Round,
    Start,
    Store,
    Stored,
    Sum,
    Summed,
    diverged,
)
from hpcdl.engine.protocol.pacing import Pace
from hpcdl.engine.protocol.peers import PeerServer
from hpcdl.engine.protocol.rounds import deal_round
from hpcdl.engine.protocol.scoring import Scoring
from hpcdl.engine.protocol.worker import Learner, Trained, Worker
from hpcdl.errors import HpcdlError
from hpcdl.native.backends.base import HostArray

MOST_EXCHANGE_SHARE = 0.15  # of the time that a round trains


class GroupLearner(Learner, Protocol):
    """All ranks of the group call each of these together."""

    def total(self, count: int) -> int:
        """The sum over the group's ranks."""

    def equalise(self, change: HostArray) -> None:
        """Does so in place to whole matrices, of which `change` has this rank's rows."""

    def store_frozen(self) -> None:
        """Writes the run's file of frozen parameters, if this group is the one to."""

    def load_centre(self, name: str, holder: Holder) -> None:
        """Starts it from that folder of shards."""

    def store_centre(self, name: str, holder: Holder) -> None:
        """Returns once that folder of shards is on the disk."""

    def begin_checkpoint(
        self, number: int, is_main: bool, holder: Holder | None, is_last: bool
    ) -> None:
        """Writes the group's state in the background, from a copy unless it `is_last`."""

    def finish_checkpoint(self) -> None: ...


class GroupRoundServer(PeerServer):
    """No group is ever late, as each must take every outer step.

    Rounds grow towards `longest_tau` while the exchanges take more than their share of the time.
    """

    def __init__(
        self,
        centre: Centre,
        ledger: Ledger,
        membership: Membership,
        scoring: Scoring,
        pace: Pace,
        longest_tau: int,
    ) -> None:
        super().__init__(centre, ledger, membership, scoring)
        self._pace, self._taus = pace, (ledger.tau, longest_tau)
        self._began, self._exchange_seconds = 0.0, math.inf

    def _begin_round(self, ranks: list[int]) -> Iterator[Action]:
        self._round = deal_round(self.ledger, self._pace, ranks, self.loops, is_paced=True)
        peers, self._began = self._join(ranks), self._seconds
        for rank, leases in self._round.items():
            self.membership.ask(rank)
            yield Send(rank, Round(leases, peers))

    def _take(
        self, message: Incoming, pushes: list[Push], payload: HostArray | None
    ) -> Iterator[Action]:
        if not isinstance(message, Push):
            return
        if self._round[message.rank]:
            self._pace.note(message)
        if self._completes_round(message):
            self._pushes = {rank: push for rank, push in self._pushes.items() if self._round[rank]}
            self._round = {}
            self._fit_tau()
            yield from self._commit_pushes()

    def _fit_tau(self) -> None:
        """The quickest exchange counts, as others also wait for a checkpoint or a slow group."""
        training = max(each.compute_seconds + each.data_seconds for each in self._pushes.values())
        self._exchange_seconds = min(self._exchange_seconds, self._seconds - self._began - training)
        step_seconds, (shortest, longest) = max(training, 1e-9) / self.ledger.tau, self._taus
        wanted = math.ceil(self._exchange_seconds / (MOST_EXCHANGE_SHARE * step_seconds))
        self.ledger.tau = min(max(wanted, shortest), longest)


class InGroup(Worker):
    def __init__(self, rank: int, learner: GroupLearner, member: Member) -> None:
        super().__init__(rank, learner, member)
        self.learner = learner
        member.any_in_group = lambda is_true: bool(learner.total(is_true))

    def save(self, checkpoint: int, is_main: bool, is_last: bool) -> None:
        self.learner.begin_checkpoint(checkpoint, is_main, None, is_last)

    def final_state(self) -> HostArray:
        return self.replica.inbox

    def fail(self, error: HpcdlError) -> None:
        """The rest of the group may be anywhere, so it waits for nobody."""
        Worker.fail(self, error)

    def _start(self, order: Start, state: HostArray | None) -> None:
        self.learner.store_frozen()
        super()._start(order, state)

    def _after_step(self) -> bool:
        return self.member.any_in_group(super()._after_step())

    def _end_leases(self, unused: int | None) -> None:
        if unused is not None:  # its loop has been left, and those of the others may not be
            self.member.any_in_group(True)
        super()._end_leases(unused)


class GroupAsyncWorker(InGroup, AsyncWorker):
    def _obey(self, order: Order, payload: HostArray | None) -> Reply | None:
        if isinstance(order, Sum):  # the server has no weights of its own to start from
            self.replica.download()
            self.sends.append(Send(0, Summed(self._rank), self.replica.downloaded()))
        return super()._obey(order, payload)


class _Holding(InGroup):
    """Any order but `Revoke` means that the server has committed the last round."""

    member: Holder
    _has_started = False

    def save(self, checkpoint: int, is_main: bool, is_last: bool) -> None:
        self.member.commit()
        self.learner.begin_checkpoint(checkpoint, is_main, self.member, is_last)

    def final_state(self) -> HostArray:
        self.member.commit()
        return self.member.held

    def _obey(self, order: Order, payload: HostArray | None) -> Reply | None:
        self.member.has_result &= not isinstance(order, Revoke)
        self.member.commit()
        if isinstance(order, Store):
            self.learner.store_centre(order.shards, self.member)
            return Stored(self._rank)
        return super()._obey(order, payload)

    def _start(self, order: Start, state: HostArray | None) -> None:
        if order.shards:
            self.learner.load_centre(order.shards, self.member)
        if order.shards or self._has_started:
            state = self.member.held
        elif state is None:
            self.replica.download()
            state = self.replica.downloaded()
        self._has_started = True
        super()._start(order, state)

    def _own_centre(self) -> HostArray:
        return self.member.held

    def _note_result(self) -> None:
        """A rank whose peers have left has no result, and says nothing until it is recalled."""
        self.member.has_result = True
        if self.member.is_alone:
            self._unsent = None


class GroupGradientWorker(_Holding, GradientWorker):
    member: HeldGradients

    def _regroup(self, ranks: list[int], source: int | None) -> None:
        super()._regroup(ranks, source if len(ranks) > 1 else None)
        self.member.follow_first()

    def _end_training(self, trained: Trained) -> None:
        super()._end_training(trained)
        if isinstance(reply := self._unsent, Push) and not self.member.is_finite():
            self._unsent = diverged(self._rank, trained.last_step, "a weight", reply.rate)
        self._note_result()


class GroupRoundWorker(_Holding):
    member: HeldRounds
    join: Callable[[Sequence[int]], Peers]  # for the transport to set

    def _obey(self, order: Order, payload: HostArray | None) -> Reply | None:
        reply = super()._obey(order, payload)
        if isinstance(order, Round):
            if order.peers:
                self.member.join(self.join(order.peers))
                self.member.follow_first()
            self.member.begin_round()
            self.leases = order.leases
            if not order.leases:  # at the run's end there may be too few batches for all
                self._end_round(Push(self._rank, 0, None, math.nan), None)
        return reply

    def _after_step(self) -> bool:
        self.member.is_alone |= self.member.peers.is_called_off()
        return self.member.any_in_group(self.member.is_alone)

    def _end_training(self, trained: Trained) -> None:
        self._unsent = reply = self._report(trained)
        if isinstance(reply, Push) and not self._end_round(
            reply, self.learner.total(reply.samples)
        ):
            self._unsent = diverged(self._rank, trained.last_step, "a weight", reply.rate)

    def _end_round(self, push: Push, samples: int | None) -> bool:
        is_finite = self.member.end_round(samples, self.learner.equalise)
        self._unsent = changed(push, sent_bytes=self.member.take_sent_bytes())
        self._note_result()
        return is_finite
