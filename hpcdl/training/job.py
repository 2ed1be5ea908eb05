"""What the user asks for, and the job that every rank is sent once that has been checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from hpcdl.backends import host_backend
from hpcdl.backends.base import HostArray
from hpcdl.checkpoint.model import Design
from hpcdl.config import Config, ConfigSource
from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import Schema
from hpcdl.data.plans import Plan, plan_for
from hpcdl.easgd.centre import elastic_strength
from hpcdl.easgd.compression import WIRES, Full
from hpcdl.easgd.messages import Split
from hpcdl.easgd.scaling_rules import Pace, pace_for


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
    design: Design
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

    def wire(self, hub: int = 0) -> Full:
        """Narrowing is for the network, and so not for a leader's team or a lone worker."""
        narrows = hub == 0 and len(self.workers) > 1
        form = WIRES[self.config.easgd.wire] if narrows else Full
        architecture = self.design.architecture()
        return form(host_backend(), architecture.state_size, architecture.parameter_size)

    def flops_per_sample(self) -> float:
        """Of the products in training. An utterance counts as one of the mean length."""
        is_spoken = self.design.schema.kind == "utterances"
        steps = round(self.train.lengths.mean()) if is_spoken else 1
        return self.design.architecture().chain.training_flops(steps, with_dx=False)

    def pace(self) -> Pace:
        batches, task = self.plan().spans(0)[-1].stop, self.design.schema.task
        return pace_for(self.config, len(self.workers), batches, regresses=task == "regress")

    def plan(self) -> Plan:
        return plan_for(self.config, self.train.items, self.train.lengths, self.row_bytes)
