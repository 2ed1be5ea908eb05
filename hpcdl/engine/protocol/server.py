"""Rank 0, as a state machine: a message goes in, and actions come out.

MPI, the one-process mode and the tests' simulator all drive this same code. The caller performs
the actions in order, before it receives again, because a payload may be the one that came in.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakValueDictionary

from hpcdl.easgd.strategy import Centre
from hpcdl.engine.protocol.actions import (
    Action,
    Broadcast,
    Committed,
    LeaveTree,
    Lost,
    Report,
    Returned,
    Send,
)
from hpcdl.engine.protocol.ledger import LedgerState
from hpcdl.engine.protocol.membership import TREE
from hpcdl.engine.protocol.messages import (
    Awake,
    Failed,
    Gathered,
    Gone,
    Incoming,
    Pull,
    Push,
    Relayed,
    Revoke,
    Round,
    Scored,
    Snapshot,
    Split,
    Start,
    diverged,
    replies_in,
)
from hpcdl.engine.protocol.scheduler import Scheduler
from hpcdl.engine.protocol.scoring import CentreSnapshot, Evaluated, Scoring
from hpcdl.native.backends.base import HostArray


@dataclass(frozen=True)
class Progress:
    """All that a run needs to resume, on any number of ranks."""

    centre: CentreSnapshot
    ledger: LedgerState
    train_seconds: float
    best: Evaluated | None
    scores_without_gain: int
    unscored: list[CentreSnapshot]
    skipped: int = 0
    exchanged_bytes: int = 0
    velocity: HostArray | None = None  # of the centre's optimiser


class Server:
    def __init__(
        self,
        centre: Centre,
        scheduler: Scheduler,
        scoring: Scoring,
        in_rounds: bool = False,
        score_every: int = 0,
        is_large: bool = False,
        may_leave_rounds: bool = True,
    ) -> None:
        """If the model `is_large`, it keeps only the best snapshot and the one being scored."""
        self.centre, self.scheduler, self.scoring = centre, scheduler, scoring
        self.ledger = scheduler.ledger
        self.membership = membership = scheduler.membership
        self._score_every, self._is_large = score_every, is_large
        self._in_rounds = in_rounds
        self._may_leave_rounds, self.has_tree = may_leave_rounds, True
        self._recalled: set[int] = set()  # from a round, and yet to answer
        self._snapshot_on = WeakValueDictionary[int, CentreSnapshot]()
        self._first_lease_time: float | None = None
        self._unscored: list[Split] = [s for s in ("valid", "test") if s in scoring.sizes]
        # Without validation data a tester watches the test data, which then chooses nothing.
        self._watched = (
            self._unscored[:1] if membership.live_tester or "valid" in scoring.sizes else []
        )
        self.skipped = self.exchanges = 0
        self.exchanged_bytes = 0  # its caller counts them
        self.train_seconds = self._earlier_seconds = 0.0
        self.final: CentreSnapshot | None = None
        self.failure: Failed | None = None
        self.interruption: str | None = None  # what asked the run to stop
        self.fault: str | None = None  # why it could not continue with these ranks
        self.has_timed_out = False  # whether that fault is a silence, which may be mere slowness
        self.left_by: int | None = None  # the first rank whose user's loop ended early
        self.done = False

    @property
    def samples(self) -> int:
        return self.ledger.samples

    @property
    def chosen(self) -> CentreSnapshot | None:
        """The best snapshot on the validation data, or else the final one."""
        return self.scoring.best.snapshot if self.scoring.best else self.final

    def progress(self) -> Progress:
        """The run as of the last commit. Work that is out on lease would be done again.

        A large centre is not copied, so write it out before the next message.
        """
        scoring, velocity = self.scoring, self.centre.velocity
        unscored = [each for each in scoring.unfinished() if each is not self.final]
        return Progress(
            self.snapshot(copies=not self._is_large),
            self.ledger.state(),
            self.train_seconds,
            scoring.best,
            scoring.scores_without_gain,
            unscored,
            self.skipped,
            self.exchanged_bytes,
            velocity if velocity is None or self._is_large else velocity.copy(),
        )

    def restore(self, progress: Progress) -> None:
        """Call it before `start`. The ledger must have been made from `progress.ledger`."""
        self.centre.state[...] = progress.centre.state
        self.ledger.samples, self.exchanges = progress.centre.samples, progress.centre.number
        self.train_seconds = self._earlier_seconds = progress.train_seconds
        self.skipped, self.scoring.best = progress.skipped, progress.best
        self.scoring.scores_without_gain = progress.scores_without_gain
        self.exchanged_bytes, velocity = progress.exchanged_bytes, self.centre.velocity
        if velocity is not None and progress.velocity is not None:
            velocity[...] = progress.velocity
        for snapshot in progress.unscored:
            self.scoring.request("valid", snapshot)

    def start(self) -> list[Action]:
        if self._in_rounds:
            self.centre.start_rounds()
        else:
            self.centre.start(self.membership.members)
        self.membership.ask(TREE)
        return [Broadcast(Start(), self.centre.state)]

    def interrupt(self, cause: str) -> None:
        """Leases nothing more, and is done once all that is out has come in."""
        self.interruption, self.done = cause, not self.membership.owed

    def halt(self, fault: str) -> None:
        """Ends the run at once. `progress` still holds every commit."""
        self.fault, self.done = fault, True

    def handle(self, message: Incoming, payload: HostArray | None, now: float) -> list[Action]:
        if isinstance(message, Gone):
            self.has_timed_out = message.timed_out
            return self._give_up_on(message.rank, message.how)
        membership = self.membership
        sender = TREE if isinstance(message, Gathered) else message.rank
        if sender in membership.lost:
            return self._hear_from_lost(sender, message)
        if isinstance(message, Awake):
            return self._restart(sender) if sender in self._recalled else []
        if sender in self._recalled or (sender == TREE and not self.has_tree):
            return []
        replies = [reply for reply in replies_in(message) if reply.rank not in membership.lost]
        for rank in [TREE] if sender == TREE else [reply.rank for reply in replies]:
            membership.heard(rank)
        if self._first_lease_time is None:
            self._first_lease_time = now
        seconds = self._earlier_seconds + now - self._first_lease_time
        failures = (reply for reply in replies if isinstance(reply, Failed))
        self.failure = self.failure or next(failures, None)

        actions: list[Action] = []
        pushes = [reply for reply in replies if isinstance(reply, Push)]
        absorbed = bool(pushes) and not self.failure and self._absorb(pushes, payload, sender)
        if isinstance(message, Relayed) and sender not in membership.members:
            self.centre.start([sender])  # all its workers were lost, so its centre is stale
            actions += [Send(sender, Start(), self.centre.state)]
        elif isinstance(message, Push | Relayed):
            if not pushes and payload is not None:  # a leader's, from workers that are lost by now
                self.centre.skip_push(payload, sender)
            actions += [
                Send(sender, Pull(), payload if absorbed and not self.centre.copies else None)
            ]
        # Its link to its leader is clear. It must clear the one to the server too.
        woken = (reply.rank for reply in replies_in(message) if isinstance(reply, Awake))
        actions += [Send(rank, Revoke(rank)) for rank in woken]
        if absorbed:
            actions += self._commit(pushes, seconds)
        if isinstance(message, Scored):
            result = self.scoring.commit(message)
            actions += [result] if result else []
        actions += self._assign(pushed=(push.rank for push in pushes))
        # Reports go last, so that no worker waits for a log to be written.
        return sorted(actions, key=lambda action: isinstance(action, Report))

    def snapshot(self, copies: bool = True) -> CentreSnapshot:
        state = self.centre.state.copy() if copies else self.centre.state
        epochs = float(self.ledger.epochs_committed)
        return CentreSnapshot(self.exchanges, epochs, self.samples, state)

    def _give_up_on(self, rank: int, how: str) -> list[Action]:
        if rank == TREE:
            return self._without_tree(how) if self.has_tree else []
        if workers := self.membership.node_workers.get(rank):
            return self._lose(workers, f"lost its leader, rank {rank}, which {how}")
        return self._lose([rank], how)

    def _lose(self, ranks: Iterable[int], how: str) -> list[Action]:
        membership = self.membership
        if not (ranks := [rank for rank in ranks if rank not in membership.lost]):
            return []
        # The tree has a fixed place for each worker.
        needs_tree = TREE in membership.owed or self._in_rounds
        for rank in ranks:
            membership.lose(rank)
            self._recalled.discard(rank)
            self.ledger.release(rank)
            self.scoring.release(rank)
        self.centre.members = len(membership.members)
        orders: list[Action] = [
            Send(membership.leader_of[r], Revoke(r)) for r in ranks if r in membership.leader_of
        ]
        if workers := membership.workers.intersection(ranks):
            if not membership.live_workers:
                self.halt(f"rank {min(workers)} {how}")
            elif needs_tree:
                orders += self._without_tree(f"rank {min(workers)} {how}")
        orders += [] if self.done else self._assign()
        return [*([] if self.done else orders), *(Lost(rank, how) for rank in ranks)]

    def _without_tree(self, fault: str) -> list[Action]:
        """Rounds continue as asynchronous exchanges, with each worker that still answers."""
        membership = self.membership
        if not (self._in_rounds and self._may_leave_rounds) or self.interruption or self.failure:
            if TREE in membership.owed or not self.final:
                self.halt(fault)
            return []
        self._in_rounds = self.has_tree = False
        self._recalled = membership.live_workers
        membership.forget(TREE)
        for rank in self._recalled:
            membership.forget(rank)
            membership.ask(rank)
            self.ledger.release(rank)
            self.scoring.release(rank)
        recalls = (Send(rank, Revoke(rank)) for rank in sorted(self._recalled))
        return [LeaveTree(sorted(membership.workers)), *recalls]

    def _hear_from_lost(self, rank: int, message: Incoming) -> list[Action]:
        """Another rank has its leases by now, so its reply is dropped and it starts afresh."""
        membership = self.membership
        has_leader = rank in membership.leader_of
        if isinstance(message, Failed) or (has_leader and not isinstance(message, Awake)):
            return []  # it may have more to say
        membership.lost.remove(rank)
        self.centre.members = len(membership.members)
        if not has_leader:
            return [*self._restart(rank), Returned(rank)]
        self._snapshot_on.pop(rank, None)
        membership.idle.add(rank)  # its leader restarts it, with its next lease
        return [*self._assign(), Returned(rank)]

    def _restart(self, rank: int) -> list[Action]:
        self._recalled.discard(rank)
        self._snapshot_on.pop(rank, None)
        self.membership.forget(rank)
        self.membership.ask(rank)
        self.centre.start({rank} & self.membership.members)
        return [Send(rank, Start(), self.centre.state)]

    def _absorb(self, pushes: list[Push], payload: HostArray | None, sender: int) -> bool:
        assert payload is not None
        centre, first = self.centre, pushes[0]
        if (
            centre.absorb_round(payload, len(pushes))
            if self._in_rounds
            else centre.absorb_push(payload, sender)
        ):
            return True
        last_step = self.ledger.lease_of(first.rank).last_step
        self.failure = diverged(first.rank, last_step, "a weight", first.rate)
        return False

    def _commit(self, pushes: list[Push], seconds: float) -> Iterator[Committed]:
        marks = self._marks()
        self.exchanges += 1
        self.train_seconds = seconds
        for push in pushes:
            self.ledger.commit(push.rank, push.unused or 0)
            self.scheduler.note(push)
            self.ledger.samples += push.samples
            self.skipped += push.skipped
            if push.unused is not None:
                self.left_by = self.left_by or push.rank
            yield Committed(push, float(self.ledger.epochs_committed), self.samples, seconds)
        has_room = not (self._is_large and self.scoring.busy)
        if self._marks() > marks and self._watched and has_room and not self.ledger.finished:
            self.scoring.request(self._watched[0], self.snapshot())

    def _marks(self) -> int:
        """How many times a score has been due."""
        every = self._score_every
        return self.exchanges // every if every else int(self.ledger.epochs_committed)

    def _assign(self, pushed: Iterable[int] = ()) -> Iterator[Action]:
        """Gives out what there is to do: scoring to idle ranks first, then training."""
        membership = self.membership
        if self.failure or self.interruption:
            self.done = not membership.owed
            return
        self.ledger.closed = self.scoring.has_stalled or bool(self.left_by)
        if self.ledger.finished and not self.final:
            self.final = self.snapshot(copies=False)  # it will not move again
        if self.final and not self.scoring.busy:
            yield from self._conclude(self.final)
            return
        trainers = (membership.idle & membership.workers).union(pushed)
        for rank in sorted(membership.idle):
            may_score = membership.live_tester in (None, rank) or self.final
            if may_score and (snapshot := self.scoring.offered):
                yield from self._lease_scoring(rank, snapshot)
                trainers.discard(rank)
        for rank in trainers:  # its next payload may overwrite the snapshot
            self._snapshot_on.pop(rank, None)
        if not self._in_rounds:
            yield from self.scheduler.assign(sorted(trainers - self._wanted_for_scoring()))
        elif membership.workers <= membership.idle and not self.final:
            offers = {rank: self.ledger.lease(rank) for rank in sorted(membership.workers)}
            leases = {rank: lease for rank, lease in offers.items() if lease}
            membership.ask(TREE)
            yield Broadcast(Round(leases), self.centre.round_payload())

    def _wanted_for_scoring(self) -> set[int]:
        """A worker that is always given its next lease in advance would never become idle."""
        if self.membership.live_tester or not self.scoring.offered:
            return set()
        return set(sorted(self.membership.live_workers)[: self.scoring.pieces])

    def _lease_scoring(self, rank: int, snapshot: CentreSnapshot) -> Iterator[Action]:
        if self._snapshot_on.get(rank) is not snapshot:
            self._snapshot_on[rank] = snapshot
            yield Send(rank, Snapshot(broadcast=False), snapshot.state)
        self.membership.ask(rank)
        yield Send(rank, self.scoring.lease(rank))

    def _conclude(self, final: CentreSnapshot) -> Iterator[Action]:
        """Scores the final centre on the validation data, then the best on the test data."""
        membership = self.membership
        if not self._unscored:
            self.done = not membership.owed
        elif membership.live_workers <= membership.idle:
            split = self._unscored.pop(0)
            snapshot = final if split == "valid" else self.chosen or final
            self.scoring.request(split, snapshot)
            if membership.lost or not self.has_tree:  # each is sent the snapshot with its lease
                yield from self._assign()
                return
            self._snapshot_on.update(dict.fromkeys(membership.workers, snapshot))
            membership.ask(TREE)
            yield Broadcast(Snapshot(broadcast=True), snapshot.state)
