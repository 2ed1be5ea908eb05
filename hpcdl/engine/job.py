"""The job that rank 0 sends to every rank, once it has checked the config and the data."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from msgspec.structs import replace as changed

from hpcdl.checkpoint.fingerprint import FINGERPRINT, Fingerprint
from hpcdl.checkpoint.model import ModelSpec
from hpcdl.checkpoint.restore import identity
from hpcdl.checkpoint.run_dir import claim_folder
from hpcdl.config import Config, to_toml
from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import Schema
from hpcdl.data.plans import CountedPlan, Plan, Steps, plan_for
from hpcdl.easgd.choice import Choice, Workload, choose
from hpcdl.easgd.compression import CODECS, Float32Codec
from hpcdl.easgd.equalising import matrices_of
from hpcdl.easgd.pushes import AsyncStrategy
from hpcdl.easgd.scaling_rules import ScaledSettings, scale_settings
from hpcdl.engine.protocol.clock import Clock, Position
from hpcdl.engine.protocol.messages import Split
from hpcdl.engine.protocol.scoring import Metrics
from hpcdl.errors import UserError
from hpcdl.mpi.grouping import Groups
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import HostArray
from hpcdl.state import StateLayout
from hpcdl.tasks.directions import mode_of
from hpcdl.tasks.ranking import is_ranked

Nodes: TypeAlias = Sequence[Sequence[int]]  # each node's ranks, ascending
Callback: TypeAlias = Callable[[dict[str, Any]], object]  # for each validation; True ends the run

# A user's own loop takes the place of these tables.
NOT_FOR_SCRIPTS = ("model", "loss", "decode", "optimizer", "schedule", "slurm")
ENDLESS = 1 << 40  # batches in the one epoch of a stream
STREAM_VALIDATIONS = 10


def is_yes(answer: object) -> bool:
    """Whether a callback asks to stop. What `file.write` happens to return does not."""
    return answer is True or answer is np.True_


@dataclass(frozen=True)
class Part:
    """A dataset, or some of its items, in a form that can be sent to another rank.

    A script's own dataset has only its size here.
    """

    samples: int
    items: int
    lengths: HostArray = field(default_factory=lambda: np.zeros(0, np.int64))  # of sequences
    row_bytes: int = 1
    path: str = ""
    fingerprint: str = ""  # of the contents, wherever they lie
    chosen: HostArray | None = None  # one bit per stored item
    stored: str = ""  # a checksum of the whole dataset, with its names
    batches: int = 0  # of the first epoch, if a script's sampler or stream decides their order
    is_stream: bool = False

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        chosen = None
        if dataset.selection is not None:
            chosen = np.packbits(np.bincount(dataset.selection).astype(bool))
        return cls(
            dataset.samples,
            len(dataset),
            dataset.lengths,
            dataset.store.row_bytes,
            str(dataset.path.absolute()),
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


class Traits(NamedTuple):
    """What the choice of a strategy needs to know of a model."""

    caveat: str | None = None  # why rounds are not known to suit it
    least_flops: float = 0.0  # of training on one sample


class ScriptFacts(NamedTuple):
    """Of a user's own loop."""

    checksum: str  # of the script, its arguments and its settings
    sources: dict[str, str]  # checksums of its data, and of the modules that it imports
    keeps_state: bool = False  # beyond optimisers, so that a resume needs the workers' own files
    is_trainer: bool = False  # a library's, which restarts when it loses a worker


