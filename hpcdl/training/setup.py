"""Rank 0 checks what the user asked for, turns it into a job, and finds the state to start from."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec.structs import replace as changed

from hpcdl.backends.base import HostArray
from hpcdl.checkpoint.format import Checkpoint
from hpcdl.checkpoint.model import ModelSpec
from hpcdl.checkpoint.restore import restore
from hpcdl.checkpoint.run_dir import check_folder, checkpoint_paths, find_model
from hpcdl.config import Config, SettingError, load_config
from hpcdl.data.batchers import check_augmentation, choose_batcher
from hpcdl.data.dataset import Dataset, hold_out
from hpcdl.data.fitting import fit_class_weights, fit_inputs, fit_targets
from hpcdl.data.labels import alphabet
from hpcdl.data.scaling import Scaling
from hpcdl.easgd.centre import elastic_strength
from hpcdl.easgd.messages import Split
from hpcdl.errors import UserError, import_extra, some
from hpcdl.monitor.records import is_run
from hpcdl.nn.architecture import Architecture
from hpcdl.tasks import Task
from hpcdl.tasks.transcribe import frames_needed
from hpcdl.training.job import Job, Part, Request
from hpcdl.training.native import architecture_of, fine_tuned

Nodes: TypeAlias = Sequence[Sequence[int]]  # each one's ranks, ascending


class Roles(NamedTuple):
    workers: tuple[int, ...]
    tester: int | None
    teams: dict[int, tuple[int, ...]]


class StartingPoint(NamedTuple):
    state: HostArray
    checkpoint: Checkpoint | None = None


def prepare(request: Request, ranks: int, nodes: Nodes | None = None) -> Job:
    """Raises a UserError for anything wrong with config or data. It writes nothing.

    Without `nodes`, all ranks count as being on one.
    """
    config = load_config(request.config, request.overrides)
    given = request.overrides.keys()
    if given & {"optimizer.lr", "schedule.warmup"} and "schedule.tuned_for" not in given:
        # What is set for one run is meant for that run's workers.
        config = changed(config, schedule=changed(config.schedule, tuned_for=0))
    check_folder(request.out, request.resume)
    try:
        with ExitStack() as datasets:
            return _prepare(request, config, nodes or [range(ranks)], datasets)
    except SettingError as error:
        raise error.located(request.config, request.overrides) from error


def starting_point(request: Request, job: Job) -> tuple[Job, StartingPoint]:
    """The job takes over the scalings that its weights were trained with, and says what it did."""
    spec, seed, checkpoint, notices = job.spec, job.config.train.seed, None, list[str]()
    if request.resume and (paths := checkpoint_paths(request.out)):
        checkpoint, notices = restore(paths, job.layout, job.identity())
        saved, state = checkpoint.spec, checkpoint.progress.centre.state
        spec = replace(spec, input_scaling=saved.input_scaling, target_scaling=saved.target_scaling)
    elif request.init_from:
        spec, state, *notices = fine_tuned(spec, find_model(request.init_from, "best"), seed)
    else:
        state = architecture_of(spec).initial_state(seed)
    if request.resume and not checkpoint:
        why = "has no checkpoint yet" if is_run(request.out) else "is new"
        notices.insert(0, f"{request.out} {why}, so the run starts from the beginning.")
    return replace(job, spec=spec, notices=job.notices + notices), StartingPoint(state, checkpoint)


def _prepare(request: Request, config: Config, nodes: Nodes, datasets: ExitStack) -> Job:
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
    if request.fold:
        scored = {split: train.select(items) for split, items in request.fold.scored.items()}
        train = train.select(request.fold.train)
    elif config.validation.fraction and "valid" not in scored:
        train, scored["valid"] = hold_out(train, config.validation.fraction, config.train.seed)

    _check_exchanges(config)
    if config.train.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    if config.validation.patience and "valid" not in scored:
        raise SettingError("validation.patience", "needs --valid or validation.fraction.")
    workers, tester, teams = assign_roles(config, nodes, has_scoring=bool(scored))
    elastic_strength(config.easgd, len(workers))
    spec = _spec(config, train)
    architecture, steps = architecture_of(spec), 1
    config = _resolved(config, spec, architecture)
    notices: list[str] = []
    if schema.task == "transcribe":
        train, notices = _without_short(train, scored, architecture, config)
    if schema.kind == "utterances":
        steps = round(train.lengths.mean())
    return Job(
        config=config,
        spec=replace(spec, layers=config.layers, input_scaling=fit_inputs(train, config.data)),
        layout=architecture.layout,
        model_table=architecture.describe(),
        flops_per_sample=architecture.chain.training_flops(steps, with_dx=False),
        train=Part.of(train),
        scored={split: Part.of(dataset) for split, dataset in scored.items()},
        row_bytes=train.store.row_bytes,
        workers=workers,
        tester=tester,
        teams=teams,
        notices=notices,
    )


def _check_exchanges(config: Config) -> None:
    easgd = config.easgd
    if easgd.mode == "sync" and easgd.wire != "float32":
        raise SettingError("easgd.wire", 'must be "float32" in synchronous rounds.')
    if easgd.mode == "hierarchical" and config.train.repeatable:
        raise SettingError("train.repeatable", 'needs an easgd.mode of "async" or "sync".')


def _spec(config: Config, train: Dataset) -> ModelSpec:
    """All but the inputs' scaling, which is slow to fit, and so waits until the rest is checked."""
    schema = train.schema
    if schema.task == "transcribe":
        schema = changed(schema, classes=alphabet(train.sequences))
    return ModelSpec(
        config.layers,
        schema,
        input_scaling=Scaling.identity(),
        target_scaling=fit_targets(train),
        class_weights=fit_class_weights(train, config.loss.class_weights),
        window=min(config.batch.length, int(train.lengths.max(initial=1))),
        beam=config.decode.beam,
        longest_text=max((len(each.text or "") for each in train.sequences), default=0),
    )


