"""A batch's inputs before they are made. The device makes them, with the op `gather`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hpcdl.backends import host_backend
from hpcdl.backends.base import HostArray, Pick
from hpcdl.data.scaling import Scaling


@dataclass(frozen=True)
class Picks:
    pool: HostArray  # rows as they are stored
    table: HostArray  # int32 [row][Pick]
    mean: HostArray  # [scaling][the numbers over which it repeats]
    deviation: HostArray
    clip: float = 0.0

    @classmethod
    def of(cls, pool: HostArray, sources: HostArray, scalings: Sequence[Scaling]) -> Self:
        """With several `scalings`, the rows take them in turn, as lanes do."""
        table = np.zeros((sources.size, len(Pick)), np.int32)
        table[:, Pick.SOURCE] = sources.ravel()
        if len(scalings) > 1:
            table.reshape(-1, len(scalings), len(Pick))[..., Pick.SCALING] = range(len(scalings))
        mean = np.array([each.mean.ravel() for each in scalings], np.float32)
        deviation = np.array([each.deviation.ravel() for each in scalings], np.float32)
        return cls(pool, table, mean, deviation, scalings[0].clip)

    def __len__(self) -> int:
        return len(self.table)

    def gathered(self) -> HostArray:
        x = np.empty((len(self), *self.pool.shape[1:]), np.float32)
        host_backend().gather(self.pool, self.table, self.mean, self.deviation, self.clip, x)
        return x
