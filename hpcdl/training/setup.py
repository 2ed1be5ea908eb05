"""Rank 0 checks what the user asked for, turns it into a job, and finds the state to start from."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace as changed

from hpcdl.checkpoint.model import ModelSpec, ModuleSpec
from hpcdl.checkpoint.run_dir import check_folder, find_model
from hpcdl.config import Config, SettingError, load_config
from hpcdl.data.augmentation import check_augmentation
from hpcdl.data.batchers import choose_batcher
from hpcdl.data.dataset import Dataset, hold_out
from hpcdl.data.fitting import fit_class_weights, fit_inputs, fit_targets
from hpcdl.data.labels import alphabet
from hpcdl.data.manifest import Schema, target_names
from hpcdl.data.provenance import Seen
from hpcdl.data.scaling import Scaling
from hpcdl.easgd.centre import elastic_strength
from hpcdl.engine.job import Job, Nodes, Part, StartingPoint
from hpcdl.engine.protocol.messages import Split
from hpcdl.errors import UserError, import_extra, some
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.native.stored import load_model
from hpcdl.state import host_memory
from hpcdl.tasks.transcribe import frames_needed
from hpcdl.training.definitions import Definition, definition_of
from hpcdl.training.evaluator import items_per_piece
from hpcdl.training.fine_tuning import inherited
from hpcdl.training.given_settings import with_given, without_effect
from hpcdl.training.leaks import between_splits, with_earlier_training
from hpcdl.training.learnability import (
    about_labels,
    check_criterion,
    checked_settings,
    weights_by_position,
)
from hpcdl.training.request import Request
from hpcdl.training.resuming import resumed


class Roles(NamedTuple):
    workers: tuple[int, ...]
    tester: int | None
    teams: dict[int, tuple[int, ...]]


def prepare(request: Request, ranks: int, nodes: Nodes | None = None) -> Job:
    """Raises a UserError for anything wrong with config or data. It writes nothing.

    Without `nodes`, all ranks count as being on one.
    """
    config = load_config(request.config, request.overrides)
    heartbeat.report(silent_seconds=config.faults.silent_seconds)
    check_folder(request.out, request.resume, config.train.epochs)
    try:
        with ExitStack() as datasets:
            return _prepare(request, config, nodes or [range(ranks)], datasets)
    except SettingError as error:
        raise error.located(request.config, request.overrides) from error


def starting_point(request: Request, job: Job) -> tuple[Job, StartingPoint]:
    """The job takes over what its weights were trained with, and says what it did."""
    check_server_memory(job)
    job, progress = resumed(job)
    source, seed = None, job.config.train.seed
    if request.init_from and not progress:
        source = load_model(path := find_model(request.init_from, "best"))
        spec, notices = inherited(job.spec, source.spec)
        job = replace(job, spec=replace(spec, trained_on=(*source.spec.trained_on, None)))
    definition = definition_of(job.spec)
    if progress:
        state = progress.centre.state
    elif source:
        state, fresh = definition.fine_tuned(source, path, seed)
        rest = f", except for layer(s) {some(fresh)}, which start afresh" if fresh else ""
        notices = [*job.notices, f"The weights are from {path}{rest}.", *notices]
        job = replace(job, frozen_from=bytes(path.absolute()), notices=notices)
    else:
        state = definition.initial_state(seed)
    if job.frozen_from:
        definition.load_frozen(Path(os.fsdecode(job.frozen_from)))
    frozen = list(definition.frozen())  # the rest of a module is let go
    job = replace(_with_provenance(job), fingerprint=job.fingerprint | definition.fingerprint())
    return job, StartingPoint(state, progress, lambda: frozen)


def _with_provenance(job: Job) -> Job:
    """Records this training as the model's last, and compares the scored data with the others."""
    earlier, warnings = job.spec.trained_on[:-1], [*job.warnings]
    with ExitStack() as datasets:
        own = Seen.of(datasets.enter_context(job.train.open(job.spec.schema)))
        for split, dataset in job.open_scored(datasets).items() if earlier else ():
            warnings += with_earlier_training(earlier, dataset, split)
    return replace(job, spec=replace(job.spec, trained_on=(*earlier, own)), warnings=warnings)


