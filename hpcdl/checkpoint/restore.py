"""Where a run starts from: fresh weights, a trained model's, or its own checkpoint."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from hpcdl.backends.base import HostArray
from hpcdl.checkpoint.format import Checkpoint, is_whole, load_checkpoint
from hpcdl.checkpoint.model import load_model
from hpcdl.checkpoint.run_dir import find_model
from hpcdl.checkpoint.saver import checkpoint_paths, identity
from hpcdl.config import SettingError
from hpcdl.easgd.server import Progress
from hpcdl.errors import UserError, some
from hpcdl.monitor.records import is_run
from hpcdl.training.job import Job, Request


@dataclass(frozen=True)
class Origin:
    state: HostArray
    progress: Progress | None = None
    private_state: dict[str, HostArray] = field(default_factory=dict)


def with_origin(request: Request, job: Job) -> tuple[Job, Origin]:
    """The job takes over the scalings that its weights were trained with, and says what it did."""
    if request.resume and (paths := checkpoint_paths(request.out)):
        return _resumed(job, paths)
    if request.resume:
        state = "has no checkpoint yet" if is_run(request.out) else "is new"
        job = _noting(job, f"{request.out} {state}, so the run starts from the beginning.")
    if request.init_from:
        return _fine_tuned(job, find_model(request.init_from, "best"))
    return job, Origin(job.design.architecture().initial_state(job.config.train.seed))


def _noting(job: Job, notice: str) -> Job:
    return replace(job, notices=[*job.notices, notice])


def _resumed(job: Job, paths: list[Path]) -> tuple[Job, Origin]:
    for path in paths:
        if is_whole(path):
            break
        job = _noting(job, f"{path} is damaged, so the one before it is used.")
    else:
        raise UserError(
            f"every checkpoint is damaged: {some(map(str, paths))}. Restore one, or start a new "
            "run, perhaps with --init-from this one's best.h5."
        )
    try:
        checkpoint = load_checkpoint(path)
    except SettingError as error:
        raise error.located(path, {}) from error
    _refuse_changes(job, checkpoint)
    saved, centre = checkpoint.design, checkpoint.progress.centre
    design = replace(
        job.design, input_scaling=saved.input_scaling, target_scaling=saved.target_scaling
    )
    job = _noting(
        replace(job, design=design), f"Resuming from {path}, at epoch {centre.epochs:.2f}."
    )
    return job, Origin(centre.state, checkpoint.progress, checkpoint.private_state)


def _refuse_changes(job: Job, checkpoint: Checkpoint) -> None:
    now, then = identity(job), checkpoint.identity
    for key in now | then:
        if now.get(key) != then.get(key):
            change = f"is {json.dumps(now.get(key))}, but was {json.dumps(then.get(key))}"
            raise UserError(
                f"the run cannot be resumed: {key} {'is other data' if key[0] == '-' else change}. "
                "Put it back, or start a new run, perhaps with --init-from."
            )


def _fine_tuned(job: Job, path: Path) -> tuple[Job, Origin]:
    """Each layer that still has its type and shapes keeps its weights."""
    source, design = load_model(path), job.design
    theirs, ours = source.design.architecture(), design.architecture()
    old, new = source.design.schema, design.schema
    same_outputs = (old.task, old.classes, old.targets) == (new.task, new.classes, new.targets)
    learning = [index for index, layer in enumerate(ours.layers) if layer.tensors]
    state, fresh = ours.initial_state(job.config.train.seed), []
    for index in learning:
        signatures = [
            [
                (type(layer), {k: v.shape for k, v in layer.tensors.items()})
                for layer in each.layers[index : index + 1]
            ]
            for each in (ours, theirs)
        ]
        if signatures[0] != signatures[1] or (index == learning[-1] and not same_outputs):
            fresh.append(str(index))
            continue
        for name in ours.layers[index].tensors:
            ours.view(state, f"{index}.{name}")[...] = theirs.view(source.state, f"{index}.{name}")
    if len(fresh) == len(learning):
        raise UserError(f"--init-from {path} has no layer that fits this model and dataset.")

    if (
        old.shape == new.shape
        and source.design.input_scaling.per_sequence == design.input_scaling.per_sequence
    ):
        design = replace(design, input_scaling=source.design.input_scaling)
    if same_outputs:
        design = replace(design, target_scaling=source.design.target_scaling)
    rest = f", except for layer(s) {some(fresh)}, which start afresh" if fresh else ""
    return _noting(replace(job, design=design), f"The weights are from {path}{rest}."), Origin(
        state
    )
