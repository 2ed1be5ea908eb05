"""Splits a worker's batches among the ranks of its group.

They must all run the model equally often, so a rank that has nothing left repeats what the first
has, which then does not count.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from hpcdl.errors import UserError
from hpcdl.torch.batches import Portion
from hpcdl.torch.groups.group import own_group

T = TypeVar("T")


def part_of(count: int, part: int, parts: int) -> range:
    """As `np.array_split` cuts them."""
    size, longer = divmod(count, parts)
    return range(part * size + min(part, longer), (part + 1) * size + min(part + 1, longer))


def dealt(items: Sequence[T]) -> list[tuple[T, bool]]:
    """This rank's, each with whether it counts."""
    rank, size, _ = own_group()
    turns = (items[start : start + size] for start in range(0, len(items), size))
    return [(turn[rank], True) if rank < len(turn) else (turn[0], False) for turn in turns]


class Splitter(NamedTuple):
    rank: int
    size: int
    least: int  # samples for a rank, as batchnorm fails on a lone one

    def samples(self, samples: Sequence[T]) -> tuple[Sequence[T], bool]:
        """This rank's, and whether they count."""
        parts = max(min(self.size, len(samples) // self.least), 1)
        own = part_of(len(samples), self.rank if self.rank < parts else 0, parts)
        return samples[own.start : own.stop], self.rank < parts

    def portion(self, portion: Portion, length: int) -> Portion:
        """Of a batch of that length which has been collated already."""
        own, counts = self.samples(range(length))
        batch = _rows(portion.batch, slice(own[0], own[-1] + 1), length)
        return Portion(batch, len(own) if counts and portion.samples else 0)


def _rows(node: Any, rows: slice, length: int) -> Any:
    if node is None or isinstance(node, str | int | float) or getattr(node, "ndim", None) == 0:
        return node
    if isinstance(node, Mapping):
        return {key: _rows(value, rows, length) for key, value in node.items()}
    if isinstance(node, list | tuple) and not all(isinstance(e, str | int | float) for e in node):
        parts = [_rows(each, rows, length) for each in node]
        return getattr(type(node), "_make", type(node))(parts)
    if isinstance(node, Tensor | np.ndarray | list | tuple) and len(node) == length:
        return node[rows]
    raise UserError(
        f"a group cannot split a ready-made batch of {length} samples, which has a "
        f"{type(node).__name__} with no row for each. Give single samples and a collate_fn."
    )