def check_server_memory(job: Job) -> None:
    """Of the copies that grow with the workers."""
    if job.config.easgd.mode != "sync" and (needed := job.copies_bytes()) > (
        memory := host_memory()
    ):
        raise UserError(
            f"the server would keep the parameters of {job.members} ranks, which takes "
            f"{needed / 2**30:,.1f} GiB, and there are {memory / 2**30:,.1f}. Set easgd.mode to "
            '"hierarchical" or "sync", or use fewer workers.'
        )


def _prepare(request: Request, config: Config, nodes: Nodes, datasets: ExitStack) -> Job:
    def checked(path: Path) -> Dataset:
        dataset = datasets.enter_context(Dataset(path))
        dataset.store.check()
        return dataset

    train = checked(request.data)
    schema = train.conformed(train.schema).schema  # refuses unlabelled data
    if schema.task == "regress" and config.loss.name == "binary":
        train = train.conformed(schema := changed(schema, task="multilabel"))
    if schema.has_classes and len(schema.classes) < 2:
        raise UserError(f"{train.path} has only the class {some(schema.classes)}. It needs two.")
    given: dict[Split, Path | None] = {"valid": request.valid, "test": request.test}
    scored = {split: checked(path).conformed(schema) for split, path in given.items() if path}
    warnings = [*between_splits(train, scored), *import_warnings(train, *scored.values())]
    if request.fold:
        scored = {split: train.select(items) for split, items in request.fold.scored.items()}
        train = train.select(request.fold.train)
    elif config.validation.fraction and "valid" not in scored:
        train, scored["valid"] = hold_out(train, config.validation.fraction, config.train.seed)

    if config.validation.patience and "valid" not in scored:
        raise SettingError("validation.patience", "needs --valid or validation.fraction.")
    is_cross_entropy = schema.has_classes and config.loss.name in (None, "cross_entropy", "binary")
    if config.loss.label_smoothing and not is_cross_entropy:
        raise SettingError(
            "loss.label_smoothing", 'is only for the loss "cross_entropy". Set it to 0.'
        )
    if request.callback and "valid" not in scored:
        raise UserError("the callback is for validations. Give `valid` or validation.fraction.")
    keys, workers = request.overrides.keys(), assign_roles(config, nodes, bool(scored)).workers
    config, notices = with_given(config, keys, len(workers), schema.regressed)
    notices += without_effect(config, keys, schema, has_valid=bool(request.valid))
    roles = checked_roles(config, nodes, has_scoring=bool(scored))
    definition = definition_of(spec_of(config, train))
    config = _with_metric(definition.resolved(with_batcher(config, schema)), definition)
    notices += weights_by_position(config, schema.classes or target_names(schema))
    notices += about_labels(config, train, scored)
    check_criterion(config, definition.spec, scored.get("valid"), definition.own_metrics()[0])
    warnings += checked_settings(config, definition.spec, train)
    warnings += definition.checked(min(config.batch.size, train.samples), train.manifest.weighted)
    if config.train.freeze and not (request.init_from or request.resume or config.model.name):
        warnings.append("train.freeze keeps those layers at random weights. Give --init-from.")
    if schema.task == "transcribe":
        train, more = _without_short(train, scored, definition, config)
        notices += more
    steps = round(train.lengths.mean()) if schema.kind == "utterances" else 1
    _, needs_all_outputs = definition.own_metrics()
    longest = max(map(len, scored.values()), default=1)
    return Job(
        config=config,
        spec=replace(definition.spec, input_scaling=fit_inputs(train, config.data)),
        layout=definition.layout,
        model_table=definition.describe(),
        flops_per_sample=definition.training_flops(steps),
        train=Part.of(train),
        scored={split: Part.of(dataset) for split, dataset in scored.items()},
        row_bytes=train.store.row_bytes,
        **roles._asdict(),
        notices=notices,
        warnings=warnings,
        out=bytes(request.out),
        resume=request.resume,
        saves_at_end=not request.is_in_study,
        piece=longest if needs_all_outputs else items_per_piece(definition.spec),
        # The frozen parameters' values are known only once the starting point is.
        fingerprint={
            k: v if isinstance(v, str) else None for k, v in definition.fingerprint().items()
        },
    )


