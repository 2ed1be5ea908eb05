"""A model's state as one flat float32 vector: all that the engine knows of a model."""

import math
import os
import resource
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from hpcdl.native.backends.base import Array, HostArray, Shape

ALIGNMENT = 16  # floats: a cache line, and more than cuBLAS's fast paths need
LARGE = 1 << 25  # floats, from which the server would sooner wait than copy a state


def padded(size: int) -> int:
    """The floats that a tensor takes in a state."""
    return size + -size % ALIGNMENT


def rows_of(count: int, rank: int, size: int) -> slice:
    """The rows of a tensor that fall to one rank of a group, as FSDP2 cuts them."""
    rows = -(-count // size)
    return slice(min(rank * rows, count), min((rank + 1) * rows, count))


def host_memory() -> int:
    """In bytes: what the machine has, or less under `ulimit -v`."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    allowed, _ = resource.getrlimit(resource.RLIMIT_AS)
    return installed if allowed == resource.RLIM_INFINITY else min(installed, allowed)


@dataclass(frozen=True)
class StateLayout:
    """Parameters come first, and feel the elastic. The statistics after them are only averaged.

    Last come tensors that have no average, such as counters, and are copied exactly. Their bits
    lie along one more axis, at most 16 to a float.
    """

    tensors: dict[str, tuple[int, Shape]]  # offset and shape; the padding between them stays 0
    parameter_size: int
    size: int
    exact: dict[str, str] = field(default_factory=dict)  # the NumPy type of each

    @classmethod
    def of(
        cls,
        parameters: Mapping[str, Shape],
        statistics: Mapping[str, Shape],
        exact: Mapping[str, tuple[Shape, str]] = {},
    ) -> Self:
        bits = {k: (*shape, max(np.dtype(t).itemsize // 2, 1)) for k, (shape, t) in exact.items()}
        tensors, offsets = {}, [0]
        for name, shape in (*parameters.items(), *statistics.items(), *bits.items()):
            tensors[name] = offsets[-1], shape
            offsets.append(offsets[-1] + padded(math.prod(shape)))
        types = {name: kind for name, (_, kind) in exact.items()}
        return cls(tensors, offsets[len(parameters)], offsets[-1], types)

    @property
    def parameters(self) -> list[str]:
        return [name for name, (start, _) in self.tensors.items() if start < self.parameter_size]

    @property
    def exact_size(self) -> int:
        return self.size - min((self.tensors[name][0] for name in self.exact), default=self.size)

    @property
    def is_large(self) -> bool:
        return self.size >= LARGE

    @cached_property
    def split_tensors(self) -> dict[str, int]:
        """Those that the ranks of a group divide by rows, with their number of rows."""
        return {name: shape[0] for name in self.parameters if (shape := self.tensors[name][1])}

    def shard(self, rank: int, size: int) -> Self:
        """The layout on one rank of a group. It has the tensors that are not split in full."""
        shapes = {name: shape for name, (_, shape) in self.tensors.items()}
        for name, count in self.split_tensors.items():
            shapes[name] = len(range(count)[rows_of(count, rank, size)]), *shapes[name][1:]
        parameters = {name: shapes.pop(name) for name in self.parameters}
        exact = {name: (shapes.pop(name)[:-1], kind) for name, kind in self.exact.items()}
        return self.of(parameters, shapes, exact)

    def take_shard(self, state: HostArray, rank: int, size: int) -> HostArray:
        shard = np.zeros(self.shard(rank, size).size, np.float32)
        for _, whole, own in self._shard_views(state, shard, rank, size):
            own[...] = whole
        return shard

    def put_shard(self, state: HostArray, shard: HostArray, rank: int, size: int) -> None:
        for name, whole, own in self._shard_views(state, shard, rank, size):
            if name in self.split_tensors or not rank:
                whole[...] = own

    def _shard_views(
        self, state: HostArray, shard: HostArray, rank: int, size: int
    ) -> Iterator[tuple[str, HostArray, HostArray]]:
        layout = self.shard(rank, size)
        for name in self.tensors:
            whole = self.view(state, name)
            if name in self.split_tensors:
                whole = whole[rows_of(len(whole), rank, size)]
            yield name, whole, layout.view(shard, name)

    def view(self, flat: Array, name: str) -> Array:
        """One tensor's part of the state, or of anything laid out like it."""
        start, shape = self.tensors[name]
        part = flat[start : start + math.prod(shape)]
        return part.reshape(*shape) if shape else part.reshape(())

    def values(self, state: HostArray, name: str) -> HostArray:
        """A tensor in its own type."""
        view: HostArray = self.view(state, name)
        if name not in self.exact:
            return view
        return view.astype(self._bits(name)).view(self.exact[name])[..., 0]

    def assign(self, state: HostArray, name: str, values: HostArray) -> None:
        """The opposite of `values`."""
        if name in self.exact:
            values = np.asarray(values, self.exact[name])[..., None].view(self._bits(name))
        if values.shape != self.tensors[name][1]:
            raise ValueError(f"{name} should have the shape {self.tensors[name][1]}")
        self.view(state, name)[...] = values

    def _bits(self, name: str) -> str:
        return "int8" if np.dtype(self.exact[name]).itemsize == 1 else "int16"
