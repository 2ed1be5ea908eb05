"""A model's state as one flat float32 vector: all that the engine knows of a model."""

import math
import os
import resource
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from hpcdl.native.backends.base import Array, HostArray, Shape

ALIGNMENT = 16  # floats: a cache line, and more than cuBLAS's fast paths need
LARGE = 1 << 25  # floats, from which the server would sooner wait than copy a state


def padded(size: int) -> int:
    """The floats that a tensor takes in a state."""
    return size + -size % ALIGNMENT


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
