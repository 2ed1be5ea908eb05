"""Turns `hpcdl submit`'s options into a submission, checked before it waits in the queue."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w
from msgspec.structs import replace as changed

from hpcdl.cluster.submission import Submission
from hpcdl.config import SlurmSettings, load_config
from hpcdl.errors import UserError
from hpcdl.files import text_encoding
from hpcdl.monitor.records import is_alive
from hpcdl.recipes import config_path
from hpcdl.study.crossval import unfinished_runs
from hpcdl.study.folder import run_folder
from hpcdl.training.job import Request
from hpcdl.training.setup import prepare, starting_point


def training_job(
    request: Request,
    study: Mapping[str, Any],
    plugins: Sequence[str],
    flags: dict[str, Any],
    check: bool,
    **sizes: Any,
) -> Submission:
    """`study` has `crossval`'s options, and is empty for one run. `flags` are of [slurm]."""
    assert isinstance(request.config, Path)
    given, request = request.config, replace(request, config=config_path(request.config))
    config = load_config(request.config, request.overrides)
    settings = _with_flags(config.slurm, flags)
    if settings.gpus_per_node and config.train.device == "auto":  # GPUs paid for must be used
        request = replace(request, overrides={**request.overrides, "train.device": "cuda"})
    paths = {name: getattr(request, name) for name in ("data", "valid", "test", "init_from", "out")}
    arguments = [
        ["crossval", str(given)] if study else ["train", str(given), "--resume"],
        *([f"--{k.replace('_', '-')}", str(v)] for k, v in {**paths, **study}.items() if v),
        *(["--set", f"{key}={_inline_toml(value)}"] for key, value in request.overrides.items()),
        *(["--plugin", name] for name in plugins),
        *(["--encoding", name] for name in [text_encoding.get()] if name),
    ]
    sizes["has_leaders"] = config.easgd.mode == "hierarchical"
    submission = Submission(arguments, request.out.absolute(), settings=settings, **sizes)
    if study:
        submission.script()  # what it refuses must leave no study behind
        return _as_array(submission, request, study, check)
    if check:
        if is_alive(request.out):
            raise UserError(f"{request.out} is in use by another job. Choose another --out.")
        starting_point(request, prepare(request, submission.ranks))
    return submission


def _as_array(
    submission: Submission, request: Request, study: Mapping[str, Any], check: bool
) -> Submission:
    if request.valid or request.test or request.init_from:
        raise UserError("--folds splits --data, and so takes no --valid, --test or --init-from.")
    tasks: Sequence[int] = range(study["folds"] * study["seeds"])
    if check and not (tasks := unfinished_runs(request, submission.ranks, **study)):
        raise UserError(f"every run of {request.out} is done. `hpcdl report` gives its scores.")
    runs = {task: run_folder(submission.out, study["folds"], task) for task in tasks}
    return replace(submission, array=runs)


def _with_flags(settings: SlurmSettings, flags: dict[str, Any]) -> SlurmSettings:
    """A flag replaces the config's value, but adds to its lists."""
    for key in "setup", "sbatch":
        flags[key] = (*getattr(settings, key), *flags[key])
    settings = changed(settings, **{k: v for k, v in flags.items() if v is not None})
    gpus = str(settings.gpus_per_node)
    if not re.fullmatch(r"([\w.-]+:)?\d+", gpus):
        raise UserError(f"--gpus-per-node {gpus!r} is not a count, or a type and count as a100:4.")
    for option in settings.sbatch:
        if not option.startswith("-"):
            raise UserError(f"--sbatch {option!r} must start with a dash, as --qos=long does.")
    return changed(settings, gpus_per_node=0) if gpus == "0" else settings


def _inline_toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{_inline_toml(key)} = {_inline_toml(each)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline_toml, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").strip()
