"""Rank 0 checks what the user asked for, and turns it into the job that every rank is sent."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec.structs import replace as with_settings

from hpcdl.backends.base import HostArray
from hpcdl.config import Config, SettingError, load_config
from hpcdl.data.dataset import Dataset, hold_out
from hpcdl.data.manifest import Schema
from hpcdl.data.plan import SamplePlan
from hpcdl.data.scaling import Scaling, fit_inputs, fit_targets
from hpcdl.easgd.centre import elastic_strength
from hpcdl.easgd.messages import Split
from hpcdl.errors import UserError, some
from hpcdl.files import refuse_occupied
from hpcdl.run.model import Design
from hpcdl.tasks import Task


@dataclass(frozen=True)
class Request:
    config: Path
    data: Path
    out: Path
    valid: Path | None
    test: Path | None
    overrides: Mapping[str, Any]


@dataclass(frozen=True)
class Part:
    """A dataset, or some of its samples, in a form that can be sent."""

    path: str
    samples: int
    chosen: HostArray | None  # one bit per stored sample

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        chosen = None
        if dataset.selection is not None:
            chosen = np.packbits(np.bincount(dataset.selection).astype(bool))
        return cls(str(dataset.path.absolute()), len(dataset), chosen)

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

    @property
    def alpha(self) -> float:
        return elastic_strength(self.config.easgd, len(self.workers))

    def plan(self) -> SamplePlan:
        size = min(self.config.batch.size, self.train.samples)
        return SamplePlan(self.train.samples, self.row_bytes, size, self.config.train.seed)


def prepare(request: Request, ranks: int) -> Job:
    """Raises a UserError for anything wrong with config or data. It writes nothing."""
    config = load_config(request.config, request.overrides)
    refuse_occupied(request.out)
    try:
        with ExitStack() as datasets:
            return _prepare(request, config, ranks, datasets)
    except SettingError as error:
        raise error.located(request.config, request.overrides) from error


def _prepare(request: Request, config: Config, ranks: int, datasets: ExitStack) -> Job:
    def checked(path: Path) -> Dataset:
        dataset = datasets.enter_context(Dataset(path))
        dataset.store.check()
        return dataset

    train = checked(request.data)
    schema = train.conformed(train.schema).schema  # refuses unlabelled data
    if schema.task == "classify" and len(schema.classes) < 2:
        raise UserError(f"{train.path} has only the class {some(schema.classes)}. It needs two.")
    given: dict[Split, Path | None] = {"valid": request.valid, "test": request.test}
    scored = {split: checked(path).conformed(schema) for split, path in given.items() if path}
    if config.validation.fraction and "valid" not in scored:
        train, scored["valid"] = hold_out(train, config.validation.fraction, config.train.seed)

    workers, tester = _roles(config, ranks, has_scoring=bool(scored))
    elastic_strength(config.easgd, len(workers))
    design = Design(config.layers, schema, Scaling.identity(), fit_targets(train))
    layers = design.architecture().tables()
    validation = with_settings(config.validation, metric=_metric(config, design.task()))
    return Job(
        config=with_settings(config, layers=layers, validation=validation),
        design=replace(
            design, layers=layers, input_scaling=fit_inputs(train, config.data.normalise)
        ),
        train=Part.of(train),
        scored={split: Part.of(dataset) for split, dataset in scored.items()},
        row_bytes=train.store.row_bytes,
        workers=workers,
        tester=tester,
    )


def _roles(config: Config, ranks: int, has_scoring: bool) -> tuple[tuple[int, ...], int | None]:
    """The workers' ranks and the tester's. One process is the server and worker 1 at once."""
    if not config.validation.tester:
        return tuple(range(1, max(ranks, 2))), None
    if ranks < 3:
        raise SettingError(
            "validation.tester",
            f"needs 3 ranks or more (server, worker and tester), but there are {ranks}.",
        )
    if not has_scoring:
        raise SettingError(
            "validation.tester",
            "has nothing to score. Give --valid, --test or validation.fraction.",
        )
    return tuple(range(1, ranks - 1)), ranks - 1


def _metric(config: Config, task: Task) -> str:
    metric = config.validation.metric or next(iter(task.criteria))
    if metric not in task.criteria:
        raise SettingError(
            "validation.metric", f"is {metric!r}, but this dataset has: {some(task.criteria)}."
        )
    return metric
