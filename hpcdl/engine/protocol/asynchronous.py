"""The asynchronous modes: each worker pushes in its own time, and is answered with a pull."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from hpcdl.easgd.pushes import AsyncCentre, AsyncMember
from hpcdl.engine.protocol.actions import Action, Answer, Send
from hpcdl.engine.protocol.messages import (
    Awake,
    Failed,
    Incoming,
    Lease,
    Order,
    Pull,
    Push,
    Relayed,
    Reply,
    Revoke,
    Start,
    replies_in,
)
from hpcdl.engine.protocol.scheduler import Scheduler
from hpcdl.engine.protocol.scoring import Scoring
from hpcdl.engine.protocol.server import Server
from hpcdl.engine.protocol.worker import Learner, Trained, Worker
from hpcdl.native.backends.base import HostArray

Poll: TypeAlias = Callable[[], tuple[Order, HostArray | None] | None]  # a pull, if it has come


class AsyncServer(Server):
    centre: AsyncCentre

    def __init__(self, centre: AsyncCentre, scheduler: Scheduler, scoring: Scoring) -> None:
        super().__init__(centre, scheduler.ledger, scheduler.membership, scoring)
        self.scheduler = scheduler
        self._last_pusher: int | None = None

    @property
    def overlaps(self) -> bool:
        return self.scheduler.overlaps

    def _take(
        self, message: Incoming, pushes: list[Push], payload: HostArray | None
    ) -> Iterator[Action]:
        is_absorbed = False
        if isinstance(message, Push | Relayed):
            sender = message.rank
            if pushes and not self.failure:
                assert payload is not None
                if not (is_absorbed := self.centre.absorb_push(payload, sender)):
                    self._diverge(pushes[0], self.ledger.lease_of(pushes[0].rank))
            if isinstance(message, Relayed) and sender not in self.membership.members:
                self.centre.start([sender])  # all its workers were lost, so its centre is stale
                yield Send(sender, Start(), self.centre.state)
            else:
                if not pushes and payload is not None:  # from workers that are lost by now
                    self.centre.skip_push(payload, sender)
                has_pull = is_absorbed and not self.centre.copies
                yield Send(sender, Pull(), payload if has_pull else None)
            if is_absorbed:
                self.centre.members, self._last_pusher = len(self.membership.members), sender
        # Its link to its leader is clear. It must clear the one to the server too.
        woken = (reply.rank for reply in replies_in(message) if isinstance(reply, Awake))
        yield from (Send(rank, Revoke(rank)) for rank in woken)
        if is_absorbed:
            for push in pushes:
                self.ledger.commit(push.rank, push.unused or 0)
                self.scheduler.note(push)
                yield self._count(push)
            self._end_exchange(pushes)

    def _after_loss(self, rank: int, how: str) -> Iterable[Action]:
        """The last member pulls once more, or copying it would erase the lost one's last push."""
        if self.centre.copies and self._last_pusher not in (None, *self.membership.members):
            self.centre.members = 2
        return ()

    def _lease(self, ranks: set[int]) -> Iterable[Action]:
        return self.scheduler.assign(sorted(ranks - self._wanted_for_scoring()))

    def _wanted_for_scoring(self) -> set[int]:
        """A worker that is always given its next lease in advance would never become idle."""
        if self.membership.live_tester or not self.scoring.offered:
            return {self.membership.main} if self._is_announcing else set()
        return set(sorted(self.membership.live_workers)[: self.scoring.pieces])


class AsyncWorker(Worker):
    """A second lease may come before the pull for the first push.

    The later a pull is applied, the more accuracy it costs, so `poll` is asked between steps. The
    second push waits for that pull, or the centre would see the same distance twice.

    Given a way to `send`, it does not wait for a push to leave the GPU either: `answer` returns
    nothing, and the push goes in `send_push`, or between the steps of the next lease.
    """

    member: AsyncMember

    def __init__(self, rank: int, learner: Learner, member: AsyncMember) -> None:
        super().__init__(rank, learner, member)
        self.awaits_pull = False
        self.poll: Poll = lambda: None
        self.send: Callable[[Answer], None] | None = None
        self._trained: Push | Failed | Trained | None = None  # and not yet on its way
        self._leaving: Push | Failed | Trained | None = None  # being copied to the host

    def answer(self) -> Answer | None:
        self.send_push()
        if self.awaits_pull:
            return None
        if self._unsent or not self._trained:
            self._trained = None
            return super().answer()
        self.awaits_pull, self._leaving, self._trained = True, self._trained, None
        self.replica.download()
        return None if self.send else self._take_push()

    @property
    def is_downloading(self) -> bool:
        return self._leaving is not None and not self.replica.is_downloaded()

    def send_push(self) -> None:
        """Sends a push that `answer` has left, once it is on the host."""
        if self._leaving and self.send:
            self.send(self._take_push())

    def _obey(self, order: Order, payload: HostArray | None) -> Reply | None:
        match order:
            case Lease():
                self.leases = [order]
            case Pull():
                self.awaits_pull = False
                if payload is not None:
                    self.member.pull(payload)
            case Start():
                self.awaits_pull = False
        return super()._obey(order, payload)

    def _before_step(self) -> bool:
        if not self.is_downloading:
            self.send_push()
        pull = self.poll() if self.awaits_pull and not self._leaving else None
        if pull:
            self._obey(*pull)
        return pull is not None

    def _end_training(self, trained: Trained) -> None:
        self._trained = trained if self.send else self._report(trained)

    def _take_push(self) -> Answer:
        leaving, self._leaving = self._leaving, None
        reply = self._report(leaving) if isinstance(leaving, Trained) else leaving
        assert reply
        if isinstance(reply, Failed):
            self.awaits_pull = False
            return Answer(reply)
        return Answer(reply, self.member.push())
