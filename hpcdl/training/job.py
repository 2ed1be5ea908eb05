"""What the user asks for, and the job that every rank is sent once that has been checked."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self, TypeAlias

import numpy as np

from hpcdl.backends import host_backend
from hpcdl.backends.base import Backend, HostArray
from hpcdl.checkpoint.model import ModelSpec
from hpcdl.checkpoint.restore import identity
from hpcdl.config import Config, ConfigSource, Precision
from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import Schema
from hpcdl.data.plans import Plan, plan_for
from hpcdl.easgd.centre import elastic_strength
from hpcdl.easgd.compression import CODECS, Float32Codec
from hpcdl.easgd.messages import Split
from hpcdl.easgd.scaling_rules import ScaledSettings, scale_settings, shortage
from hpcdl.easgd.worker import Learner
from hpcdl.monitor.utilization import Placement, describe_placements
from hpcdl.state import StateLayout
from hpcdl.text import printable


@dataclass(frozen=True)
class Fold:
    """Which of one dataset's items to train on, and which to score."""

    train: HostArray
    scored: dict[Split, HostArray]


@dataclass(frozen=True)
class Request:
    config: ConfigSource
    data: Path
    out: Path
    valid: Path | None
    test: Path | None
    overrides: Mapping[str, Any]
    resume: bool = False
    init_from: Path | None = None
    fold: Fold | None = None  # in place of `valid` and `test`


@dataclass(frozen=True)
class Part:
    """A dataset, or some of its items, in a form that can be sent."""

    path: str
    samples: int
    items: int
    lengths: HostArray  # of sequences
    fingerprint: str  # of the contents, wherever they lie
    chosen: HostArray | None  # one bit per stored item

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
        )

    def open(self, schema: Schema) -> Dataset:
        dataset = Dataset(self.path).conformed(schema)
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

    @property
    def alpha(self) -> float:
        return elastic_strength(self.config.easgd, len(self.workers))

    def hub_of(self, rank: int) -> int:
        """The rank that this one pushes to."""
        return next((leader for leader, team in self.teams.items() if rank in team), 0)

    def codec(self, hub: int = 0) -> Float32Codec:
        """Narrowing is for the network, and so not for a leader's team or a lone worker."""
        narrows = hub == 0 and len(self.workers) > 1
        kind = CODECS[self.config.easgd.wire] if narrows else Float32Codec
        return kind(host_backend(), self.layout.size, self.layout.parameter_size)

    def identity(self) -> dict[str, Any]:
        valid = self.scored.get("valid")
        return identity(self.config, self.train.fingerprint, valid.fingerprint if valid else None)

    def scaled_settings(self) -> ScaledSettings:
        batches, task = self.plan().spans(0)[-1].stop, self.spec.schema.task
        return scale_settings(self.config, len(self.workers), batches, regresses=task == "regress")

    def plan(self) -> Plan:
        return plan_for(self.config, self.train.items, self.train.lengths, self.row_bytes)

    def facts(self, scaled: ScaledSettings) -> dict[str, Any]:
        """For the start event."""
        parts = [("train", self.train), *self.scored.items()]
        return scaled._asdict() | {
            "datasets": {name: part.path for name, part in parts},
            "samples": {name: part.samples for name, part in parts},
            "alpha": self.alpha,
            "tester": self.tester,
            "teams": {str(leader): team for leader, team in self.teams.items()},
        }

    def describe(self, scaled: ScaledSettings, placements: Sequence[Placement]) -> list[str]:
        """The run's first lines."""
        config, sizes = self.config, self.facts(scaled)["samples"]
        rate = f"rate {scaled.lr:.3g}, warm-up {scaled.warmup:.3g} of the run"
        if (scaled.lr, scaled.warmup) != (config.optimizer.lr, config.schedule.warmup):
            rate += f", scaled up since schedule.tuned_for is {config.schedule.tuned_for}"
        notices = filter(None, [*self.notices, shortage(scaled, len(self.workers))])
        return [
            *self.model_table,
            "",
            "samples: " + ", ".join(f"{name} {count:,}" for name, count in sizes.items()),
            self._workers_line(scaled) + (f"; rank {self.tester} tests" if self.tester else ""),
            rate,
            *describe_placements(placements),
            *(printable(f"Note: {notice}") for notice in notices),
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
            f"alpha {self.alpha:.3g}",
            {True: "overlapped", None: "overlapped if they wait", False: ""}[scaled.overlap],
            f"in {easgd.wire}" * (easgd.wire != "float32"),
        ]
        return ", ".join(filter(None, facts))


class JobLearner(Learner, Protocol):
    precision: Precision

    def private_state(self) -> dict[str, HostArray]:
        """What a worker has beyond the centre. One process needs it to resume bit for bit."""

    def restore_private_state(self, state: dict[str, HostArray]) -> None: ...


# Called on each worker with its device, whether it trains or only scores, and what closes it.
LearnerFactory: TypeAlias = Callable[[Job, Backend, bool, ExitStack], JobLearner]
