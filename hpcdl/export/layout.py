"""hpcdl keeps channels last. ONNX, PyTorch and Darknet keep them first."""

import numpy as np

from hpcdl.native.backends.base import HostArray, Shape


def channels_first(array: HostArray, shape: Shape) -> HostArray:
    """Moves the channels first in each row of `shape`. The array keeps its own shape."""
    return np.moveaxis(array.reshape(-1, *shape), -1, 1).reshape(array.shape)


def channels_last(array: HostArray, shape: Shape) -> HostArray:
    """Undoes `channels_first`."""
    return np.moveaxis(array.reshape(-1, shape[-1], *shape[:-1]), 1, -1).reshape(array.shape)
