"""Who trains on which batches. Every batch of every epoch is committed exactly once."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Protocol, Self

from hpcdl.engine.protocol.messages import Lease


class Plan(Protocol):
    def spans(self, epoch: int) -> list[range]:
        """The epoch's batches, in stretches that are best trained by one worker each."""


@dataclass
class _Span:
    epoch: int
    start: int
    stop: int

    @classmethod
    def of(cls, lease: Lease) -> Self:
        return cls(lease.epoch, lease.start, lease.stop)

    def __len__(self) -> int:
        return self.stop - self.start


class LedgerState(NamedTuple):
    """What is left to do, regardless of who was doing it."""

    epochs_opened: int = 0
    uncommitted: tuple[tuple[int, int, int], ...] = ()  # epoch, start and stop, in opened epochs


class Ledger:
    """A worker holds a span and takes `tau` batches of it at a time, so that it alone reads them.

    It also reserves its next span, to read ahead. Once no span is free, a worker with nothing left
    takes over part of another's: no one waits for a slow worker, except for its last leases. A
    worker commits its leases in the order that it got them.
    """

    def __init__(self, plan: Plan, epochs: int, tau: int, state: LedgerState | None = None) -> None:
        self._plan, self._epochs, self.tau = plan, epochs, tau
        state = state or LedgerState()
        self._epoch_batches = [plan.spans(epoch)[-1].stop for epoch in range(state.epochs_opened)]
        self._free = deque(self._joined(_Span(*span) for span in state.uncommitted))
        self._held: dict[int, _Span] = {}
        self._reserved: dict[int, _Span] = {}
        self._leases: dict[int, deque[Lease]] = defaultdict(deque)
        self._steps = sum(self._epoch_batches) - sum(map(len, self._free))
        left = sum(Fraction(len(span), self._epoch_batches[span.epoch]) for span in self._free)
        self.epochs_committed = self.epochs_leased = Fraction(state.epochs_opened) - left
        self.closed = False  # once set, what has not been leased never will be
        self.samples = 0  # that are committed
        self.checkpoints = 0  # for the leases to carry
        # Where an epoch is one span, every worker has all its data, and sharing it costs nothing.
        self._shares_epochs = len(plan.spans(0)) == 1

    @property
    def finished(self) -> bool:
        return self.epochs_committed == (self.epochs_leased if self.closed else self._epochs)

    @property
    def all_leased(self) -> bool:
        return self.closed or self.epochs_leased == self._epochs

    @property
    def unleased(self) -> float:
        """About how many batches are left to lease."""
        batches = self._epoch_batches[-1] if self._epoch_batches else self._plan.spans(0)[-1].stop
        return (self._epochs - float(self.epochs_leased)) * batches

    @property
    def progress(self) -> float:
        """The share of the run that has been leased."""
        return float(self.epochs_leased / self._epochs)

    def state(self) -> LedgerState:
        """Batches that are out on lease count as not done."""
        spans = [*self._free, *self._held.values(), *self._reserved.values()]
        spans += [_Span.of(lease) for leases in self._leases.values() for lease in leases]
        uncommitted = sorted((span.epoch, span.start, span.stop) for span in spans if span)
        return LedgerState(len(self._epoch_batches), tuple(uncommitted))

    def leases(self, worker: int, count: int) -> list[Lease]:
        """As many as it takes to make up `count` batches, if there are so many."""
        leases = []
        while count and (lease := self.lease(worker, count)):
            leases.append(lease)
            count -= lease.count
        return leases

    def lease(self, worker: int, count: int = 0, least: int = 1) -> Lease | None:
        """The worker's next `count` or `tau` batches, or None if all have been leased.

        It is cut short if it would leave some of its span, but fewer than `least` batches.
        """
        count = count or self.tau
        if self.all_leased:
            return None
        if span := self._held.get(worker):
            # Not with the span's first lease, or the first workers would take two spans each.
            if not self._shares_epochs and worker not in self._reserved and (up := self._take()):
                self._reserved[worker] = up
        elif span := self._reserved.pop(worker, None) or self._new_span(count):
            self._held[worker] = span
        else:
            return None
        count = len(span) if len(span) <= count else max(min(count, len(span) - least), 1)
        batches = self._epoch_batches[span.epoch]
        upcoming = self._reserved.get(worker)
        lease = Lease(
            epoch=span.epoch,
            start=span.start,
            stop=span.start + count,
            step=self._steps,
            progress=self.progress,
            progress_per_batch=1 / (batches * self._epochs),
            upcoming=(upcoming.epoch, upcoming.start) if upcoming else None,
            checkpoints=self.checkpoints,
            samples=self.samples,
        )
        span.start += count
        self._steps += count
        self.epochs_leased += Fraction(count, batches)
        self._leases[worker].append(lease)
        return lease

    def lease_of(self, worker: int) -> Lease:
        """The lease that the worker commits next."""
        return self._leases[worker][0]

    def commit(self, worker: int, unused: int = 0) -> None:
        """Commits the worker's oldest lease, except for `unused` batches at its end."""
        lease = self._leases[worker].popleft()
        batches = self._epoch_batches[lease.epoch]
        self.epochs_committed += Fraction(lease.stop - lease.start - unused, batches)
        if unused:
            self._free.appendleft(
                self._unlease(_Span(lease.epoch, lease.stop - unused, lease.stop))
            )

    def commit_all(self, worker: int, unused: int = 0) -> None:
        """The same for all its leases."""
        sizes = [len(_Span.of(lease)) for lease in self._leases[worker]]
        used = sum(sizes) - unused
        for size in sizes:
            self.commit(worker, size - min(used, size))
            used -= min(used, size)

    def release(self, worker: int) -> None:
        """Takes back all that a lost worker had, to be leased before anything else."""
        leased = [self._unlease(_Span.of(lease)) for lease in self._leases.pop(worker, ())]
        unleased = self._held.pop(worker, None), self._reserved.pop(worker, None)
        self._free.extendleft(reversed(self._joined(filter(None, [*leased, *unleased]))))

    def _joined(self, pieces: Iterable[_Span]) -> list[_Span]:
        """Joins neighbours that lie in one span of the plan."""
        spans: list[_Span] = []
        for piece in pieces:
            follows = spans and (spans[-1].epoch, spans[-1].stop) == (piece.epoch, piece.start)
            if follows and all(each.start != piece.start for each in self._plan.spans(piece.epoch)):
                spans[-1].stop = piece.stop
            else:
                spans.append(piece)
        return spans

    def _unlease(self, span: _Span) -> _Span:
        self._steps -= len(span)
        self.epochs_leased -= Fraction(len(span), self._epoch_batches[span.epoch])
        return span

    def _new_span(self, count: int) -> _Span | None:
        if self._shares_epochs:
            return self._take_over(count) or self._take()
        return self._take() or self._take_over(count)

    def _take(self) -> _Span | None:
        epoch = len(self._epoch_batches)
        if not self._free and epoch < self._epochs:
            self._free.extend(_Span(epoch, s.start, s.stop) for s in self._plan.spans(epoch))
            self._epoch_batches.append(sum(map(len, self._free)))
        return self._free.popleft() if self._free else None

    def _take_over(self, count: int) -> _Span | None:
        """Another worker's reserved span, or else the back half of the longest held one."""
        if self._reserved:
            return self._reserved.popitem()[1]
        longest = max(self._held.values(), key=len, default=None)
        if not longest:
            return None
        leases = math.ceil(len(longest) / count)
        taken = _Span(longest.epoch, longest.start + leases // 2 * count, longest.stop)
        longest.stop = taken.start
        return taken
