"""Turns `hpcdl submit`'s options into a submission, checked before it waits in the queue."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from msgspec.structs import replace

from hpcdl.cluster.submission import Submission
from hpcdl.config import SlurmSettings, load_config
from hpcdl.errors import UserError
from hpcdl.recipes import config_path
from hpcdl.run.job import Request
from hpcdl.run.origin import with_origin
from hpcdl.run.preparation import prepare
from hpcdl.run.records import is_alive


def training_job(
    config: Path,
    overrides: Mapping[str, Any],
    resume: bool,
    plugins: Sequence[str],
    nodes: int,
    workers_per_node: int,
    time: str,
    launcher: str | None,
    restarts: int,
    check: bool,
    **options: Any,
) -> Submission:
    flags = {key: options.pop(key) for key in SlurmSettings.__struct_fields__}
    paths: dict[str, Any] = {
        name: path.absolute() if path else None for name, path in options.items()
    }
    loaded = load_config(config_path(config), overrides)
    settings = _with_flags(loaded.slurm, flags)
    if settings.gpus_per_node and loaded.train.device == "auto":
        overrides = {**overrides, "train.device": "cuda"}  # GPUs that were paid for must be used
    request = Request(config_path(config), overrides=overrides, resume=resume, **paths)
    arguments = [
        ["train", str(config.absolute() if config.is_file() else config), "--resume"],
        *([f"--{name.replace('_', '-')}", str(path)] for name, path in paths.items() if path),
        *(["--set", _assignment(key, value)] for key, value in overrides.items()),
        *(["--plugin", name] for name in plugins),
    ]
    submission = Submission(
        arguments, request.out, nodes, workers_per_node, time, settings, launcher, restarts
    )
    if check:
        if is_alive(request.out):
            raise UserError(f"{request.out} is in use by another job. Choose another --out.")
        with_origin(request, prepare(request, submission.ranks))
    return submission


def _with_flags(settings: SlurmSettings, flags: dict[str, Any]) -> SlurmSettings:
    """A flag replaces the config's value, but adds to its lists."""
    for key in "setup", "sbatch":
        flags[key] = (*getattr(settings, key), *flags[key])
    settings = replace(settings, **{k: v for k, v in flags.items() if v is not None})
    gpus = str(settings.gpus_per_node)
    if not re.fullmatch(r"([\w.-]+:)?\d+", gpus):
        raise UserError(f"--gpus-per-node {gpus!r} is not a count, or a type and count as a100:4.")
    for option in settings.sbatch:
        if not option.startswith("-"):
            raise UserError(f"--sbatch {option!r} must start with a dash, as --qos=long does.")
    return replace(settings, gpus_per_node=0) if gpus == "0" else settings


def _assignment(key: str, value: Any) -> str:
    return f"{key}={_inline_toml(value)}"


def _inline_toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{_inline_toml(key)} = {_inline_toml(each)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline_toml, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").strip()