def _resolved(config: Config, spec: ModelSpec, architecture: Architecture) -> Config:
    """The config with what depends on the data checked and filled in."""
    batcher = choose_batcher(config.batch.batcher, spec.schema.kind)
    check_augmentation(config.augment, spec.schema)
    if architecture.needs_numpy and config.train.device == "cuda":
        raise SettingError("train.device", 'is "cuda", but a layer of yours needs NumPy arrays.')
    return changed(
        config,
        train=changed(config.train, device="cpu") if architecture.needs_numpy else config.train,
        batch=changed(config.batch, batcher=batcher),
        validation=changed(config.validation, metric=_metric(config, spec.task())),
        layers=architecture.tables(),
    )


def _without_short(
    train: Dataset, scored: dict[Split, Dataset], architecture: Architecture, config: Config
) -> tuple[Dataset, list[str]]:
    """An utterance with fewer output frames than its text needs would have an infinite loss."""

    def short_ones(dataset: Dataset) -> dict[int, str]:
        frames = architecture.chain.output_steps(dataset.lengths)
        return {
            item: f"{each.name} (needs {needed}, has {frames[item]})"
            for item, each in enumerate(dataset.sequences)
            if (needed := frames_needed(each.text or "")) > frames[item]
        }

    notices = [
        f"In {split}, these have too few frames for their text, and count in the error rates but "
        f"not in the loss: {some(short.values(), 5)}."
        for split, dataset in scored.items()
        if (short := short_ones(dataset))
    ]
    if not (short := short_ones(train)):
        return train, notices
    if not config.data.skip_short or len(short) == len(train):
        raise UserError(
            f"{train.path} has utterances with too few frames for their text, after the model's "
            f"strides: {some(short.values(), 5)}. Mend them, lower a stride, or leave them out "
            "with --set data.skip_short=true."
        )
    notices.append(f"Left out, with too few frames for their text: {some(short.values(), 100)}.")
    return train.select(np.setdiff1d(np.arange(len(train)), list(short))), notices


def _metric(config: Config, task: Task) -> str:
    metric = config.validation.metric or next(iter(task.criteria))
    if metric not in task.criteria:
        raise SettingError(
            "validation.metric", f"is {metric!r}, but this dataset has: {some(task.criteria)}."
        )
    return metric


def assign_roles(config: Config, nodes: Nodes, has_scoring: bool) -> Roles:
    """One process is the server and worker 1 at once."""
    ranks = sum(map(len, nodes))
    tester = _tester(ranks, has_scoring) if config.validation.tester else None
    teams = {}
    if config.easgd.mode == "hierarchical":
        # The server's node gets a leader too, or each of its workers would weigh as much as a node.
        free = ([rank for rank in node if rank not in (0, tester)] for node in nodes)
        teams = {node[0]: tuple(node[1:]) for node in free if len(node) > 1}
    workers = (rank for rank in range(1, max(ranks, 2)) if rank != tester and rank not in teams)
    return Roles(tuple(workers), tester, teams)


def _tester(ranks: int, has_scoring: bool) -> int:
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
    return ranks - 1
