"""The one builder of a job. A config and a script differ only in the `Inputs` that they give it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcdl.checkpoint.fingerprint import FROZEN
from hpcdl.checkpoint.model import ModelSpec, shared_frozen
from hpcdl.checkpoint.run_dir import find_model
from hpcdl.config import Config, SettingError
from hpcdl.data.provenance import Seen
from hpcdl.engine.job import Job, Nodes, Part
from hpcdl.engine.program import StartingPoint
from hpcdl.engine.protocol.messages import Split
from hpcdl.errors import UserError, import_extra, some
from hpcdl.mpi.grouping import Groups
from hpcdl.native.stored import load_model
from hpcdl.state import host_memory
from hpcdl.training.definitions import Weights, definition_of
from hpcdl.training.fine_tuning import inherited
from hpcdl.training.leaks import with_earlier_training
from hpcdl.training.resuming import resumed


class Inputs(NamedTuple):
    """A model and its data, once they have been checked."""

    config: Config
    model: Weights
    spec: ModelSpec  # the model's, with the inputs' scaling
    train: Part
    scored: dict[Split, Part]
    notices: list[str]
    warnings: list[str]
    piece: int = 1  # items in a scoring lease
    flops_per_sample: float = 0.0


class Roles(NamedTuple):
    workers: tuple[int, ...]
    tester: int | None
    node_workers: dict[int, tuple[int, ...]]


def build_job(
    inputs: Inputs, nodes: Nodes, gigabits: float, out: Path, resume: bool, groups: Groups = ()
) -> Job:
    """Gives each rank its role. It writes nothing.

    Raises:
        SettingError: If the exchanges cannot work on these ranks.
    """
    config = inputs.config
    if config.easgd.mode == "hierarchical" and config.train.repeatable:
        raise SettingError("train.repeatable", 'needs an easgd.mode other than "hierarchical".')
    if config.train.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    if groups and config.validation.tester:
        raise SettingError("validation.tester", "is not for groups, which all validate. Unset it.")
    roles = Roles(tuple(group[0] for group in groups), None, {})
    roles = roles if groups else assign_roles(config, nodes, bool(inputs.scored))
    job = Job(
        config=config,
        spec=inputs.spec,
        layout=inputs.model.layout,
        model_table=inputs.model.describe(),
        flops_per_sample=inputs.flops_per_sample,
        train=inputs.train,
        scored=inputs.scored,
        piece=inputs.piece,
        **roles._asdict(),
        notices=inputs.notices,
        warnings=inputs.warnings,
        out=bytes(out),
        resume=resume,
        fingerprint=inputs.model.fingerprint(),
        nodes=tuple(map(tuple, nodes)),
        link_gigabits=gigabits,
        traits=inputs.model.traits(),
        groups=groups,
    )
    if config.batch.total and job.has_lanes:
        raise SettingError(
            "batch.total",
            "is not for recordings, where each batch continues the one before. Unset it.",
        )
    job.scaled_settings()  # which refuses a strategy that would diverge
    return job


def find_start(
    job: Job, model_of: Callable[[ModelSpec], Weights], init_from: Path | None = None
) -> tuple[Job, StartingPoint]:
    """Finds the weights to start from: a checkpoint's, those of `init_from`, or new ones.

    Returns:
        The job, which has taken over what those weights were trained with, and the weights.

    Raises:
        UserError: If the stored weights do not fit this job, or the server lacks the memory.
    """
    check_server_memory(job)
    job, progress = resumed(job)
    model: Weights
    if progress:
        model, state = model_of(job.spec), progress.centre.state
    elif init_from:
        source = load_model(path := find_model(init_from, "best"))
        spec, notices = inherited(job.spec, source.spec)
        spec = replace(spec, trained_on=(*source.spec.trained_on, None))
        model = definition = definition_of(spec)
        state, fresh = definition.fine_tuned(source, path, job.config.train.seed)
        rest = f", except for layer(s) {some(fresh)}, which start afresh" if fresh else ""
        notices = [*job.notices, f"The weights are from {path}{rest}.", *notices]
        job = replace(job, spec=spec, frozen_from=bytes(path.absolute()), notices=notices)
    else:
        model = model_of(job.spec)
        state = model.initial_state(job.config.train.seed)
    if job.frozen_from:
        model.load_frozen(Path(os.fsdecode(job.frozen_from)))
    job = replace(job, fingerprint=model.fingerprint(has_frozen=True))
    return _with_provenance(job), StartingPoint(state, progress, model.frozen())


def find_group_start(job: Job) -> tuple[Job, StartingPoint]:
    """The same on a server that has no model. Unless the run resumes, the first group has it."""
    check_server_memory(job)
    job, progress = resumed(job)
    state = np.zeros(0 if job.is_centre_held else job.layout.size, np.float32)
    has_frozen = any(name.startswith(FROZEN) for name in job.fingerprint)
    frozen = shared_frozen(job.folder, job.fingerprint) if has_frozen else tuple
    return _with_provenance(job), StartingPoint(state, progress, frozen)


def _with_provenance(job: Job) -> Job:
    """Records this training as the model's last, and compares the scored data with the others."""
    if not job.train.path:  # a script's own dataset
        return job
    earlier, warnings = job.spec.trained_on[:-1], [*job.warnings]
    with ExitStack() as datasets:
        own = Seen.of(datasets.enter_context(job.train.open(job.spec.schema)))
        for split, dataset in job.open_scored(datasets).items() if earlier else ():
            warnings += with_earlier_training(earlier, dataset, split, job.config.data.allow_leaks)
    return replace(job, spec=replace(job.spec, trained_on=(*earlier, own)), warnings=warnings)


def check_server_memory(job: Job) -> None:
    """Refuses a job whose copies of the members' parameters would not fit on rank 0."""
    needed, memory = job.copies_bytes(), host_memory()
    if needed > memory:
        raise UserError(
            f"the server would keep the parameters of {job.members} ranks, which takes "
            f"{needed / 2**30:,.1f} GiB, and there are {memory / 2**30:,.1f}. Set easgd.mode to "
            '"rounds" or "hierarchical", or use fewer workers.'
        )


def assign_roles(config: Config, nodes: Nodes, has_scoring: bool) -> Roles:
    """A single process is the server and worker 1 at once."""
    ranks = sum(map(len, nodes))
    tester = _tester(ranks, has_scoring) if config.validation.tester else None
    led = {}
    if config.easgd.mode == "hierarchical":
        # The server's node gets a leader too, or each of its workers would weigh as much as a node.
        free = ([rank for rank in node if rank not in (0, tester)] for node in nodes)
        led = {node[0]: tuple(node[1:]) for node in free if len(node) > 1}
    workers = (rank for rank in range(1, max(ranks, 2)) if rank != tester and rank not in led)
    return Roles(tuple(workers), tester, led)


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
