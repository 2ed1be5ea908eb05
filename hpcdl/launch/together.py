"""Several runs in one job: one after another, or side by side. Every rank calls these."""

import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from hpcdl.engine.job import Nodes
from hpcdl.engine.protocol.messages import Failed
from hpcdl.engine.transport.serialization import pack, unpack
from hpcdl.errors import HpcdlError, Interrupted
from hpcdl.files import explained
from hpcdl.launch.cores import allowed_cores
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.mpi.launcher import (
    Launch,
    Team,
    check_teams,
    current_launch,
    current_team,
    load_mpi,
    run_launch,
)
from hpcdl.mpi.waiting import Unreachable
from hpcdl.training.request import Request

Claim: TypeAlias = Callable[[int], bool]  # of a run by its number; only the first team gets it


def on_rank_0(function: Callable[[], bytes | None]) -> bytes | None:
    """The others sleep meanwhile. All get its result, or its refusal."""
    if (launch := run_launch()).size == 1:
        return function()
    load_mpi()
    from hpcdl.mpi.world import World

    world = World(launch)
    with world.ending_on_crash():
        answer: bytes | Failed | None
        if world.rank == 0:
            try:
                answer = function()
            except HpcdlError as error:
                answer = Failed.of(error)
            world.tree(2).broadcast(pack(answer))
        else:
            answer = unpack(world.tree(2).relay(), bytes | Failed | None)
        world.close()
    if isinstance(answer, Failed):
        raise answer.error()
    return answer


def in_step(requests: Iterator[Request], like: Request) -> Iterator[Request]:
    """Only rank 0 advances `requests`.

    The others get `like`, with the run's folder, as they are sent the rest when the run starts.
    """
    own: list[Request | None] = [None]

    def advance() -> bytes | None:
        own[0] = request = next(requests, None)
        return bytes(request.out) if request else None

    while out := on_rank_0(advance):
        yield own[0] or replace(like, out=Path(os.fsdecode(out)))


def deal_teams(nodes: Nodes, size: int) -> list[list[int]]:
    """Each team's ranks, its server first. Workers are spread evenly, and a team's lie close."""
    left, ranks = [list(each) for each in nodes], [rank for each in nodes for rank in each]
    servers = {max(left, key=len).pop(0) for _ in range(len(ranks) // size)}
    workers = (rank for each in left for rank in each)
    return [[r, *(next(workers) for _ in range(size - 1))] for r in ranks if r in servers]


def side_by_side(ranks_each: int, folder: Path, work: Callable[[Claim], None]) -> None:
    """Each team of so many ranks does `work`. It returns when all have, or raises one's error.

    Teams claim their runs by files in `folder`, so no rank is spent on handing them out.
    """
    if (launch := current_launch()).size == 1:
        heartbeat.report(run=bytes(folder.absolute()))
        with _as_team(Team(launch, None, 0, {0: allowed_cores()})):
            return work(lambda number: True)
    load_mpi()
    from hpcdl.mpi.world import World

    world = World(launch)
    with world.ending_on_crash():
        here = dict(world.on_this_node((world.rank, allowed_cores())))
        homes, tokens = zip(*world.everyones((min(here), uuid.uuid4().hex[:12])), strict=True)
        claims, failure = folder / f".claims-{tokens[0]}", None
        try:
            check_teams(world.size, ranks_each)
            teams = deal_teams(_by_node(homes), ranks_each)
            own = next(each for each in teams if world.rank in each)
            idle = {each[0] for each in teams if ranks_each > 1}
            cores = {rank: each for rank, each in here.items() if rank not in idle}
            heartbeat.report(run=bytes(folder.absolute()))
            place = Launch(own.index(world.rank), ranks_each)
            with _as_team(Team(place, world.part(own), world.rank, cores)):
                work(lambda number: _claim(claims / str(number)))
        except HpcdlError as error:
            if World.has_lost_ranks:
                raise Unreachable("a run has lost ranks") from error
            failure = Failed.of(error)
        if World.has_lost_ranks:
            raise Unreachable("a run has lost ranks")
        heartbeat.report(phase="waiting for the other runs")
        failures = [each for each in world.everyones(failure) if each]
        if world.rank == 0:
            shutil.rmtree(claims, ignore_errors=True)
        world.close()
    if failures:  # one that only stopped would hide a real one
        raise min(failures, key=lambda each: each.exit_status == Interrupted.exit_status).error()


def _by_node(homes: Sequence[int]) -> Nodes:
    nodes = defaultdict(list)
    for rank, home in enumerate(homes):
        nodes[home].append(rank)
    return list(nodes.values())


def _claim(path: Path) -> bool:
    with explained("write", path):
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            return False
    return True


@contextmanager
def _as_team(team: Team) -> Iterator[None]:
    token = current_team.set(team)
    try:
        yield
    finally:
        current_team.reset(token)
