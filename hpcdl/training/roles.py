"""Which ranks train, which one tests, and which lead a node. Rank 0 is the server."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from hpcdl.config import Config, SettingError

Nodes: TypeAlias = Sequence[Sequence[int]]  # each one's ranks, ascending


class Roles(NamedTuple):
    workers: tuple[int, ...]
    tester: int | None
    teams: dict[int, tuple[int, ...]]


def assign_roles(config: Config, nodes: Nodes, has_scoring: bool) -> Roles:
    """One process is the server and worker 1 at once."""
    ranks = sum(map(len, nodes))
    tester = _tester(ranks, has_scoring) if config.validation.tester else None
    teams = {}
    if config.easgd.mode == "hierarchical":
        # The server's node gets a leader too, or each of its workers would weigh as much as a node.
        free = ([rank for rank in node if rank not in (0, tester)] for node in nodes)
        teams = {node[0]: tuple(node[1:]) for node in free if len(node) > 1}
    workers = (rank for rank in range(1, max(ranks, 2)) if rank != tester and rank not in teams)
    return Roles(tuple(workers), tester, teams)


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
