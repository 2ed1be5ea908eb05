"""Finds the checkpoint that a run resumes from, and fits the job to it."""

import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hpcdl.checkpoint.fingerprint import FINGERPRINT
from hpcdl.checkpoint.format import Checkpoint, as_snapshot
from hpcdl.checkpoint.hdf5 import is_whole
from hpcdl.checkpoint.model import Model
from hpcdl.checkpoint.optimizers import find_optimizers, has_workers
from hpcdl.checkpoint.restore import identity, refuse_changes, restore
from hpcdl.checkpoint.run_dir import checkpoint_paths, kept_folder, last_finished, model_path
from hpcdl.config import load_config
from hpcdl.data.alignment import align
from hpcdl.data.provenance import Seen
from hpcdl.engine.job import Job
from hpcdl.engine.protocol.ledger import LedgerState
from hpcdl.engine.protocol.scoring import CentreSnapshot
from hpcdl.engine.protocol.server import Progress
from hpcdl.errors import UserError, prefixed
from hpcdl.monitor.records import CONFIG, History, is_run, read_summary
from hpcdl.native.stored import load_model

REFUSAL = "the run cannot be resumed: "


def resumed(job: Job) -> tuple[Job, Progress | None]:
    """Returns the job unchanged, unless it is to resume and has something to resume from.

    Raises:
        UserError: If the checkpoint is of other settings or data, or all checkpoints are damaged.
    """
    out, finished = job.folder, last_finished(job.folder)
    if not job.resume:
        return job, None
    if not (latest := _latest_checkpoint(job, finished)):
        why = "has no checkpoint yet" if is_run(out) else "is new"
        notice = f"{out} {why}, so the run starts from the beginning."
        return replace(job, notices=[*job.notices, notice]), None
    path, checkpoint, optimizers, notices = latest

    progress, unit = checkpoint.progress, "steps" if job.config.train.steps else "epochs"
    if (before := checkpoint.identity[f"train.{unit}"]) < job.config.train.budget:
        progress = replace(progress, scores_without_gain=0)
        notices.append(
            f"The run is extended from {before} {unit}, and its rate follows the longer schedule."
        )
        if finished == out:
            notices[-1] += f" Its earlier models and summary are in {kept_folder(out)}."
    saved, spec = checkpoint.spec, job.spec
    if spec.schema.task:
        with prefixed(REFUSAL):
            if {spec.schema.task, saved.schema.task} == {"regress", "multilabel"}:
                raise UserError('loss.name may not change to or from "binary". Put it back.')
            align(job.train.path, spec.schema, saved.schema)
        spec = spec.ordered_like(saved)
    job = replace(
        job,
        spec=replace(
            spec,
            input_scaling=saved.input_scaling,
            target_scaling=saved.target_scaling,
            trained_on=saved.trained_on,
        ),
        frozen_from=bytes(path.absolute()),
        optimizers_from=[bytes(each.absolute()) for each in optimizers],
        notices=[*job.notices, *notices],
    )
    return job, progress


def _latest_checkpoint(
    job: Job, finished: Path | None
) -> tuple[Path, Checkpoint, list[Path], list[str]] | None:
    """Its file, its contents, each worker's optimiser file, and what to tell the user."""
    final_samples = (read_summary(finished) or {})["samples"] if finished else 0
    paths = checkpoint_paths(job.folder)
    if job.script:
        paths = _with_workers(paths)
    if paths:
        path, checkpoint, notices = restore(paths, job.layout, job.identity(), job.is_centre_held)
        if checkpoint.progress.centre.samples >= final_samples:
            optimizers, notice = find_optimizers(job.folder, path, len(job.workers))
            return path, checkpoint, optimizers, [*notices, notice]
    if not finished:
        return None
    path = model_path(finished, "final")
    notice = f"Resuming from {path}, with optimisers that start afresh."
    return path, _checkpoint_of_models(job, finished), [], [notice]


def _with_workers(paths: list[Path]) -> list[Path]:
    """Leaves out the newest checkpoints, if a script's workers could not save their state."""
    for index, path in enumerate(paths):
        if is_whole(path) and has_workers(path) is not False:
            return [*(each for each in paths[:index] if not is_whole(each)), *paths[index:]]
    return [] if any(map(is_whole, paths)) else paths


def _checkpoint_of_models(job: Job, run: Path) -> Checkpoint:
    """Stands in for the last checkpoint, which a large model or an earlier release did not write.

    The best model is scored again.
    """
    summary, start = read_summary(run) or {}, History(run).events("start")[-1]
    final, best = (load_model(model_path(run, name)) for name in ("final", "best"))
    now = {key: value for key, value in job.identity().items() if key != FINGERPRINT}
    then = identity(load_config(run / CONFIG, {}), now["--data"], now["--valid"])
    then["train.epochs"] = start["epochs"]
    for key, split in ("--data", "train"), ("--valid", "valid"):
        part = job.train if split == "train" else job.scored.get("valid")
        if start["samples"].get(split, 0) != (part.samples if part else 0):
            then[key] = "other"
    if seen := final.spec.trained_on[-1]:
        with ExitStack() as datasets:
            own = Seen.of(datasets.enter_context(job.train.open(final.spec.schema)))
        if (own.groups, own.rows) != (seen.groups, seen.rows):
            then["--data"] = "other"
    refuse_changes(now, then)

    def snapshot(model: Model) -> CentreSnapshot:
        with prefixed(f"{REFUSAL}{model_path(run, 'final')} "):
            return as_snapshot(model, job.layout, summary["exchanges"], 0, job.is_centre_held)

    ledger = LedgerState(math.floor(final.epochs), steps=summary.get("steps"))
    unscored = [snapshot(best)] if "valid" in job.scored else []
    counts = summary.get("skipped_samples", 0), summary.get("exchanged_bytes", 0)
    progress = Progress(
        snapshot(final), ledger, summary["train_seconds"], None, 0, unscored, *counts
    )
    return Checkpoint(final.spec, job.layout, then, progress)