def import_warnings(*datasets: Dataset) -> list[str]:
    """Whoever trains may not be who imported, and `ShardWriter` prints nothing."""
    found = ((d.path, each) for d in datasets for each in d.manifest.account.warnings())
    warnings = [f"{path} was imported with {each}" for path, each in found]
    warnings += (
        f"{each.path} has categories that the training data lacks, which count as none of those "
        f"that it has: {some(each.unknown_categories)}."
        for each in datasets
        if each.unknown_categories
    )
    return [*dict.fromkeys(warnings)]


def checked_roles(config: Config, nodes: Nodes, has_scoring: bool) -> Roles:
    """Refuses exchanges that cannot work on these ranks."""
    easgd = config.easgd
    if easgd.mode == "sync" and easgd.wire == "bfloat16":
        raise SettingError(
            "easgd.wire", 'must be "float32", "int8" or "int4" in synchronous rounds.'
        )
    if easgd.alpha and (easgd.outer_lr or easgd.outer_momentum is not None):
        raise SettingError(
            "easgd.alpha",
            "is the elastic's strength, but easgd.outer_lr or outer_momentum gives the centre an "
            "optimiser in place of the elastic. Remove one or the other.",
        )
    if easgd.mode == "hierarchical" and config.train.repeatable:
        raise SettingError("train.repeatable", 'needs an easgd.mode of "async" or "sync".')
    if config.train.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    roles = assign_roles(config, nodes, has_scoring)
    elastic_strength(easgd, len(roles.workers))
    return roles


def spec_of(config: Config, train: Dataset) -> ModelSpec:
    """All but the inputs' scaling, which is slow to fit, and so waits until the rest is checked."""
    schema, model = train.schema, config.model
    if model.name and config.layers:
        raise SettingError("model.name", "takes the place of [[layers]]. Remove one or the other.")
    if model.options and not model.name:
        raise SettingError("model.options", "needs model.name.")
    seed, frozen = config.train.seed, tuple(map(str, config.train.freeze))
    module = (
        ModuleSpec(model.name, model.options or {}, seed, frozen=frozen) if model.name else None
    )
    moves = config.augment.shift or config.augment.flip
    if schema.task == "transcribe":
        schema = changed(schema, classes=alphabet(train.sequences))
    return ModelSpec(
        config.layers,
        schema,
        input_scaling=Scaling.identity(),
        target_scaling=fit_targets(train, by_channel=bool(moves)),
        class_weights=fit_class_weights(train, config.loss.class_weights),
        window=min(config.batch.length, int(train.lengths.max(initial=1))),
        beam=config.decode.beam,
        longest_text=max((len(each.text or "") for each in train.sequences), default=0),
        module=module,
    )


def with_batcher(config: Config, schema: Schema) -> Config:
    batcher = choose_batcher(config.batch.batcher, schema.kind)
    check_augmentation(config.augment, schema)
    return changed(config, batch=changed(config.batch, batcher=batcher))


def _without_short(
    train: Dataset, scored: dict[Split, Dataset], definition: Definition, config: Config
) -> tuple[Dataset, list[str]]:
    """An utterance with fewer output frames than its text needs would have an infinite loss."""

    def short_ones(dataset: Dataset) -> dict[int, str]:
        needed = np.array([frames_needed(each.text or "") for each in dataset.sequences])
        frames = definition.output_steps(dataset.lengths, needed)
        return {
            item: f"{dataset.sequences[item].name} (needs {needed[item]}, has {frames[item]})"
            for item in np.flatnonzero(needed > frames).tolist()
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


def _with_metric(config: Config, definition: Definition) -> Config:
    known = [*definition.spec.task().all_criteria(), *definition.own_metrics()[0]]
    metric = config.validation.metric or known[0]
    if metric not in known:
        raise SettingError(
            "validation.metric", f"is {metric!r}, but this dataset has: {some(known)}."
        )
    return changed(config, validation=changed(config.validation, metric=metric))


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
