"""A round, from its leases to the centre's step.

1. The server sends each worker a `Round` of leases, and the worker reports a `Push`.
2. The server lays a tree over those that have reported, and tells each its place with `Sum`.
3. Their changes go up that tree as `Summed`.
4. Workers on the server's node `Equalise` a share of the matrices each, on their own devices.
5. The centre steps, and the `Update` goes down the tree. Each worker is then `Ready`.

A worker that is late or lost in step 1 is left out. A loss in the later steps ends the job at a
checkpoint, since the others may be blocked in a transfer.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace as changed

from hpcdl.easgd.equalising import Equaliser, Matrix, share_out
from hpcdl.easgd.rounds import RoundCentre, RoundMember
from hpcdl.engine.protocol.actions import Action, Late, Send
from hpcdl.engine.protocol.ledger import Ledger
from hpcdl.engine.protocol.lockstep import LockstepServer
from hpcdl.engine.protocol.loops import Loops
from hpcdl.engine.protocol.membership import Membership
from hpcdl.engine.protocol.messages import (
    Equalise,
    Equalised,
    Failed,
    Incoming,
    Lease,
    Order,
    Push,
    Ready,
    Reply,
    Round,
    Start,
    Sum,
    Summed,
    Update,
    diverged,
)
from hpcdl.engine.protocol.pacing import Pace
from hpcdl.engine.protocol.scoring import Scoring
from hpcdl.engine.protocol.worker import Learner, Trained, Worker
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import HostArray

LEAST_SHARED_FLOPS = 2e8  # for each helper; less is done sooner than it is sent


def tree_over(nodes: Iterable[Sequence[int]], base: int) -> dict[int, list[int]]:
    """Each rank's children, parents first. A payload enters each node once, at its first rank."""
    nodes = sorted(list(node) for node in nodes if node)
    children: dict[int, list[int]] = {}
    for level in [node[0] for node in nodes], *nodes:
        for place, rank in enumerate(level):
            children.setdefault(rank, []).extend(level[base * place + 1 :][:base])
    return children


class RoundServer(LockstepServer):
    centre: RoundCentre

    def __init__(
        self,
        centre: RoundCentre,
        ledger: Ledger,
        membership: Membership,
        scoring: Scoring,
        nodes: Sequence[Sequence[int]],
        base: int,
        pace: Pace,
    ) -> None:
        super().__init__(centre, ledger, membership, scoring)
        self._nodes, self._base, self._pace = nodes, base, pace
        self._equaliser = Equaliser(host_backend())
        self._late: set[int] = set()  # they are still training on a lease that was taken back
        self._tree: dict[int, list[int]] = {}  # while changes are summed, and the step sent back
        self._unsummed: set[int] = set()
        self._helpers: dict[int, slice] = {}

    @property
    def turn(self) -> int:
        return min(self._unsummed or self._helpers or [super().turn])

    def tick(self, seconds: float) -> list[Action]:
        if self._tree or self.failure or not self._pace.is_overdue(seconds):
            return []
        late = [rank for rank in self._awaited() if self._pace.knows(rank)]
        for rank in late:
            self._late.add(rank)
            self.ledger.release(rank)
            del self._round[rank]
        return [*self._sum_if_complete(), *map(Late, late)]

    def _absent(self) -> set[int]:
        return self._late

    def _awaited(self) -> list[int]:
        return [rank for rank, leases in self._round.items() if leases and rank not in self._pushes]

    def _begin_round(self, ranks: list[int]) -> Iterator[Action]:
        self._round = deal_round(self.ledger, self._pace, ranks, self.loops, self.centre.is_paced)
        for rank, leases in self._round.items():
            if leases:
                self.membership.ask(rank)
                yield Send(rank, Round(leases))

    def _take(
        self, message: Incoming, pushes: list[Push], payload: HostArray | None
    ) -> Iterator[Action]:
        match message:
            case Push(rank) if rank in self._late:
                self._late.remove(rank)
                self._stale.add(rank)
                self._pace.note(message)
            case Push(rank):
                self._pushes[rank] = message
                self._pace.note(message)
                yield from self._sum_if_complete()
            case Summed(rank):
                assert payload is not None
                self.centre.add(payload)
                self._unsummed.remove(rank)
                yield from () if self._unsummed else self._equalise()
            case Equalised(rank):
                self.centre.total[self._helpers.pop(rank)] = payload
                yield from () if self._helpers else self._step()
            case Ready() if self._tree and self._round.keys() <= self.membership.idle:
                self._tree, self._round = {}, {}
            case Failed(rank) if self._tree and rank in self._round:
                self.halt(f"rank {rank} failed in the middle of a sum")

    def _after_loss(self, rank: int, how: str) -> Iterator[Action]:
        self._late.discard(rank)
        if self._round.pop(rank, None) is None:
            return
        if self._tree:
            waited = ", or one that it waited for," if self.has_timed_out else ""
            self.halt(f"rank {rank}{waited} {how} in the middle of a sum")
        else:
            self._pushes.pop(rank, None)
            yield from self._sum_if_complete()

    def _sum_if_complete(self) -> Iterator[Action]:
        if not self._awaited():
            self._check_agreement()
        if self.failure or self._awaited():
            return
        if not self._pushes:  # all that had leases are gone
            self._round = {}
            return
        present = {0, *self._round}
        nodes = ([rank for rank in node if rank in present] for node in self._nodes)
        self._tree = tree = tree_over(nodes, self._base)
        self._unsummed = set(tree[0])
        self.centre.begin_sum()
        for rank in [*tree[0], *self._round]:
            self.membership.ask(rank)
        for parent, children in tree.items():
            for rank in children:
                yield Send(rank, Sum(parent, tree[rank], rank == min(self._pushes)))

    def _equalise(self) -> Iterator[Action]:
        """Only workers on this node help, as the whole sum would be slow to cross a network."""
        total, matrices = self.centre.total, self.centre.matrices
        near = [rank for rank in self._nodes[0] if rank in self._round]
        count = min(len(near), int(sum(each.flops for each in matrices) / LEAST_SHARED_FLOPS))
        if not count:
            self._equaliser(total, matrices)
            yield from self._step()
            return
        for rank, share in zip(near, share_out(matrices, count), strict=False):
            first = share[0].start
            self._helpers[rank] = part = slice(first, share[-1].stop)
            self.membership.ask(rank)
            moved = [Matrix(start - first, *sides) for start, *sides in share]
            yield Send(rank, Equalise(moved), total[part])

    def _step(self) -> Iterator[Action]:
        pushes = self._pushes
        if (payload := self.centre.step([each.samples for each in pushes.values()])) is None:
            self._diverge(first := pushes[min(pushes)], self._round[first.rank][-1])
        yield from (Send(rank, Update(), payload) for rank in self._tree[0])
        if payload is None:
            return
        self.relayed_bytes += 2 * payload.nbytes * (len(self._round) - len(self._tree[0]))
        yield from self._commit_pushes()


