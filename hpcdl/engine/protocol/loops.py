"""What the server does for a user's own loop, beyond leasing it batches."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from hpcdl.engine.protocol.messages import Changes, Failed, Means, Note, Push, Validated
from hpcdl.engine.protocol.scoring import Evaluated, Total
from hpcdl.errors import UserError

RATE_TOLERANCE = 1e-6


class Loops:
    """Keeps the workers' loops informed, and checks that they agree.

    Args:
        needs_all: Whether the run must restart from a checkpoint when it loses a worker.
        has_groups: Whether each worker is a group of ranks.
    """

    def __init__(self, needs_all: bool = False, has_groups: bool = False) -> None:
        self.needs_all, self.has_groups = needs_all, has_groups
        self.unannounced: deque[Validated] = deque()  # to the main worker
        self.notes: defaultdict[int, list[Note]] = defaultdict(list)  # for each one's next lease
        self.follow_progress = False  # so that workers may take unequal steps
        self.keep_state = False  # beyond their optimisers
        self.have_stepped = False  # an optimiser, on gradients

    def note_pushes(self, pushes: Sequence[Push], step: int, main: int) -> None:
        """Of one exchange, once it is committed."""
        total = Total()
        for push in pushes:
            total.add_push(push)
        if means := total.metrics(lambda *_: {}):
            self.notes[main].append(Means(step, means))
        self.follow_progress = all(push.loop.follows_progress for push in pushes)
        self.keep_state |= any(push.loop.keeps_state for push in pushes)
        self.have_stepped |= any(push.loop.has_stepped for push in pushes)

    def note_validation(self, result: Evaluated) -> None:
        snapshot = result.snapshot
        self.unannounced.append(
            Validated(snapshot.steps, snapshot.epochs, result.metrics, result.is_best)
        )

    def pass_on(self, changes: bytes, ranks: Iterable[int]) -> None:
        for rank in ranks if changes else ():
            self.notes[rank].append(Changes(changes))


def disagreement(pushes: Iterable[Push]) -> Failed | None:
    """Compares the workers that have ended their leases at the same step of the same epoch."""
    firsts: dict[tuple[int, int], Push] = {}
    for push in pushes:
        if not push.loop.place:
            continue
        first = firsts.setdefault(push.loop.place, push)
        ours, theirs = push.loop.facts, first.loop.facts
        for name in ours | theirs:
            one, other = (facts.get(name, "unchanged") for facts in (theirs, ours))
            if not _are_equal(one, other):
                text = (
                    f"at step {push.loop.place[1]}, {name} is {one} on rank {first.rank}, but "
                    f"{other} on rank {push.rank}. All workers must change it alike: by "
                    "run.step or run.epoch, or in `validate` or `callback` if it is a rate."
                )
                return Failed(0, text, UserError.exit_status)
    return None


def _are_equal(one: str | float, other: str | float) -> bool:
    if isinstance(one, str) or isinstance(other, str):
        return one == other
    return math.isclose(one, other, rel_tol=RATE_TOLERANCE)
