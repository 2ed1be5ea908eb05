"""Checks a config and its datasets on rank 0, and gives them to the builder of jobs."""

import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec.structs import replace as changed

from hpcdl.checkpoint.model import ModelSpec, ModuleSpec
from hpcdl.checkpoint.run_dir import check_folder
from hpcdl.config import Config, SettingError, load_config, tables_of
from hpcdl.data.augmentation import check_augmentation
from hpcdl.data.batchers import choose_batcher
from hpcdl.data.dataset import Dataset
from hpcdl.data.fitting import fit_class_weights, fit_inputs, fit_targets, with_medians
from hpcdl.data.labels import alphabet
from hpcdl.data.manifest import Schema, target_names
from hpcdl.data.scaling import Scaling
from hpcdl.data.splitting import Copies, hold_out
from hpcdl.engine.job import Job, Nodes, Part
from hpcdl.engine.program import StartingPoint
from hpcdl.engine.protocol.messages import Split
from hpcdl.errors import UserError, some
from hpcdl.monitor.records import CONFIG
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.tasks.transcribe import frames_needed
from hpcdl.training.builder import Inputs, build_job, find_start
from hpcdl.training.definitions import Definition, definition_of
from hpcdl.training.evaluator import items_per_piece
from hpcdl.training.leaks import separated, with_stored_leaks
from hpcdl.training.learnability import (
    about_labels,
    check_criterion,
    checked_settings,
    weights_by_position,
)
from hpcdl.training.overrides import without_alternatives, without_effect
from hpcdl.training.request import Request


def prepare(
    request: Request, ranks: int, nodes: Nodes | None = None, gigabits: float = math.inf
) -> Job:
    """Turns a request into a job. It writes nothing.

    Args:
        request: What the user asked for.
        ranks: How many ranks the run has.
        nodes: The ranks of each node. Without it, all count as being on one.
        gigabits: The speed of the link between the nodes.

    Raises:
        UserError: For anything that is wrong with the config, the data or the run's folder.
    """
    config = load_config(request.config, request.overrides)
    config = without_alternatives(config, request.overrides.keys())
    heartbeat.report(silent_seconds=config.faults.silent_seconds)
    check_folder(request.out, request.resume, config.train.budget)
    if request.resume and (request.out / CONFIG).is_file():
        config = with_stored_leaks(
            config, tables_of(request.out / CONFIG).get("data", {}), "allow_leaks"
        )
    try:
        with ExitStack() as datasets:
            inputs = _checked_inputs(request, config, datasets)
        job = build_job(inputs, nodes or [range(ranks)], gigabits, request.out, request.resume)
    except SettingError as error:
        raise error.located(request.config, request.overrides) from error
    return replace(job, saves_at_end=not request.is_in_study)


def starting_point(request: Request, job: Job) -> tuple[Job, StartingPoint]:
    return find_start(job, definition_of, request.init_from)


def open_checked(path: Path, datasets: ExitStack) -> Dataset:
    dataset = datasets.enter_context(Dataset(path))
    dataset.store.check()
    return dataset


def _open_splits(
    request: Request, config: Config, datasets: ExitStack
) -> tuple[Dataset, dict[Split, Dataset], list[str]]:
    """The data to train on, the data to score, and warnings about them."""
    train = open_checked(request.data, datasets)
    schema = train.conformed(train.schema).schema  # refuses unlabelled data
    if schema.task == "regress" and config.loss.name == "binary":
        train = train.conformed(schema := changed(schema, task="multilabel"))
    if schema.has_classes and len(schema.classes) < 2:
        raise UserError(f"{train.path} has only the class {some(schema.classes)}. It needs two.")
    given: dict[Split, Path | None] = {"valid": request.valid, "test": request.test}
    scored = {
        k: open_checked(path, datasets).conformed(schema) for k, path in given.items() if path
    }
    copies, allow_leaks = Copies(train), config.data.allow_leaks
    scored, warnings = separated(copies, scored, allow_leaks)
    warnings += import_warnings(train, *scored.values())
    if request.fold:
        scored = {split: train.select(items) for split, items in request.fold.scored.items()}
        train = train.select(request.fold.train)
    elif config.validation.fraction and "valid" not in scored:
        fraction, seed = config.validation.fraction, config.train.seed
        train, scored["valid"] = hold_out(train, fraction, seed, allow_leaks, copies)
    if config.validation.patience and "valid" not in scored:
        raise SettingError("validation.patience", "needs --valid or validation.fraction.")
    if request.callback and "valid" not in scored:
        raise UserError("the callback is for validations. Give `valid` or validation.fraction.")
    train = with_medians(train)
    return train, {k: each.conformed(train.schema) for k, each in scored.items()}, warnings


def _checked_inputs(request: Request, config: Config, datasets: ExitStack) -> Inputs:
    train, scored, warnings = _open_splits(request, config, datasets)
    schema = train.schema
    is_cross_entropy = schema.has_classes and config.loss.name in (None, "cross_entropy", "binary")
    if config.loss.label_smoothing and not is_cross_entropy:
        raise SettingError(
            "loss.label_smoothing", 'is only for the loss "cross_entropy". Set it to 0.'
        )
    notices = [*without_effect(config, request.overrides.keys(), schema, bool(request.valid))]
    definition = definition_of(spec_of(config, train))
    config = _with_metric(
        definition.resolved(with_batcher(_dividing_total(config), schema)), definition
    )
    own_metrics, needs_all_outputs = definition.own_metrics()
    notices += weights_by_position(config, schema.classes or target_names(schema))
    notices += about_labels(config, train, scored)
    check_criterion(config, definition.spec, scored.get("valid"), own_metrics)
    warnings += checked_settings(config, definition.spec, train)
    warnings += definition.checked(min(config.batch.size, train.samples), train.manifest.weighted)
    if config.train.freeze and not (request.init_from or request.resume or config.model.name):
        warnings.append("train.freeze keeps those layers at random weights. Give --init-from.")
    if schema.task == "transcribe":
        train, more = _without_short(train, scored, definition, config)
        notices += more
    steps = round(train.lengths.mean()) if schema.kind == "utterances" else 1
    longest = max(map(len, scored.values()), default=1)
    return Inputs(
        config,
        definition,
        replace(definition.spec, input_scaling=fit_inputs(train, config.data)),
        Part.of(train),
        {split: Part.of(dataset) for split, dataset in scored.items()},
        notices,
        warnings,
        piece=longest if needs_all_outputs else items_per_piece(definition.spec),
        flops_per_sample=definition.training_flops(steps),
    )


def import_warnings(*datasets: Dataset) -> list[str]:
    """Whoever trains may not be who imported, and `ShardWriter` prints nothing."""
    found = ((d.path, each) for d in datasets for each in d.manifest.import_report.warnings())
    warnings = [f"{path} was imported with {each}" for path, each in found]
    warnings += (
        f"{each.path} has categories that the training data lacks, which count as none of those "
        f"that it has: {some(each.unknown_categories)}."
        for each in datasets
        if each.unknown_categories
    )
    return [*dict.fromkeys(warnings)]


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


def _dividing_total(config: Config) -> Config:
    """Lowers batch.size to a divisor of batch.total. Whole batches are what workers share."""
    total, size = config.batch.total, config.batch.size
    if not total:
        return config
    divisor = next(each for each in range(min(size, total), 0, -1) if total % each == 0)
    if 4 * divisor < min(size, total):
        raise SettingError(
            "batch.total",
            f"is {total}, which has no divisor near batch.size. Make it a multiple of {size}.",
        )
    return changed(config, batch=changed(config.batch, size=divisor))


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
