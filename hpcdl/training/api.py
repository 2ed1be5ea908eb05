"""`hpcdl.train`, the Python form of the `hpcdl train` command."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

from hpcdl.config import Config, ConfigSource, load_config
from hpcdl.engine.job import Callback, is_yes
from hpcdl.errors import UserError
from hpcdl.files import PathLike
from hpcdl.launch.preemption import listening
from hpcdl.monitor.records import read_summary
from hpcdl.mpi.launcher import must_launch
from hpcdl.recipes import config_path
from hpcdl.training.loop import run
from hpcdl.training.request import Request

# The dicts that `register_layer` and its relatives fill, by module and name.
NATIVE_REGISTRIES = [("hpcdl.native.layers.registry", "LAYERS")]
TORCH_REGISTRIES = [
    ("hpcdl.training.definitions", "MODELS"),
    ("hpcdl.torch.objectives", "LOSSES"),
    ("hpcdl.torch.objectives", "METRICS"),
]
Registered: TypeAlias = dict[tuple[str, str], dict[str, Any]]


def train(
    config: PathLike | Mapping[str, Any],
    data: PathLike,
    out: PathLike,
    *,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    init_from: PathLike | None = None,
    quiet: bool = False,
    ranks: int | None = None,
    callback: Callback | None = None,
) -> dict[str, Any] | None:
    """Trains a model. Under mpirun or srun, every rank must call this.

    Args:
        config: A TOML file, the name of a recipe, or a dict with the same tables.
        data: The dataset to train on.
        out: The run's folder. It must be new unless `resume` is set.
        valid: A dataset that is scored during training, to choose the best model.
        test: A dataset that is scored once at the end, with the best model.
        overrides: Values for config keys, such as `{"train.epochs": 10}`.
        resume: Resume from the latest checkpoint in `out`, if there is one.
        init_from: A run or a model file whose weights to start from.
        quiet: Print no progress.
        ranks: Start this many ranks, as `-n` does, and restart them if they are killed.
        callback: Called after each validation with a dict of "epochs", "metrics" and "best".
            It stops the run early by returning True. With `ranks` it runs in the calling thread,
            and under a launcher on rank 0.

    Returns:
        The contents of the run's summary.json. Under a launcher, ranks other than 0 get None.

    Raises:
        UserError: The arguments, the config or the data are invalid. Every rank raises it.
        Interrupted: A signal or a deadline stopped the run at a checkpoint. Call again with
            `resume=True`.
        HpcdlError: Training failed, for example because the loss became NaN.
    """
    if ranks is not None and (not isinstance(ranks, Integral) or ranks < 1):
        raise UserError(f"ranks must be a whole number from 1, not {ranks!r}.")
    if callback is not None and not callable(callback):
        raise UserError(f"the callback must be a function, not {callback!r:.80}.")
    request = Request(
        config=config_source(config),
        data=Path(data),
        out=Path(out),
        valid=optional_path(valid),
        test=optional_path(test),
        overrides=overrides or {},
        resume=resume,
        init_from=optional_path(init_from),
        callback=callback,
    )
    if ranks and must_launch(ranks, "`ranks`"):
        return _train_on_new_ranks(request, int(ranks), quiet)
    with listening():
        return run(request, quiet)


def config_source(config: PathLike | Mapping[str, Any]) -> ConfigSource:
    """Turns a recipe's name into its file."""
    return config if isinstance(config, Mapping) else config_path(Path(config))


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def _train_on_new_ranks(request: Request, ranks: int, quiet: bool) -> dict[str, Any] | None:
    # Imported here, so that the ranks of other jobs start sooner.
    from hpcdl.launch.remote_call import call_on_ranks
    from hpcdl.launch.supervisor import Supervisor

    def should_stop(validation: dict[str, Any]) -> bool:
        return request.callback is not None and is_yes(request.callback(validation))

    config = load_config(request.config, request.overrides)
    on_each_rank = partial(
        _train_as_rank,
        replace(request, callback=None),
        _registered(config),
        quiet,
        request.callback is not None,
    )
    supervisor = Supervisor(request.out, silent_seconds=config.faults.silent_seconds)
    call_on_ranks(on_each_rank, ranks, supervisor, should_stop)
    return read_summary(request.out)


def _registered(config: Config) -> Registered:
    """Leaves out PyTorch's registries unless they are needed, as importing them takes seconds."""
    registries = TORCH_REGISTRIES if config.model.name else NATIVE_REGISTRIES
    return {
        (module, name): getattr(sys.modules[module], name)
        for module, name in registries
        if module in sys.modules
    }


def _train_as_rank(
    request: Request,
    registered: Registered,
    quiet: bool,
    has_callback: bool,
    call_back: Callback,
    is_restart: bool,
) -> None:
    for (module, name), entries in registered.items():
        getattr(import_module(module), name).update(entries)
    callback = call_back if has_callback else None
    run(replace(request, callback=callback, resume=request.resume or is_restart), quiet)
