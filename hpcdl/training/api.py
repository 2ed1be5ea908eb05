"""`hpcdl.train`, and several runs in one job. Under MPI every rank calls these."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpcdl.config import ConfigSource
from hpcdl.easgd.messages import Failed
from hpcdl.errors import HpcdlError
from hpcdl.files import PathLike
from hpcdl.mpi.launcher import current_launch, load_mpi
from hpcdl.recipes import config_path
from hpcdl.training.definitions import new_learner
from hpcdl.training.job import Job, Nodes, Outcome, Program, RankRun, Request, StartingPoint
from hpcdl.training.preemption import listening
from hpcdl.training.setup import prepare, starting_point
from hpcdl.training.single_process import run_alone
from hpcdl.transport.serialization import pack, unpack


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
) -> dict[str, Any] | None:
    """Trains a model into the new folder `out`, and returns what its summary.json holds.

    `config` is a TOML file, a recipe's name, or a dict of the same tables.
    `overrides` maps keys such as "train.epochs" to values. Under mpirun or srun every rank must
    call this: rank 0 gets the summary and the others None, and a refusal is raised on all.
    A run that a signal or deadline stops raises `Interrupted`, and goes on with `resume`.
    """
    request = Request(
        config=config_source(config),
        data=Path(data),
        out=Path(out),
        valid=None if valid is None else Path(valid),
        test=None if test is None else Path(test),
        overrides=overrides or {},
        resume=resume,
        init_from=None if init_from is None else Path(init_from),
    )
    with listening():
        return run(request, quiet)


def config_source(config: PathLike | Mapping[str, Any]) -> ConfigSource:
    return config if isinstance(config, Mapping) else config_path(Path(config))


def run(request: Request, quiet: bool) -> dict[str, Any] | None:
    """Trains with the learner that the config names."""

    def start(nodes: Nodes) -> tuple[Job, StartingPoint]:
        return starting_point(request, prepare(request, sum(map(len, nodes)), nodes))

    turns = rank_run(Program(start, new_learner), quiet)
    try:
        turn = next(turns)
        while True:
            try:
                if turn:
                    turn.worker.train(turn.lease)
            except BaseException as error:
                turns.throw(error)
            turn = next(turns)
    except StopIteration as end:
        outcome: Outcome = end.value
    if outcome.failure:
        raise outcome.failure.error()
    return outcome.summary


def rank_run(program: Program, quiet: bool) -> RankRun:
    """Alone or as one of the launcher's ranks."""
    launch = current_launch()
    if launch.size == 1:
        return run_alone(program, quiet)
    load_mpi()
    from hpcdl.training.launch import run_rank

    return run_rank(program, launch, quiet)


def in_step(requests: Iterator[Request], like: Request) -> Iterator[Request]:
    """Only rank 0 advances `requests`, while the others sleep. Its refusal is raised on all.

    The others get `like`, with the run's folder, as they are sent the rest when the run starts.
    """
    launch = current_launch()
    if launch.size == 1:
        yield from requests
        return
    load_mpi()
    from hpcdl.mpi.world import World

    while True:
        world, request = World(launch), None
        with world.ending_on_crash():
            answer: bytes | Failed | None
            if world.rank == 0:
                try:
                    request = next(requests, None)
                    answer = bytes(request.out) if request else None
                except HpcdlError as error:
                    answer = Failed(0, str(error), error.exit_status)
                world.tree(2).broadcast(pack(answer))
            else:
                answer = unpack(world.tree(2).relay(), bytes | Failed | None)
            world.close()
        if isinstance(answer, Failed):
            raise answer.error()
        if answer is None:
            return
        yield request or replace(like, out=Path(os.fsdecode(answer)))
