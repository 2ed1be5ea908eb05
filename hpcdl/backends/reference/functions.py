"""Element-wise and row-wise functions that the NumPy ops share."""

from collections.abc import Callable

import numpy as np

from hpcdl.backends.base import BFLOAT16, Activation, Array

ACTIVATE: dict[Activation, Callable[[Array], Array]] = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "leaky": lambda x: np.maximum(x, 0.1 * x),
    "tanh": np.tanh,
    "logistic": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),  # cannot overflow
}

# Each activation's derivative, from its output.
SLOPE: dict[Activation, Callable[[Array], Array]] = {
    "linear": lambda y: 1,
    "relu": lambda y: y > 0,
    "leaky": lambda y: np.where(y > 0, 1, 0.1),
    "tanh": lambda y: 1 - y * y,
    "logistic": lambda y: y * (1 - y),
}


def wide(x: Array) -> Array:
    """`x` in the type that sums are taken in."""
    return x.astype(np.float32) if x.dtype == BFLOAT16 else x


def stored_as(x: Array, like: Array) -> Array:
    """What writing `x` to `like` and reading it again would give."""
    return wide(x.astype(like.dtype, copy=False))


def log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def scrambled(x: Array) -> Array:
    """MurmurHash3's finaliser, on an array of uint32."""
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


def shortened_lengths(lengths: Array, added: int, stride: int) -> Array:
    return np.maximum(lengths + added, 0) // stride * (lengths > 0)
