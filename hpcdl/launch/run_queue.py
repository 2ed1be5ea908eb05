"""One queue for the folds of a study and the trials of a sweep.

Either all of a job's ranks train one run after another, or they split into run groups that train
side by side. A group claims its next run by making a directory, so no rank is spent on handing
out work.
"""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from hpcdl.engine.protocol.messages import Failed
from hpcdl.engine.transport.serialization import pack, unpack
from hpcdl.errors import HpcdlError, Interrupted
from hpcdl.files import explained
from hpcdl.launch.cores import allowed_cores
from hpcdl.launch.preemption import listening
from hpcdl.monitor.records import read_summary
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.mpi.launcher import (
    Launch,
    RunGroup,
    check_ranks_per_run,
    current_launch,
    current_run_group,
    load_mpi,
    run_launch,
)
from hpcdl.mpi.waiting import Unreachable

CLAIMS_PREFIX = ".claims-"

Claim: TypeAlias = Callable[[int], bool]  # true only for the first group to ask for that run
T = TypeVar("T")


class Entry(Protocol):
    """All that is needed to train one run."""

    @property
    def out(self) -> Path: ...


EntryT = TypeVar("EntryT", bound=Entry)


class Runs(Protocol[EntryT]):
    """The numbered runs of a study or a sweep. Every rank has its own copy of this object."""

    def open(self) -> Iterable[int]:
        """On rank 0: creates or checks the folder, and returns the numbers of the runs."""

    def start(self, number: int) -> EntryT | None:
        """On a group's first rank: describes that run, or returns None if it is done."""

    def train(self, entry: EntryT | None) -> None:
        """On every rank of the group. Only the first rank has the entry."""

    def finish(self, number: int) -> None:
        """On a group's first rank: scores or records that run, once it is trained."""

    def close(self) -> dict[str, Any] | None:
        """On rank 0, when the queue is empty: returns the result."""


def run_queue(runs: Runs[Any], folder: Path, ranks_per_run: int | None) -> dict[str, Any] | None:
    """Trains every run that is not done. Every rank of the job must call this.

    Args:
        runs: The study or sweep.
        folder: Its folder, which every rank can write to.
        ranks_per_run: The size of a run group. With None, all ranks train each run in turn.

    Returns:
        The result of `runs.close` on rank 0, and None on the other ranks.

    Raises:
        HpcdlError: On every rank, if a method of `runs` raised it on any.
    """
    result = None

    def open_runs() -> list[int]:
        if ranks_per_run is not None:
            check_ranks_per_run(current_launch().size, ranks_per_run)
        return list(runs.open())

    def close_runs() -> None:
        nonlocal result
        result = runs.close()

    with listening():
        numbers = _on_first_rank(open_runs)
        if ranks_per_run is None:
            _train_in_turn(runs, numbers, claim=lambda number: True)
        else:
            _in_run_groups(ranks_per_run, folder, partial(_train_in_turn, runs, numbers))
        _on_first_rank(close_runs)
    return result


def remove_stale_claims(folder: Path) -> None:
    """Removes what killed jobs left behind. The caller must hold the folder's lock."""
    for stale in folder.glob(f"{CLAIMS_PREFIX}*"):
        shutil.rmtree(stale, ignore_errors=True)


def _train_in_turn(runs: Runs[Any], numbers: Sequence[int], claim: Claim) -> None:
    """The first rank picks each run and does all that surrounds it, while the others sleep."""
    entry = None

    def pick_runs() -> Iterator[bool]:
        nonlocal entry
        for number in filter(claim, numbers):
            if (entry := runs.start(number)) is None:
                continue
            # A job may have died after training this run, and before finishing it.
            if (read_summary(entry.out) or {}).get("status") != "finished":
                yield True
            runs.finish(number)

    picks = pick_runs()
    while _on_first_rank(lambda: next(picks, False)):
        runs.train(entry)


def _on_first_rank(function: Callable[[], T]) -> T:
    """Calls `function` on the group's first rank. All of its ranks get the result or the error."""
    if (launch := run_launch()).size == 1:
        return function()
    load_mpi()
    from hpcdl.mpi.world import World, ending_on_crash

    world = World(launch)
    with ending_on_crash():
        if world.rank == 0:
            try:
                answer = pack((function(), None))
            except HpcdlError as error:
                answer = pack((None, Failed.of(error)))
            world.tree(2).broadcast(answer)
        else:
            answer = world.tree(2).relay()
        world.close()
    result, failure = unpack(answer, tuple[Any, Failed | None])
    if failure:
        raise failure.error()
    return cast(T, result)


def _in_run_groups(size: int, folder: Path, work: Callable[[Claim], None]) -> None:
    """Splits the job into groups that each call `work`, and waits for all of them."""
    if (launch := current_launch()).size == 1:
        with _member_of(RunGroup(launch, None, 0, {0: allowed_cores()}), folder):
            return work(lambda number: True)
    load_mpi()
    from hpcdl.mpi.world import World, ending_on_crash

    world = World(launch)
    with ending_on_crash():
        local_cores = dict(world.on_this_node((world.rank, allowed_cores())))
        node_ids, tokens = zip(*world.everyones((min(local_cores), uuid.uuid4().hex)), strict=True)
        claims, failure = folder / f"{CLAIMS_PREFIX}{tokens[0]}", None
        try:
            check_ranks_per_run(world.size, size)  # some launchers do not tell the size earlier
            groups = split_ranks(_ranks_by_node(node_ids), size)
            own = next(group for group in groups if world.rank in group)
            servers = {group[0] for group in groups if size > 1}
            cores = {rank: each for rank, each in local_cores.items() if rank not in servers}
            place = Launch(own.index(world.rank), size)
            with _member_of(RunGroup(place, world.part(own), world.rank, cores), folder):
                work(partial(_claim, claims))
        except HpcdlError as error:
            failure = Failed.of(error)
        if World.has_lost_ranks:
            raise Unreachable("a run has lost ranks")
        heartbeat.report(phase="waiting for the other runs")
        failures = [each for each in world.everyones(failure) if each]
        if world.rank == 0:
            shutil.rmtree(claims, ignore_errors=True)
        world.close()
    if failures:  # a group that was only interrupted must not hide a real error
        raise min(failures, key=lambda each: each.exit_status == Interrupted.exit_status).error()


def split_ranks(nodes: Sequence[Sequence[int]], size: int) -> list[list[int]]:
    """Returns each group's ranks, server first.

    The workers are spread evenly over the nodes, and those of one group share a node if they can.
    """
    ranks = [rank for node in nodes for rank in node]
    remaining = [list(node) for node in nodes]
    servers = {max(remaining, key=len).pop(0) for _ in range(len(ranks) // size)}
    workers = (rank for node in remaining for rank in node)
    return [[rank, *(next(workers) for _ in range(size - 1))] for rank in ranks if rank in servers]


def _ranks_by_node(node_ids: Sequence[int]) -> list[list[int]]:
    nodes = defaultdict(list)
    for rank, node_id in enumerate(node_ids):
        nodes[node_id].append(rank)
    return list(nodes.values())


def _claim(claims: Path, number: int) -> bool:
    with explained("write", path := claims / str(number)):
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            return False
    return True


@contextmanager
def _member_of(group: RunGroup, folder: Path) -> Iterator[None]:
    heartbeat.report(run=bytes(folder.absolute()))
    token = current_run_group.set(group)
    try:
        yield
    finally:
        current_run_group.reset(token)
