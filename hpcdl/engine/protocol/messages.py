"""What server, leaders and workers say to each other.

A message may come with a payload, a vector laid out like the network's state, which is valid until
the next message. An order that came down the tree is answered up it.
"""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from hpcdl.easgd.equalising import Matrix
from hpcdl.errors import Finished, HpcdlError, Interrupted, UserError

Split = Literal["valid", "test"]
Examples: TypeAlias = list[tuple[str, str]]  # truths beside predictions
Sums: TypeAlias = dict[str, tuple[float, float]]  # a user's metrics: each one's total, and weight


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Ready(Message, frozen=True):
    rank: int


class LoopReport(Message, frozen=True):
    """What a user's loop has done in a lease, beside training."""

    place: tuple[int, int] | None = None  # the epoch and step at which it had these facts
    facts: dict[str, str | float] = {}  # that must be equal on all workers
    follows_progress: bool = False  # it sets its rate from the run's progress, not by a count
    has_stepped: bool = False  # an optimiser, on gradients
    keeps_state: bool = False  # beyond its optimisers
    finishes: bool = False  # it has been left because training is over, so no resume follows


class Push(Message, frozen=True):
    """Reports the rank's oldest lease, or its `Round`. Payload, for a lease: its state."""

    rank: int
    samples: int
    loss: float | None  # the mean over those samples; a user's loop need not log it
    rate: float  # of the last step
    compute_seconds: float = 0.0
    data_seconds: float = 0.0
    distance: float | None = None  # from the centre, when last measured
    idle_seconds: float = 0.0  # between its last work and this lease
    gpu_seconds: float = 0.0  # that the card itself computed
    notices: tuple[str, ...] = ()  # from its back end, since its last reply
    sent_bytes: int = 0  # to and from its peers
    # The rest comes only from a user's loop.
    logged: dict[str, float] = {}  # means
    skipped: int = 0  # samples whose batches it skipped
    unused: int | None = None  # if the loop was left early: the steps at the lease's end
    loop: LoopReport = LoopReport()


class Scored(Message, frozen=True):
    rank: int
    tally: bytes  # float64
    examples: Examples
    seconds: float = 0.0
    notices: tuple[str, ...] = ()
    sums: Sums = {}
    ranking: bytes = b""  # int64
    changes: bytes = b""  # that a user's `validate` has made, for the other workers


class Noted(Message, frozen=True):
    """Answers `Validated`."""

    rank: int
    stops: bool = False
    changes: bytes = b""  # that the callback has made


class Failed(Message, frozen=True):
    """The rank could not do its work, and knows why."""

    rank: int
    text: str
    exit_status: int = HpcdlError.exit_status
    blames_settings: bool = False
    is_crash: bool = False

    @classmethod
    def of(cls, error: HpcdlError, rank: int = 0, prefix: str = "") -> "Failed":
        return cls(
            rank, f"{prefix}{error}", error.exit_status, error.blames_settings, error.is_crash
        )

    def error(self) -> HpcdlError:
        kinds = {kind.exit_status: kind for kind in (HpcdlError, UserError, Interrupted, Finished)}
        error = kinds[self.exit_status](self.text)
        error.is_on_every_rank, error.blames_settings = True, self.blames_settings
        error.is_crash = self.is_crash
        return error


class Awake(Message, frozen=True):
    """Answers `Revoke`. No earlier work of this rank will follow it."""

    rank: int


class Waiting(Message, frozen=True):
    """The rank lives, and has long been waiting for its peers."""

    rank: int


class Summed(Message, frozen=True):
    """Payload: the sum of the changes of this rank and those below it, or else its state."""

    rank: int


class Equalised(Message, frozen=True):
    """Answers `Equalise`, with the result as its payload."""

    rank: int


class Stored(Message, frozen=True):
    """Answers `Store`."""

    rank: int


_OfWork: TypeAlias = Push | Summed | Equalised | Scored | Noted | Stored
Reply: TypeAlias = Ready | Awake | Waiting | _OfWork | Failed


class Gathered(Message, frozen=True):
    """Every worker's reply to a broadcast."""

    replies: list[Reply]


class Relayed(Message, frozen=True):
    """A leader's push, with its workers' replies since the last. Payload: the node's centre."""

    rank: int
    replies: list[Reply]


class Gone(Message, frozen=True):
    """From the transport: the rank was silent for too long, or died where MPI survives that.

    Rank 0 stands for a rank that a broadcast waits for.
    """

    rank: int
    how: str
    timed_out: bool = False


class Start(Message, frozen=True):
    """Payload, unless the groups have it or find it in that folder: the state to train from."""

    shards: str = ""


class Means(Message, frozen=True):
    """For the main worker: what all workers have logged in one exchange."""

    step: int
    values: dict[str, float]


