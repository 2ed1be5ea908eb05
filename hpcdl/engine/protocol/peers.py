"""The server of workers that exchange among themselves, in collectives.

If one is lost, the others are called out of their collective. They go back to the centre, and take
the round again without it.
"""

from collections.abc import Iterable, Iterator

from hpcdl.easgd.strategy import Centre
from hpcdl.engine.protocol.actions import Action, Send
from hpcdl.engine.protocol.ledger import Ledger
from hpcdl.engine.protocol.lockstep import LockstepServer
from hpcdl.engine.protocol.membership import Membership
from hpcdl.engine.protocol.messages import Awake, Gone, Incoming, Push, Revoke, Waiting
from hpcdl.engine.protocol.scoring import Scoring
from hpcdl.native.backends.base import HostArray

EVERYONE = 0  # holds the leases that all workers share


class PeerServer(LockstepServer):
    def __init__(
        self, centre: Centre, ledger: Ledger, membership: Membership, scoring: Scoring
    ) -> None:
        super().__init__(centre, ledger, membership, scoring)
        self._peers: list[int] = []  # of the last round
        self._are_joined = False  # by a communicator that still works
        self._recalled: set[int] = set()  # and yet to answer

    def handle(self, message: Incoming, payload: HostArray | None, now: float) -> list[Action]:
        rank = getattr(message, "rank", None)
        if isinstance(message, Waiting):  # the transport has noted that it lives
            return []
        if rank not in self._recalled or isinstance(message, Gone):
            return super().handle(message, payload, now)
        if not isinstance(message, Awake):
            return []
        self._recalled.remove(rank)
        is_lost = rank in self.membership.lost
        return super().handle(message, None, now) if is_lost else self._restart(message.rank)

    def _join(self, ranks: list[int]) -> list[int]:
        """Notes a round's workers. Returns them if they need a new communicator."""
        is_new = ranks != self._peers or not self._are_joined
        self._peers, self._are_joined = ranks, True
        return ranks if is_new else []

    def _completes_round(self, push: Push) -> bool:
        """Whether this was the last of the round's pushes, and they may be committed."""
        self._pushes[push.rank] = push
        if self._pushes.keys() != self._round.keys():
            return False
        self._check_agreement()
        self.relayed_bytes += sum(each.sent_bytes for each in self._pushes.values())
        return not self.failure

    def stop_waiting(self) -> list[Action]:
        """Groups are the only ones to have the centre, so they are called back to save it."""
        return [*self._recall()] if self.shards else super().stop_waiting()

    def _after_loss(self, rank: int, how: str) -> Iterable[Action]:
        return self._recall(lost=rank) if rank in self._round else ()

    def _recall(self, lost: int = 0) -> Iterator[Action]:
        if not self._round:
            return
        ranks, self._round, self._are_joined = list(self._round), {}, False
        self._peers = [each for each in ranks if each != lost]
        self.has_unread_messages = True
        self.ledger.release(EVERYONE)
        self.ledger.clock.commit_shared(0)
        for each in ranks:  # also the lost one, which may wake up inside a collective
            self.ledger.release(each)
            yield Send(each, Revoke(each))
            self._recalled.add(each)
            if each != lost:
                self.membership.forget(each)
                self.membership.ask(each)
