"""What the user asks for, and the job that every rank is sent once that has been checked."""

import math
import os
import re
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from msgspec.structs import replace as changed

from hpcdl.checkpoint.fingerprint import FINGERPRINT, Fingerprint
from hpcdl.checkpoint.model import Frozen, ModelSpec, NamedArrays
from hpcdl.checkpoint.restore import identity
from hpcdl.checkpoint.run_dir import claim_folder
from hpcdl.config import Config, to_toml
from hpcdl.data.batchers import BATCHERS, Batcher
from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import Schema
from hpcdl.data.plans import Plan, Steps, plan_for
from hpcdl.easgd.centre import elastic_strength
from hpcdl.easgd.compression import CODECS, Float32Codec
from hpcdl.easgd.scaling_rules import (
    ScaledSettings,
    has_outer,
    scale_settings,
    shortage,
)
from hpcdl.engine.protocol.messages import Failed, Lease, Split
from hpcdl.engine.protocol.scoring import Metrics
from hpcdl.engine.protocol.server import Progress
from hpcdl.engine.protocol.worker import Learner, Worker
from hpcdl.errors import UserError
from hpcdl.monitor.utilization import Placement, describe_placements
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import HostArray
from hpcdl.native.optimizer import rate_factor
from hpcdl.state import StateLayout
from hpcdl.tasks.base import as_detail
from hpcdl.tasks.ranking import is_ranked
from hpcdl.text import printable

Nodes: TypeAlias = Sequence[Sequence[int]]  # each one's ranks, ascending
Callback: TypeAlias = Callable[[dict[str, Any]], object]  # for each validation; True ends the run

# A user's own loop has its own of these.
NOT_FOR_SCRIPTS = ("model", "loss", "decode", "optimizer", "schedule", "slurm")
_LOWER_IS_BETTER = re.compile(
    r"loss|err|perplex|dist|(?<![a-z])(r?m[sa]p?e|nll|ppl|bp[bcd]|[cw]er|fid|l[12])(?![a-z])", re.I
)


def is_yes(answer: object) -> bool:
    """Of a callback. What `file.write` or the like happens to return is not."""
    return answer is True or answer is np.True_


def mode_of(metric: str, given: str | None = None) -> str:
    """Whether its "min" or its "max" is best."""
    return given or (
        "min" if _LOWER_IS_BETTER.search((as_detail(metric) or [metric])[0]) else "max"
    )


@dataclass(frozen=True)
class Part:
    """A dataset, or some of its items, in a form that can be sent."""

    path: str
    samples: int
    items: int
    lengths: HostArray  # of sequences
    fingerprint: str  # of the contents, wherever they lie
    chosen: HostArray | None  # one bit per stored item
    stored: str = ""  # a checksum of the whole dataset, with its names

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        chosen = None
        if dataset.selection is not None:
            chosen = np.packbits(np.bincount(dataset.selection).astype(bool))
        return cls(
            str(dataset.path.absolute()),
            dataset.samples,
            len(dataset),
            dataset.lengths,
            dataset.fingerprint(),
            chosen,
            dataset.checksum(),
        )

    def open(self, schema: Schema) -> Dataset:
        dataset = Dataset(self.path)
        if dataset.checksum() != self.stored:
            raise UserError(
                f"{self.path} has been replaced by other data since the run began. Put it back."
            )
        dataset = dataset.conformed(schema)
        if self.chosen is None:
            return dataset
        return dataset.select(np.flatnonzero(np.unpackbits(self.chosen)))


