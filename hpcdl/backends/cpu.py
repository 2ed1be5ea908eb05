"""The C kernels of kernels/cpu. Products stay with NumPy, which hands them to its BLAS."""

import ctypes
import importlib.util
from functools import cache
from typing import Any

import numpy as np

from hpcdl.backends.base import (
    ACTIVATIONS,
    NORM_EPSILON,
    NORM_MOMENTUM,
    Activation,
    Array,
    NormArrays,
)
from hpcdl.backends.compiled import CompiledBackend
from hpcdl.backends.reference import ReferenceBackend
from hpcdl.backends.signatures import Parameter, signatures

INSTRUCTION_SETS = ("generic", "avx2", "avx512")


def instruction_sets() -> list[str]:
    """The builds that are installed and that this processor can run, the fastest last."""
    generic = _library("generic")
    level = generic.vector_level() if generic else -1
    return [name for name in INSTRUCTION_SETS[: level + 1] if _library(name)]


@cache
def _library(instruction_set: str) -> Any:
    spec = importlib.util.find_spec(f"hpcdl.backends._kernels_{instruction_set}")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    for name, parameters in signatures("cpu").items():
        getattr(library, name).argtypes = [_argument_type(each) for each in parameters]
    return library


class _ArrayArgument:
    """Passes an array's address, in a third of the time that NumPy's `ndpointer` takes."""

    def __init__(self, dtype: np.dtype[np.generic]) -> None:
        self._dtype = dtype

    def from_param(self, array: Array) -> object:
        if array.dtype != self._dtype:
            raise TypeError(f"expected an array of {self._dtype}, not of {array.dtype}")
        return ctypes.byref(ctypes.c_char.from_buffer(array))  # refuses one that is not contiguous


def _argument_type(parameter: Parameter) -> object:
    if parameter.is_array:
        return _ArrayArgument(parameter.dtype)
    return np.ctypeslib.as_ctypes_type(parameter.dtype)


class CpuBackend(CompiledBackend, ReferenceBackend):
    def __init__(self, instruction_set: str) -> None:
        super().__init__()
        self._kernels = _library(instruction_set)
        self.description = f"C kernels, {instruction_set}"

    def _launch(self, kernel: str, threads: int, *arguments: Array | float) -> None:
        getattr(self._kernels, kernel)(*arguments)

    def bias_backward(
        self, delta: Array, y: Array, bias_gradient: Array, activation: Activation
    ) -> None:
        kind = ACTIVATIONS.index(activation)
        self._kernels.bias_backward(delta, y, bias_gradient, *y.shape, kind)

    def batchnorm_forward(
        self, x: Array, y: Array, norm: NormArrays, activation: Activation, training: bool
    ) -> None:
        running = norm.running_mean, norm.running_variance
        arrays = x, y, norm.scale, norm.shift, *running, norm.mean, norm.inverse_deviation
        settings = ACTIVATIONS.index(activation), training, NORM_MOMENTUM, NORM_EPSILON
        self._kernels.batchnorm_forward(*arrays, *x.shape, *settings)

    def batchnorm_backward(
        self, delta: Array, x: Array, y: Array, norm: NormArrays, activation: Activation
    ) -> None:
        gradients = norm.scale_gradient, norm.shift_gradient
        arrays = delta, x, y, norm.scale, norm.mean, norm.inverse_deviation, *gradients
        self._kernels.batchnorm_backward(*arrays, *x.shape, ACTIVATIONS.index(activation))

    def clip_norm(self, gradients: Array, scalars: Array, limit: float) -> None:
        self._kernels.clip_norm(gradients, scalars, gradients.size, limit)

    def all_finite(self, x: Array) -> bool:
        return bool(self._kernels.all_finite(x, x.size))