class Changes(Message, frozen=True):
    """To the rates and schedulers, from another worker's validation."""

    data: bytes


Note: TypeAlias = Means | Changes


class Lease(Message, frozen=True):
    """Steps `start` to `stop` of an epoch's plan, for one worker to train on."""

    epoch: int
    start: int
    stop: int
    step: int  # how many steps of the run were leased before these
    progress: float  # the same, as a share of the run
    progress_per_batch: float
    upcoming: tuple[int, int] | None  # the epoch and batch at which its next span starts
    checkpoint: int = 0  # the newest one's number; at a new one, a worker saves its own state
    run_step: float = 0.0  # by the run's `Clock`, before these
    steps_per_batch: float = 1.0
    run_steps: int = 0
    main: int = 0  # the first live worker
    notes: tuple[Note, ...] = ()
    # If `parts` is not 0, all its batches make one step, of which this worker has that part.
    part: int = 0
    parts: int = 0

    @property
    def count(self) -> int:
        """Of optimiser steps."""
        return 1 if self.parts else self.stop - self.start

    def progress_at(self, batch: int) -> float:
        """In mid-batch, so that neither the first rate nor the last is 0."""
        return self.progress + (batch - self.start + 0.5) * self.progress_per_batch

    def run_step_at(self, batch: int) -> int:
        return int(self.run_step + (batch - self.start) * self.steps_per_batch + 1e-6)

    @property
    def last_step(self) -> int:
        return self.step + self.stop - self.start - 1


class Pull(Message, frozen=True):
    """Answers every push. Payload, unless the centre copied it: what the pusher must subtract."""


class NodeLeases(Message, frozen=True):
    """For a leader to hand on, each to its rank."""

    leases: list[tuple[int, Lease]]
    overlap: bool


class Revoke(Message, frozen=True):
    """The server has taken back this worker's leases. A leader passes it on to the worker."""

    rank: int


class Expel(Message, frozen=True):
    """The rank's group is lost. It must sleep until the job ends."""


class Round(Message, frozen=True):
    """A worker's leases, while all others train on theirs."""

    leases: list[Lease]
    peers: list[int] = []  # the ranks that average their gradients, if those have changed
    source: int | None = None  # the place among them of the one whose optimiser they must copy


class Sum(Message, frozen=True):
    """A worker's place in the tree, up which it must now send `Summed`."""

    parent: int
    children: list[int]
    is_first: bool  # the tensors that have no average come from this one


class Equalise(Message, frozen=True):
    """Payload: the part of a round's sum that has these matrices."""

    matrices: list[Matrix]


class Update(Message, frozen=True):
    """Goes down a round's tree. Payload, unless the sum was not finite: the centre's step."""


class Snapshot(Message, frozen=True):
    """Payload, unless the worker holds it: the state to score. A broadcast one needs a reply."""

    broadcast: bool


class Score(Message, frozen=True):
    """A lease on items `start` to `stop` of a dataset to score."""

    split: Split
    start: int
    stop: int


class Validated(Message, frozen=True):
    """For the main worker of a user's loop."""

    step: int
    epochs: float
    metrics: dict[str, float]
    is_best: bool


class Store(Message, frozen=True):
    """For the main group: write the centre to this folder of shards."""

    shards: str


class Stop(Message, frozen=True):
    """Payload, for a script's rank that the last broadcast missed: the final centre."""

    failure: Failed | None
    summary: dict[str, Any] | None = None
    checkpoint: int = 0  # the number of the one for which workers must save their state first
    main: int = 0
    notes: dict[int, list[Note]] = {}  # by rank
    awaits_exit: bool = False  # the server will abort the job, once this rank's script has ended
    first: int = 0  # the first live worker, whose group stores the centre


_OfRounds: TypeAlias = Round | Sum | Summed | Equalise | Update
_OfScores: TypeAlias = Snapshot | Score | Validated | Store
_OfEnds: TypeAlias = Revoke | Expel | Stop
Order: TypeAlias = Start | Lease | Pull | NodeLeases | _OfRounds | _OfScores | _OfEnds
Incoming: TypeAlias = Reply | Gathered | Relayed | Gone  # to the server


def replies_in(message: Incoming) -> list[Reply]:
    if isinstance(message, Gone):
        return []
    return message.replies if isinstance(message, Gathered | Relayed) else [message]


def diverged(rank: int, step: int, what: str, rate: float) -> Failed:
    cause = (
        "Nothing had been learnt yet, so the likely cause is huge inputs: check data.normalise."
        if step == 0
        else f"The likely cause is too high a learning rate (it was {rate:.3g}): lower "
        "optimizer.lr, or set optimizer.clip_norm."
    )
    return Failed(
        rank,
        f"{what} became NaN or infinite on rank {rank} at step {step + 1}, and was kept out of "
        f"the centre. {cause}",
        blames_settings=True,
    )
