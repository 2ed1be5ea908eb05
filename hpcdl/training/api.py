"""`hpcdl.train`. Under MPI every rank calls it."""

from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from hpcdl.config import ConfigSource
from hpcdl.engine.job import Callback
from hpcdl.errors import UserError
from hpcdl.files import PathLike
from hpcdl.launch.preemption import listening
from hpcdl.launch.spawning import spawn
from hpcdl.mpi.launcher import must_launch
from hpcdl.recipes import config_path
from hpcdl.training.loop import run
from hpcdl.training.request import Request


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
    """Trains a model into the new folder `out`, and returns what its summary.json holds.

    `config` is a TOML file, a recipe's name, or a dict of the same tables.
    `overrides` maps keys such as "train.epochs" to values. Under mpirun or srun every rank must
    call this: rank 0 gets the summary and the others None, and a refusal is raised on all.
    A run that a signal or deadline stops raises `Interrupted`, and goes on with `resume`.

    `ranks` starts so many, as -n does. `callback` is given a dict of "epochs", "metrics" and "best"
    after each validation, and ends the run early by returning True.
    """
    if ranks is not None and (not isinstance(ranks, Integral) or ranks < 1):
        raise UserError(f"ranks must be a whole number from 1, not {ranks!r}.")
    if callback is not None and not callable(callback):
        raise UserError(f"the callback must be a function, not {callback!r:.80}.")
    request = Request(
        config=config_source(config),
        data=Path(data),
        out=Path(out),
        valid=None if valid is None else Path(valid),
        test=None if test is None else Path(test),
        overrides=overrides or {},
        resume=resume,
        init_from=None if init_from is None else Path(init_from),
        callback=callback,
    )
    if ranks and must_launch(ranks, "`ranks`"):
        return spawn(request, int(ranks), quiet)
    with listening():
        return run(request, quiet)


def config_source(config: PathLike | Mapping[str, Any]) -> ConfigSource:
    return config if isinstance(config, Mapping) else config_path(Path(config))
