"""Element-wise and row-wise functions that the NumPy ops share."""

from collections.abc import Callable

import numpy as np

from hpcdl.native.backends.base import BFLOAT16, Activation, Array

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
    """Returns `x` in a type that NumPy can compute with: bfloat16 becomes float32."""
    if x.dtype != BFLOAT16:
        return x
    return (x["bfloat16"].astype(np.uint32) << 16).view(np.float32)


def narrowed(x: Array, like: Array) -> Array:
    """Returns `x`, rounded to the nearest bfloat16 (ties to even) if `like` has that type."""
    if like.dtype != BFLOAT16:
        return x
    bits = np.asarray(x, np.float32).view(np.uint32)
    halves = np.where(np.isnan(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return halves.astype(np.uint16).view(BFLOAT16)


def store(target: Array, x: Array) -> None:
    target[...] = narrowed(x, target)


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


def pointwise(kind: str, outputs: Array, targets: Array, width: float) -> tuple[Array, Array]:
    """Returns each output's loss, and its derivative."""
    error = outputs - targets
    if kind == "binary":
        sign, weight = np.where(targets > 0, -1, 1), np.where(targets > 0, targets, 1)
        loss, chance = np.logaddexp(0, sign * outputs), np.exp(-np.logaddexp(0, -sign * outputs))
        return weight * loss, weight * sign * chance
    if kind == "huber":
        slope = error.clip(-width, width)
        return slope * (error - slope / 2), slope
    return (np.abs(error), np.sign(error)) if kind == "mae" else (error * error, 2 * error)