def deal_round(
    ledger: Ledger, pace: Pace, ranks: list[int], loops: Loops | None, is_paced: bool
) -> dict[int, list[Lease]]:
    """Each worker's leases. At the run's end, some may get none."""
    pace.must_be_even = bool(loops and not loops.follow_progress)
    progress, step = ledger.progress, ledger.clock.leased
    counts = pace.counts(ranks, ledger.tau, min(ledger.unleased, ledger.clock.room))
    dealt = {rank: ledger.leases(rank, count) for rank, count in counts.items()}
    for rank in filter(dealt.get, ranks):
        dealt[rank] = _timed(dealt[rank], float(step), float(ledger.clock.leased - step))
        if is_paced or loops:
            dealt[rank] = _spread(dealt[rank], progress, ledger.progress)
    return dealt


def _spread(leases: list[Lease], first: float, last: float) -> list[Lease]:
    """Every worker's steps cover the round's share of the run, however many it takes."""
    each, spread = (last - first) / sum(lease.count for lease in leases), []
    for lease in leases:
        spread.append(changed(lease, progress=first, progress_per_batch=each))
        first += each * lease.count
    return spread


def _timed(leases: list[Lease], first: float, steps: float) -> list[Lease]:
    """The same for the run's clock. Only a worker of another pace skips or repeats its steps."""
    count, timed = sum(lease.count for lease in leases), []
    each = 1.0 if abs(count - steps) < 1 else steps / count
    for lease in leases:
        timed.append(changed(lease, run_step=first, steps_per_batch=each))
        first += each * lease.count
    return timed


class RoundWorker(Worker):
    member: RoundMember

    def __init__(self, rank: int, learner: Learner, member: RoundMember) -> None:
        super().__init__(rank, learner, member)
        self._place = Sum(0, [], False)
        self._unheard: deque[int] = deque()  # its children in their order, and then its parent
        self._has_share = False

    @property
    def awaited(self) -> int:
        return self._unheard[0] if self._unheard else 0

    def _obey(self, order: Order, payload: HostArray | None) -> Reply | None:
        member = self.member
        match order:
            case Round():
                member.begin_round()
                self.leases = order.leases
            case Sum():
                if not self._has_share:
                    member.begin_sum(has_trained=False)
                if not order.is_first:
                    member.drop_exact()
                self._place, self._unheard = order, deque([*order.children, order.parent])
                self._send_up_if_complete()
            case Summed():
                assert payload is not None
                member.add(payload)
                self._unheard.remove(order.rank)
                self._send_up_if_complete()
            case Equalise():
                assert payload is not None
                self.replica.equalise(payload, order.matrices)
                self.sends.append(Send(0, Equalised(self._rank), payload))
            case Update():
                self.sends += (Send(child, order, payload) for child in self._place.children)
                if payload is not None:
                    member.follow(payload)
                self._unheard, self._has_share = deque(), False
                return Ready(self._rank)
        return super()._obey(order, payload)

    def _start(self, order: Start, state: HostArray | None) -> None:
        self._has_share = False
        super()._start(order, state)

    def _own_centre(self) -> HostArray:
        return self.member.centre()

    def _send_up_if_complete(self) -> None:
        if len(self._unheard) == 1:
            summed = Summed(self._rank)
            self.sends.append(Send(self._place.parent, summed, self.member.packed_total()))

    def _end_training(self, trained: Trained) -> None:
        self._has_share, is_finite = True, self.member.begin_sum(has_trained=True)
        self._unsent = reply = self._report(trained)
        if isinstance(reply, Push) and not is_finite:  # in the sum, it would be nobody's
            self._unsent = diverged(self._rank, trained.last_step, "a weight", reply.rate)