@dataclass(frozen=True)
class Job:
    config: Config  # with every default filled in
    spec: ModelSpec
    layout: StateLayout
    model_table: list[str]
    flops_per_sample: float
    train: Part
    scored: dict[Split, Part]
    row_bytes: int
    workers: tuple[int, ...]
    tester: int | None
    teams: dict[int, tuple[int, ...]]  # the workers of each leader
    notices: list[str]
    out: bytes  # the run's folder
    resume: bool
    piece: int  # items in a scoring lease
    warnings: list[str] = field(default_factory=list)  # of what may spoil its scores
    fingerprint: Fingerprint = field(default_factory=dict)  # of what each rank builds for itself
    script: str | None = None  # for a user's own loop: a checksum of all that asks for this run
    frozen_from: bytes | None = None  # the file that has a module's frozen parameters
    optimizers_from: list[bytes] = field(default_factory=list)  # a file for each worker
    saves_at_end: bool = True

    @property
    def has_last_checkpoint(self) -> bool:
        """It lets more epochs go on exactly. A large model's would cost too much time and disk."""
        return self.saves_at_end and not self.layout.is_large

    def claim_folder(self) -> ExitStack:
        return claim_folder(self.folder, self.config_text(), self.resume, self.config.train.epochs)

    @property
    def folder(self) -> Path:
        return Path(os.fsdecode(self.out))

    @property
    def alpha(self) -> float:
        """The share of its distance from the centre that a worker gives up at an exchange."""
        return 1.0 if self.has_outer else elastic_strength(self.config.easgd, len(self.workers))

    @property
    def has_outer(self) -> bool:
        return has_outer(self.config.easgd, len(self.workers))

    @property
    def members(self) -> int:
        """The ranks that push to the server itself."""
        return len({self.hub_of(rank) or rank for rank in self.workers})

    def copies_bytes(self) -> int:
        """Of what the server keeps for each of those, outside rounds."""
        has_copies = self.has_outer or self.codec().sends_changes
        return 4 * self.layout.parameter_size * self.members * has_copies

    def hub_of(self, rank: int) -> int:
        """The rank that this one pushes to."""
        return next((leader for leader, team in self.teams.items() if rank in team), 0)

    def codec(self, hub: int = 0) -> Float32Codec:
        """Narrowing is for the network, and so not for a leader's team or a lone worker."""
        narrows = hub == 0 and len(self.workers) > 1
        kind = CODECS[self.config.easgd.wire] if narrows else Float32Codec
        layout = self.layout
        return kind(host_backend(), layout.size, layout.parameter_size, layout.exact_size)

    def identity(self) -> dict[str, Any]:
        valid = self.scored.get("valid")
        keys = identity(self.config, self.train.fingerprint, valid.fingerprint if valid else None)
        return keys | ({FINGERPRINT: self.fingerprint} if self.fingerprint else {})

    def config_text(self) -> str:
        return to_toml(self.config, NOT_FOR_SCRIPTS if self.script else ())

    def metrics(self, counts: HostArray, rankings: list[HostArray]) -> Metrics:
        """A script's `validate` gives all its metrics by name."""
        return {} if self.script else self.spec.task().total_metrics(counts, rankings)

    @property
    def must_rank(self) -> bool:
        return is_ranked(self.config.validation.metric)

    def merit(self, metrics: Metrics) -> float:
        """Higher is better."""
        name = self.config.validation.metric or next(iter(metrics))
        value = float(metrics.get(name, math.nan))
        return value if mode_of(name, self.config.validation.mode) == "max" else -value

    def scaled_settings(self) -> ScaledSettings:
        batches, targets = self.steps().spans(0)[-1].stop, self.spec.schema.regressed
        is_module = self.spec.module is not None
        return scale_settings(self.config, len(self.workers), batches, targets, is_module)

    def learning_rates(self) -> Callable[[float], float]:
        """The rate at each share of the run."""
        scaled = self.scaled_settings()
        schedule = changed(self.config.schedule, warmup=scaled.warmup)
        return lambda progress: scaled.lr * rate_factor(schedule, progress)

    def open_scored(self, cleanup: ExitStack) -> dict[Split, Dataset]:
        schema = self.spec.schema
        return {split: cleanup.enter_context(p.open(schema)) for split, p in self.scored.items()}

    def open_batcher(self, cleanup: ExitStack, gathers: bool = True) -> Batcher[Any]:
        config, dataset = self.config, cleanup.enter_context(self.train.open(self.spec.schema))
        kind, scaling = BATCHERS[config.batch.batcher], self.spec.input_scaling
        batcher = kind(dataset, self.plan(), scaling, config.augment, gathers)
        return cleanup.enter_context(closing(batcher))

    def plan(self) -> Plan:
        return plan_for(self.config, self.train.items, self.train.lengths, self.row_bytes)

    def steps(self) -> Steps:
        """What the server leases."""
        return Steps(self.plan(), self.config.batch.accumulate)

    def facts(self, scaled: ScaledSettings) -> dict[str, Any]:
        """For the start event."""
        parts = [("train", self.train), *self.scored.items()]
        return scaled._asdict() | {
            **({"lr": None, "warmup": None} if self.script else {}),
            "datasets": {name: part.path for name, part in parts if part.path},
            "samples": {name: part.samples for name, part in parts if part.samples},
            "alpha": self.alpha,
            "outer": scaled.outer and scaled.outer._asdict(),
            "metric": self.config.validation.metric,
            "tester": self.tester,
            "warnings": self.warnings,
            "teams": {str(leader): team for leader, team in self.teams.items()},
        }

    def describe(self, scaled: ScaledSettings, placements: Sequence[Placement]) -> list[str]:
        """The run's first lines."""
        config, sizes = self.config, self.facts(scaled)["samples"]
        rate = f"rate {scaled.lr:.3g}, warm-up {scaled.warmup:.3g} of the run"
        if scaled.lr < config.optimizer.lr:
            rate += ", held down by optimizer.lr_per_target"
        elif (scaled.lr, scaled.warmup) != (config.optimizer.lr, config.schedule.warmup):
            rate += f", scaled up since schedule.tuned_for is {config.schedule.tuned_for}"
        notices = filter(None, [*self.notices, shortage(scaled, len(self.workers))])
        return [
            *self.model_table,
            "",
            "samples: " + ", ".join(f"{name} {count:,}" for name, count in sizes.items()),
            self._workers_line(scaled) + (f"; rank {self.tester} tests" if self.tester else ""),
            *([] if self.script else [rate]),
            *describe_placements(placements),
            *(printable(f"Note: {notice}") for notice in notices),
            *(printable(f"Warning: {warning}") for warning in self.warnings),
        ]

    def _workers_line(self, scaled: ScaledSettings) -> str:
        easgd, leaders = self.config.easgd, len(self.teams)
        if len(self.workers) == 1:
            return "1 worker, which the centre copies"
        facts = [
            f"{len(self.workers)} workers"
            + f" under {leaders} leader{'s' * (leaders > 1)}" * bool(leaders),
            f"{easgd.mode} EASGD",
            f"tau {scaled.tau}" + f" to {scaled.longest_tau}" * (scaled.longest_tau > scaled.tau),
            "outer rate {:.3g} and momentum {:.3g}".format(*scaled.outer)
            if scaled.outer
            else f"alpha {self.alpha:.3g}",
            {True: "overlapped", None: "overlapped if they wait", False: ""}[scaled.overlap],
            f"in {easgd.wire}" * (easgd.wire != "float32"),
        ]
        return ", ".join(filter(None, facts))


