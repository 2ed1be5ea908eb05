"""Rank 0, as a state machine: a message goes in, and actions come out.

MPI, the one-process mode and the tests' simulator all drive this same code. The caller performs
the actions in order, before it receives again, because a payload may be the one that came in.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from msgspec.structs import replace as changed

from hpcdl.easgd.strategy import Centre
from hpcdl.engine.protocol.actions import (
    Action,
    Broadcast,
    Committed,
    Lost,
    Report,
    Returned,
    Send,
)
from hpcdl.engine.protocol.ledger import Ledger, LedgerState
from hpcdl.engine.protocol.loops import Loops
from hpcdl.engine.protocol.membership import TREE, Membership
from hpcdl.engine.protocol.messages import (
    Awake,
    Failed,
    Gathered,
    Gone,
    Incoming,
    Lease,
    NodeLeases,
    Noted,
    Push,
    Revoke,
    Round,
    Scored,
    Snapshot,
    Split,
    Start,
    Store,
    Stored,
    diverged,
    replies_in,
)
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


class Server(ABC):
    """Membership, scoring and the run's end. A subclass leases the training, and commits it."""

    def __init__(
        self, centre: Centre, ledger: Ledger, membership: Membership, scoring: Scoring
    ) -> None:
        self.centre, self.ledger, self.membership, self.scoring = (
            centre,
            ledger,
            membership,
            scoring,
        )
        self.loops: Loops | None = None  # if users' own loops do the training
        ledger.share_among(len(membership.workers))
        self._snapshot_on = WeakValueDictionary[int, CentreSnapshot]()
        self._first_lease_time: float | None = None
        self._unscored: list[Split] = [s for s in ("valid", "test") if s in scoring.sizes]
        # Without validation data a tester watches the test data, which then chooses nothing.
        self._watched = (
            self._unscored[:1] if membership.live_tester or "valid" in scoring.sizes else []
        )
        self.skipped = self.exchanges = 0
        self.exchanged_bytes = 0  # its caller counts them
        self.relayed_bytes = 0  # of those, the ones since its start that went between workers
        self.has_unread_messages = False  # between workers, so that MPI cannot end in good order
        self.train_seconds = self._earlier_seconds = self._seconds = 0.0
        self.final: CentreSnapshot | None = None
        self.failure: Failed | None = None
        self.interruption: str | None = None  # what asked the run to stop
        self.fault: str | None = None  # why it could not continue with these ranks
        self.has_timed_out = False  # whether that fault is a silence, which may be mere slowness
        self.left_by: int | None = None  # the first rank whose user's loop ended early
        self.done = False
        # If groups hold the centre: how the folders that they store it in begin their names.
        self.shards = ""
        self._first: CentreSnapshot | None = None  # that such groups start from
        self._stored: set[str] = {""}
        self._unreported: list[Evaluated] = []  # the best, until it is stored

    @abstractmethod
    def _lease(self, ranks: set[int]) -> Iterable[Action]:
        """Gives out training. These workers are free for it."""

    @abstractmethod
    def _take(
        self, message: Incoming, pushes: list[Push], payload: HostArray | None
    ) -> Iterable[Action]:
        """Does what a message means for the exchange. `pushes` are those in it that count."""

    @property
    def overlaps(self) -> bool:
        return False

    @property
    def turn(self) -> int:
        """The rank to hear next, in a run that must repeat."""
        return next(iter(self.membership.owed))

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
            self.snapshot(copies=not scoring.is_large),
            self.ledger.state(),
            self.train_seconds,
            scoring.best,
            scoring.scores_without_gain,
            unscored,
            self.skipped,
            self.exchanged_bytes,
            velocity if velocity is None or scoring.is_large else velocity.copy(),
        )

    def restore(self, progress: Progress) -> None:
        """Call it before `start`. The ledger must have been made from `progress.ledger`."""
        self.ledger.samples, self.exchanges = progress.centre.samples, progress.centre.number
        self.train_seconds = self._earlier_seconds = progress.train_seconds
        self.skipped, self.scoring.best = progress.skipped, progress.best
        self.scoring.scores_without_gain = progress.scores_without_gain
        self.exchanged_bytes, velocity = progress.exchanged_bytes, self.centre.velocity
        if velocity is not None and progress.velocity is not None:
            velocity[...] = progress.velocity
        unscored = progress.unscored
        if self.shards:  # groups can score only the centre
            self._first = progress.centre
            self._stored.add(progress.best.snapshot.shards if progress.best else "")
            unscored = [self.snapshot() for each in unscored if each.samples == self.samples][:1]
        else:
            self.centre.state[...] = progress.centre.state
        for snapshot in unscored:
            self.scoring.request("valid", snapshot)

    def start(self) -> list[Action]:
        self._marked = self._marks()
        self.centre.start(self.membership.members)
        self.membership.ask(TREE)
        first, self._first = self._first or replace(self.snapshot(copies=False), shards=""), None
        return [Broadcast(Start(first.shards), first.state)]

    def interrupt(self, cause: str) -> None:
        """Leases nothing more, and is done once all that is out has come in."""
        self.interruption, self.done = cause, not self.membership.owed

    def halt(self, fault: str) -> None:
        """Ends the run at once. `progress` still holds every commit."""
        self.fault, self.done = fault, True

    def stop_waiting(self) -> list[Action]:
        """After `interrupt`, once the leases that are out have taken too long."""
        self.halt("the leases that were out did not come in")
        return []

    def tick(self, seconds: float) -> list[Action]:
        """So much time has passed."""
        return []

    def handle(self, message: Incoming, payload: HostArray | None, now: float) -> list[Action]:
        if isinstance(message, Gone):
            self.has_timed_out = message.timed_out
            return self._give_up_on(message.rank, message.how)
        membership = self.membership
        sender = TREE if isinstance(message, Gathered) else message.rank
        if sender in membership.lost:
            return self._hear_from_lost(sender, message)
        if isinstance(message, Awake):
            return []
        replies = [reply for reply in replies_in(message) if reply.rank not in membership.lost]
        for rank in [TREE] if sender == TREE else [reply.rank for reply in replies]:
            membership.heard(rank)
        if self._first_lease_time is None:
            self._first_lease_time = now
        self._seconds = self._earlier_seconds + now - self._first_lease_time
        failures = (reply for reply in replies if isinstance(reply, Failed))
        self.failure = self.failure or next(failures, None)

        if self.failure and self.loops and self.loops.has_groups:
            self.done = True  # the rest of that group may be waiting for the rank that failed
            return []

        pushes = [reply for reply in replies if isinstance(reply, Push)]
        actions = list(self._take(message, pushes, payload))
        if isinstance(message, Scored):
            actions += self._commit_score(message)
        if isinstance(message, Stored):
            self._stored.add(self._unstored())
            actions, self._unreported = [*actions, *self._unreported], []
        if isinstance(message, Noted):
            self.scoring.is_stopped |= message.stops
        if self.loops and isinstance(message, Scored | Noted):
            knowing = set() if self.loops.has_groups else {message.rank}
            self.loops.pass_on(message.changes, membership.workers - knowing)
        actions += () if self.done else self._assign(pushed=(push.rank for push in pushes))
        # Reports go last, so that no worker waits for a log to be written.
        return sorted(actions, key=lambda action: isinstance(action, Report))

    def snapshot(self, copies: bool = True) -> CentreSnapshot:
        state = self.centre.state.copy() if copies else self.centre.state
        epochs = float(self.ledger.epochs_committed)
        step, shards = self.ledger.clock.step, self.shards and f"{self.shards}{self.exchanges}"
        return CentreSnapshot(self.exchanges, epochs, self.samples, state, step, shards)

    def _unstored(self) -> str:
        """The folder that the groups owe for the best or the final model, if any."""
        return next((name for name in self.model_shards() if name not in self._stored), "")

    def model_shards(self) -> list[str]:
        """The folders of the best and the final model."""
        models = self.scoring.best and self.scoring.best.snapshot, self.final
        return [each.shards for each in models if each]

    def _commit_score(self, scored: Scored) -> list[Evaluated]:
        result = self.scoring.commit(scored)
        if result and self.loops:
            self.loops.note_validation(result)
        if result and result.is_best and self._unstored():
            self._unreported.append(result)
            return []
        return [result] if result else []

    def _give_up_on(self, rank: int, how: str) -> list[Action]:
        if rank == TREE:
            self.halt(how)
            return []
        if workers := self.membership.node_workers.get(rank):
            return self._lose(workers, f"lost its leader, rank {rank}, which {how}")
        return self._lose([rank], how)

    def _lose(self, ranks: Iterable[int], how: str) -> list[Action]:
        membership = self.membership
        if not (ranks := [rank for rank in ranks if rank not in membership.lost]):
            return []
        for rank in ranks:
            membership.lose(rank)
            self.ledger.release(rank)
            self.scoring.release(rank)
        self.centre.members = len(membership.members)
        orders: list[Action] = [
            Send(membership.leader_of[r], Revoke(r)) for r in ranks if r in membership.leader_of
        ]
        for rank in sorted(membership.workers.intersection(ranks)):
            # A broadcast's tree has a fixed place for each worker.
            is_needed = TREE in membership.owed or (self.loops and self.loops.needs_all)
            if is_needed or not membership.live_workers:
                self.halt(self.fault or f"rank {rank} {how}")
            orders += [] if self.done else self._after_loss(rank, how)
        orders += [] if self.done else self._assign()
        return [*([] if self.done else orders), *(Lost(rank, how) for rank in ranks)]

    def _after_loss(self, rank: int, how: str) -> Iterable[Action]:
        """The worker's own leases have been taken back already."""
        return ()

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
        self._snapshot_on.pop(rank, None)
        self.membership.forget(rank)
        self.membership.ask(rank)
        self.centre.start({rank} & self.membership.members)
        return [Send(rank, Start(), self.centre.state)]

    def _diverge(self, push: Push, lease: Lease) -> None:
        self.failure = diverged(push.rank, lease.last_step, "a weight", push.rate)

    def _count(self, push: Push) -> Committed:
        """Once the ledger has committed its leases."""
        self.train_seconds = self._seconds
        self.ledger.samples += push.samples
        self.skipped += push.skipped
        self.scoring.is_stopped |= push.loop.finishes
        if push.unused is not None and not push.loop.finishes:
            self.left_by = self.left_by or push.rank
        epochs = float(self.ledger.epochs_committed)
        return Committed(push, epochs, self.samples, self._seconds, self.ledger.clock.step)

    def _end_exchange(self, pushes: list[Push], exchanges: int = 1) -> None:
        """Asks for a score of the centre, if one is due."""
        if self.loops:
            self.loops.note_pushes(pushes, self.ledger.clock.step, self.membership.main)
        self.exchanges += exchanges
        before, self._marked = self._marked, self._marks()
        has_room = not (self.scoring.is_large and self.scoring.busy)
        if self._marked > before and self._watched and has_room and not self.ledger.finished:
            self.scoring.request(self._watched[0], self.snapshot())

    def _marks(self) -> int:
        """How many times a score has been due."""
        every, clock = self.scoring.every, self.ledger.clock
        if clock.every:
            return clock.committed // clock.every
        return self.exchanges // every if every else int(self.ledger.epochs_committed)

    def _assign(self, pushed: Iterable[int] = ()) -> Iterator[Action]:
        """Gives out what there is to do: scoring to idle ranks first, then training."""
        membership = self.membership
        if announced := list(self._announce()):
            yield from announced
            pushed = set(pushed) - {membership.main}
        if not (self.failure or self.interruption):
            self.ledger.share_among(len(membership.live_workers))
            self.ledger.closed = self.scoring.has_stalled or bool(self.left_by)
            if self.ledger.finished and not self.final:
                self.final = self.snapshot(copies=False)  # it will not move again
        if (shards := self._unstored()) and not self.failure:  # before the centre moves on
            if membership.main in self._free_ranks():
                membership.ask(membership.main)
                yield Send(membership.main, Store(shards))
            return
        if self.failure or self.interruption:
            self.done = not membership.owed
            return
        if self.final and not self.scoring.busy and not self._is_announcing:
            yield from self._conclude(self.final)
            return
        free = self._free_ranks()
        trainers = (free & membership.workers).union(pushed)
        for rank in sorted(free):
            if (snapshot := self.scoring.offered) and self._may_score(rank):
                yield from self._lease_scoring(rank, snapshot)
                trainers.discard(rank)
        for rank in trainers:  # its next payload may overwrite the snapshot
            self._snapshot_on.pop(rank, None)
        yield from map(self._with_notes, self._lease(trainers))

    @property
    def _is_announcing(self) -> bool:
        return bool(self.loops and self.loops.unannounced)

    def _announce(self) -> Iterator[Action]:
        """Tells the main worker of a validation, for its callback."""
        main = self.membership.main
        if self.loops and self._is_announcing and not self.failure and main in self._free_ranks():
            self.membership.ask(main)
            yield Send(main, self.loops.unannounced.popleft())

    def _may_score(self, rank: int) -> bool:
        tester = self.membership.live_tester
        if self.loops and self.scoring.pieces == 1:  # a `validate` may log, or keep a history
            return rank == (tester or self.membership.main)
        return tester in (None, rank) or bool(self.final)

    def _with_notes(self, action: Action) -> Action:
        """Adds what a user's loop is told with its leases."""
        if not self.loops or not isinstance(action, Send):
            return action
        notes, main = self.loops.notes, self.membership.main

        def noted(rank: int, lease: Lease) -> Lease:
            return changed(lease, main=main, notes=tuple(notes.pop(rank, ())))

        match order := action.order:
            case Lease():
                order = noted(action.rank, order)
            case Round():
                order = changed(order, leases=[noted(action.rank, each) for each in order.leases])
            case NodeLeases():
                order = changed(order, leases=[(r, noted(r, each)) for r, each in order.leases])
        return Send(action.rank, order, action.payload)

    def _free_ranks(self) -> set[int]:
        return self.membership.idle

    def _holds(self, rank: int, snapshot: CentreSnapshot) -> bool:
        """Whether the rank has that state without being sent it."""
        return False

    def _lease_scoring(self, rank: int, snapshot: CentreSnapshot) -> Iterator[Action]:
        if self._snapshot_on.get(rank) is not snapshot:
            self._snapshot_on[rank] = snapshot
            payload = None if self._holds(rank, snapshot) else snapshot.state
            yield Send(rank, Snapshot(broadcast=False), payload)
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
            is_held = any(self._holds(rank, snapshot) for rank in membership.workers)
            if membership.lost or is_held:  # each that needs the snapshot gets it with its lease
                yield from self._assign()
                return
            self._snapshot_on.update(dict.fromkeys(membership.workers, snapshot))
            membership.ask(TREE)
            yield Broadcast(Snapshot(broadcast=True), snapshot.state)
