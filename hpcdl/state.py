"""A model's state as one flat float32 vector: all that the engine knows of a model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from hpcdl.backends.base import Array, Shape

ALIGNMENT = 16  # floats: a cache line, and more than cuBLAS's fast paths need


@dataclass(frozen=True)
class StateLayout:
    """Parameters come first, and feel the elastic. The statistics after them are only averaged."""

    tensors: dict[str, tuple[int, Shape]]  # offset and shape; the padding between them stays 0
    parameter_size: int
    size: int

    @classmethod
    def of(cls, parameters: Mapping[str, Shape], statistics: Mapping[str, Shape]) -> Self:
        tensors, offsets = {}, [0]
        for name, shape in (*parameters.items(), *statistics.items()):
            tensors[name] = offsets[-1], shape
            offsets.append(offsets[-1] + math.prod(shape) + -math.prod(shape) % ALIGNMENT)
        return cls(tensors, offsets[len(parameters)], offsets[-1])

    def view(self, flat: Array, name: str) -> Array:
        """One tensor's part of the state, or of anything laid out like it."""
        start, shape = self.tensors[name]
        return flat[start : start + math.prod(shape)].reshape(*shape)