class StartingPoint(NamedTuple):
    state: HostArray
    progress: Progress | None = None
    frozen: Frozen = tuple


class Seat(NamedTuple):
    """A worker's place on its node."""

    number: int  # among the ranks there that compute
    threads: int
    trains: bool  # or else it only scores


class Hardware(NamedTuple):
    device: str
    description: str
    hardware_id: str  # equal on ranks of one host that share a GPU
    threads: int


class JobLearner(Learner, Protocol):
    hardware: Hardware
    precision: str

    def private_state(self) -> NamedArrays:
        """What a worker has beyond the centre. The arrays hold until its next step."""

    def restore_private_state(self, state: dict[str, HostArray]) -> None: ...


# Called on each worker, with what closes it.
LearnerFactory: TypeAlias = Callable[[Job, Seat, ExitStack], JobLearner]


class Program(NamedTuple):
    """What a run trains: a config's model, or one in a user's own loop."""

    start: Callable[[Nodes], tuple[Job, StartingPoint]]  # on rank 0, which may refuse
    new_learner: LearnerFactory
    has_begun: Callable[[Job], None] = lambda job: None  # on rank 0, once the folder is its own
    lingers: bool = False  # rank 0 may have more to do after the run
    callback: Callback | None = None


class Turn(NamedTuple):
    """A rank's run yields one for each lease that it must train on."""

    worker: Worker
    lease: Lease


class Outcome(NamedTuple):
    failure: Failed | None = None
    summary: dict[str, Any] | None = None
    centre: HostArray | None = None  # for a script


# It first yields None, once all ranks are ready. Throw into it what the training raises.
RankRun: TypeAlias = Generator[Turn | None, None, Outcome]
