"""Datasets: how they are imported, stored in shards, and read back as batches."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

HostArray: TypeAlias = NDArray[Any]  # an array in main memory, as opposed to a device's
Shape: TypeAlias = tuple[int, ...]