@dataclass(frozen=True)
class Job:
    config: Config  # with every default filled in
    spec: ModelSpec
    layout: StateLayout
    model_table: list[str]
    flops_per_sample: float
    train: Part
    scored: dict[Split, Part]
    piece: int  # items in a scoring lease
    workers: tuple[int, ...]
    tester: int | None
    node_workers: dict[int, tuple[int, ...]]  # by their leader
    notices: list[str]
    warnings: list[str]  # of what may spoil its scores
    out: bytes  # the run's folder
    resume: bool
    fingerprint: Fingerprint  # of what each rank builds for itself
    script: ScriptFacts | None = None
    frozen_from: bytes | None = None  # the file that has a module's frozen parameters
    optimizers_from: list[bytes] = field(default_factory=list)  # a file for each worker
    saves_at_end: bool = True
    nodes: tuple[tuple[int, ...], ...] = ()  # each one's ranks
    link_gigabits: float = math.inf  # between them
    traits: Traits = field(default_factory=Traits)
    position: Position = field(default_factory=Position)
    groups: Groups = ()  # if the workers are groups of ranks; `workers` then has their first ranks

    @property
    def group_size(self) -> int:
        return len(self.groups[0]) if self.groups else 1

    @property
    def processes(self) -> int:
        """That train, as DDP would count them."""
        return len(self.workers) * self.group_size

    @property
    def batches_per_worker(self) -> int:
        """In a step. A library's trainer has a batch for each device, where a group has one."""
        return self.group_size if self.script and self.script.is_trainer else 1

    @property
    def is_centre_held(self) -> bool:
        """By the groups' ranks, a shard on each, and not by the server."""
        return bool(self.groups) and self.choice().mode != "async"

    def group_of(self, rank: int) -> tuple[int, ...]:
        """The ranks of its worker, whose first one speaks for it."""
        return next((group for group in self.groups if rank in group), (rank,))

    @property
    def folder(self) -> Path:
        return Path(os.fsdecode(self.out))

    @property
    def has_last_checkpoint(self) -> bool:
        """With one, a longer run resumes exactly. A large model's costs too much time and disk."""
        is_wanted = self.config.train.steps or self.groups or not self.layout.is_large
        return self.saves_at_end and bool(is_wanted)

    @property
    def is_endless(self) -> bool:
        return self.train.batches == ENDLESS

    @property
    def epochs(self) -> float:
        """That the run is planned to take."""
        train, width = self.config.train, len(self.workers) * self.batches_per_worker
        sharing = 1 if self.config.batch.total else width
        if not train.steps:
            return train.epochs
        return train.steps * sharing / self.steps().spans(0)[-1].stop

    def clock(self) -> Clock:
        steps, settings = self.config.train.steps, self.config.validation
        every = settings.every_steps or (settings.every if steps else 0)
        if steps and self.is_endless:
            every = every or math.ceil(steps / STREAM_VALIDATIONS)
        return Clock(steps, every if self.scored else 0)

    def claim_folder(self) -> ExitStack:
        text = to_toml(self.config, NOT_FOR_SCRIPTS if self.script else ())
        return claim_folder(self.folder, text, self.resume, self.config.train.budget)

    def identity(self) -> dict[str, Any]:
        """What may not change when the run is resumed."""
        valid = self.scored.get("valid")
        keys = identity(self.config, self.train.fingerprint, valid.fingerprint if valid else None)
        return keys | ({FINGERPRINT: self.fingerprint} if self.fingerprint else {})

    def plan(self) -> Plan:
        return plan_for(self.config, self.train.items, self.train.lengths, self.train.row_bytes)

    def steps(self) -> Steps:
        """What the server leases."""
        if batches := self.train.batches:
            return Steps(CountedPlan(lambda epoch: batches), 1)
        return Steps(self.plan(), self.config.batch.per_step)

    @property
    def has_lanes(self) -> bool:
        """Whether a batch continues the recordings of the one before it."""
        return self.config.batch.batcher in ("recordings", "stream")

    def choice(self) -> Choice:
        return choose(self.config, self._workload())

    def scaled_settings(self) -> ScaledSettings:
        work, config = self._workload(), self.config
        config = changed(config, easgd=changed(config.easgd, mode=choose(config, work).mode))
        steps, targets = self.steps().spans(0)[-1].stop, self.spec.schema.regressed
        model = targets, not work.is_native, work.matrices
        links = work.has_slow_link, work.has_groups
        return scale_settings(config, work.workers, steps, *model, *links)

    def _workload(self) -> Workload:
        steps, workers = self.steps().spans(0)[-1].stop, len(self.workers)
        samples = self.train.samples / steps
        return Workload(
            workers,
            steps=self.config.train.steps or self.config.train.epochs * steps // workers,
            matrices=matrices_of(self.layout),
            flops_per_step=samples * max(self.flops_per_sample, self.traits.least_flops),
            is_native=self.spec.module is None,
            caveat="the model is being fine-tuned"
            if self.spec.trained_on[1:]
            else self.traits.caveat,
            link_gigabits=self.link_gigabits,
            is_ctc=self.spec.schema.task == "transcribe",
            epochs=self.epochs,
            has_groups=bool(self.groups),
        )

    @property
    def deals_in_order(self) -> bool:
        """A stream cannot jump. A script's rounds must not depend on where they were resumed."""
        has_pools = self.train.path and (self.has_lanes or len(self.steps().spans(0)) > 1)
        is_lockstep = self.choice().mode in ("rounds", "sync")
        return self.train.is_stream or bool(self.script and is_lockstep and not has_pools)

    @property
    def least_samples(self) -> int:
        """In a script's batch. Batchnorm fails on a lone sample."""
        return 2 if self.layout.size - self.layout.exact_size > self.layout.parameter_size else 1

    def hub_of(self, rank: int) -> int:
        """The rank that this one pushes to: its leader, or the server."""
        return next((leader for leader, each in self.node_workers.items() if rank in each), 0)

    @property
    def members(self) -> int:
        """How many ranks push to the server itself."""
        return len({self.hub_of(rank) or rank for rank in self.workers})

    def codec(self, hub: int = 0, layout: StateLayout | None = None) -> Float32Codec:
        """Compression is for the network, and so not for a lone worker or within a node."""
        compresses = hub == 0 and len(self.workers) > 1
        kind, layout = (
            CODECS[self.choice().wire if compresses else "float32"],
            layout or self.layout,
        )
        return kind(host_backend(), layout.size, layout.parameter_size, layout.exact_size)

    def copies_bytes(self) -> int:
        """What the server keeps of its members' parameters."""
        strategy = self.scaled_settings().strategy
        if not isinstance(strategy, AsyncStrategy):
            return 0
        has_copies = strategy.keeps_copies or self.codec().sends_changes or self.groups
        return 4 * self.layout.parameter_size * self.members if has_copies else 0

    def open_scored(self, cleanup: ExitStack) -> dict[Split, Dataset]:
        schema = self.spec.schema
        return {split: cleanup.enter_context(p.open(schema)) for split, p in self.scored.items()}

    def metrics(self, counts: HostArray, rankings: list[HostArray]) -> Metrics:
        """A script's `validate` gives all its metrics by name, and so has none here."""
        return {} if self.script else self.spec.task().total_metrics(counts, rankings)

    @property
    def must_rank(self) -> bool:
        return is_ranked(self.config.validation.metric)

    def selection_score(self, metrics: Metrics) -> float:
        """The model with the highest is kept as the best."""
        name = self.config.validation.metric or next(iter(metrics))
        value = float(metrics.get(name, math.nan))
        return value if mode_of(name, self.config.validation.mode) == "max" else -value
