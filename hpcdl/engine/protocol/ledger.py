"""Who trains on which batches. Every batch of every epoch is committed exactly once."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, Self

from hpcdl.data.plans import Spans
from hpcdl.engine.protocol.clock import Clock, Position
from hpcdl.engine.protocol.messages import Lease

MOST_EPOCHS = 2**31


@dataclass(order=True)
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
    steps: float | None = None  # by the run's clock, which earlier releases did not keep


class Ledger:
    """A worker holds a span and takes `tau` batches of it at a time, so that it alone reads them.

    It also reserves its next span, to read ahead. Once no span is free, a worker with nothing left
    takes over part of another's: no one waits for a slow worker, except for its last leases. A
    worker commits its leases in the order that it got them.

    If it deals `in_order`, no worker holds a span, and each lease starts where the last one ended.
    A `clock` with a budget takes the place of `epochs`.
    """

    def __init__(
        self,
        plan: Spans,
        epochs: int,
        tau: int,
        state: LedgerState | None = None,
        clock: Clock | None = None,
        in_order: bool = False,
    ) -> None:
        self.clock, self._in_order = clock or Clock(), in_order
        self._plan, self._epochs, self.tau = plan, MOST_EPOCHS if self.clock.budget else epochs, tau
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
        self.checkpoint = self.leased_checkpoint = 0  # for leases to carry, and the last one's
        # Where an epoch is one span, every worker has all its data, and sharing it costs nothing.
        self._shares_epochs = len(plan.spans(0)) == 1
        self._saved_steps, self._workers = state.steps, 0

    def share_among(self, workers: int) -> None:
        """Call it before the first lease, and whenever their number may have changed."""
        if workers == self._workers:
            return
        clock = self.clock
        clock.width = clock.fixed_width or workers * clock.per_worker
        if not self._workers:
            saved = self._steps / clock.width if self._saved_steps is None else self._saved_steps
            clock.committed = Fraction(saved).limit_denominator(1 << 20)
            if clock.is_shared:
                clock.committed = Fraction(clock.step)
        self._workers = workers
        left = self._steps_in(map(len, self._uncommitted()))
        left += (self._epochs - len(self._epoch_batches)) * self._epoch_steps()
        clock.total = clock.budget or math.ceil(clock.committed + left)

    def position(self) -> Position:
        clock, spans = self.clock, self._uncommitted()
        epoch, batch = (spans[0].epoch, spans[0].start) if spans else (len(self._epoch_batches), 0)
        left = self._steps_in(len(span) for span in spans if span.epoch == epoch)
        whole = clock.budget or math.ceil(self._epochs * self._epoch_steps())
        left = left or self._epoch_steps()
        return Position(epoch, batch, int(clock.committed), clock.total, math.ceil(left), whole)

    @property
    def finished(self) -> bool:
        return self.all_leased and self.epochs_committed == self.epochs_leased

    @property
    def is_complete(self) -> bool:
        """Whether the whole budget has been trained."""
        budget = self.clock.budget
        return self.clock.committed >= budget if budget else self.epochs_committed == self._epochs

    @property
    def all_leased(self) -> bool:
        return self.closed or self.epochs_leased == self._epochs or self.clock.room <= 0

    @property
    def unleased(self) -> float:
        """About how many batches are left to lease."""
        if budget := self.clock.budget:
            return float((budget - self.clock.leased) * self.clock.width)
        batches = self._epoch_batches[-1] if self._epoch_batches else self._plan.spans(0)[-1].stop
        return (self._epochs - float(self.epochs_leased)) * batches

    @property
    def progress(self) -> float:
        """The share of the run that has been leased."""
        budget = self.clock.budget
        return float(self.clock.leased / budget if budget else self.epochs_leased / self._epochs)

    def state(self) -> LedgerState:
        """Batches that are out on lease count as not done."""
        spans = tuple((span.epoch, span.start, span.stop) for span in self._uncommitted())
        return LedgerState(len(self._epoch_batches), spans, float(self.clock.committed))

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
        if self.all_leased:
            return None
        clock = self.clock
        count = int(min(count or self.tau, clock.room))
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
        run_batches = clock.budget * clock.width if clock.budget else batches * self._epochs
        lease = Lease(
            epoch=span.epoch,
            start=span.start,
            stop=span.start + count,
            step=self._steps,
            progress=self.progress,
            progress_per_batch=1 / run_batches,
            upcoming=(upcoming.epoch, upcoming.start) if upcoming else None,
            checkpoint=self.checkpoint,
            run_step=float(clock.leased),
            run_steps=clock.total,
        )
        span.start += count
        if self._in_order and self._held.pop(worker):
            self._free.appendleft(span)
        self.leased_checkpoint = self.checkpoint
        clock.batches_out += count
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
        self.clock.commit(lease.stop - lease.start - unused, unused)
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
        self.clock.commit(0, sum(map(len, leased)))
        if self._in_order:
            self._free = deque(self._joined(sorted(self._free)))

    def _uncommitted(self) -> list[_Span]:
        spans = [*self._free, *self._held.values(), *self._reserved.values()]
        spans += [_Span.of(lease) for leases in self._leases.values() for lease in leases]
        return self._joined(sorted(replace(span) for span in spans if span))

    def _steps_in(self, spans: Iterable[int]) -> Fraction:
        """Of spans of these lengths. A shared step never reaches across two."""
        steps = (Fraction(batches, self.clock.width) for batches in spans)
        return Fraction(sum(map(math.ceil, steps) if self.clock.is_shared else steps))

    def _epoch_steps(self) -> Fraction:
        return self._steps_in(map(len, self._plan.spans(0)))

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
        if self._in_order:
            return self._take()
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
