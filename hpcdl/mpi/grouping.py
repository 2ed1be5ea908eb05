"""Which ranks form each worker, in a job that `--group-size` has started."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from hpcdl.errors import UserError

Groups: TypeAlias = tuple[tuple[int, ...], ...]  # each one's first rank speaks for it


class Grouping(NamedTuple):
    """The groups, as one rank sees them."""

    groups: Groups
    nodes: tuple[tuple[int, ...], ...]  # each one's ranks, with the server
    rank: int

    @property
    def own(self) -> tuple[int, ...]:
        return next(group for group in self.groups if self.rank in group)

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this node that train."""
        return [rank for node in self.nodes if self.rank in node for rank in node if rank]

    @property
    def is_on_one_node(self) -> bool:
        return {*self.own} <= {*self.neighbours}


current_grouping: ContextVar[Grouping | None] = ContextVar("current_grouping", default=None)


def check_group_size(ranks: int, size: int) -> None:
    if size > 1 and (ranks <= size or (ranks - 1) % size):
        fitting = max(ranks // size, 1) * size + 1
        raise UserError(
            f"{ranks} ranks are not one server and whole groups of {size}. Start {fitting}, or "
            f"another multiple of {size} and one more."
        )


def split_into_groups(nodes: Sequence[Sequence[int]], size: int) -> Groups:
    """A group spans nodes only with the ranks that are left over on them."""
    trainers = [[rank for rank in node if rank] for node in nodes]
    cuts = [(node, len(node) - len(node) % size) for node in trainers]
    ranks = [rank for node, cut in cuts for rank in node[:cut]]
    ranks += [rank for node, cut in cuts for rank in node[cut:]]
    return tuple(sorted(tuple(sorted(ranks[at : at + size])) for at in range(0, len(ranks), size)))


def place_among(groups: Groups, rank: int) -> int:
    """The rank's number among all that train, as DDP would give it."""
    return [each for group in groups for each in group].index(rank)
