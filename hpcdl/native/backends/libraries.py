"""Loads the builds of kernels/cpu: one for each instruction set, and two for bfloat16."""

import ctypes
import importlib.util
import os
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from hpcdl.native.backends.base import Array, Window
from hpcdl.native.backends.signatures import Parameter, signatures


@cache
def library(build: str) -> Any:
    spec = importlib.util.find_spec(f"hpcdl.native.backends._kernels_{build}")
    with suppress(OSError):  # a compute node may lack the OpenMP of the node that built it
        return spec and load(str(spec.origin), build.startswith("bfloat16"))
    return None


def load(path: str, is_bfloat16: bool) -> Any:
    # OpenMP reads this as it loads. If it bound threads, a node's ranks would all take core 0.
    given, os.environ["OMP_PROC_BIND"] = os.environ.get("OMP_PROC_BIND"), "false"
    try:
        kernels = ctypes.CDLL(path)
    finally:
        del os.environ["OMP_PROC_BIND"]
        os.environ.update({} if given is None else {"OMP_PROC_BIND": given})
    # A forked child would wait forever for its parent's threads.
    os.register_at_fork(after_in_child=lambda: kernels.omp_set_num_threads(1))
    for name, parameters in signatures("cpu").items():
        if not is_bfloat16 or any(each.is_real for each in parameters):
            types = [_argument_type(each, is_bfloat16) for each in parameters]
            getattr(kernels, name).argtypes = types
    return kernels


class _ArrayArgument:
    """Passes an array's address, in a third of the time that NumPy's `ndpointer` takes."""

    def __init__(self, dtype: np.dtype[np.generic]) -> None:
        self._dtype = dtype

    def from_param(self, array: Array) -> object:
        if array is None:
            return None
        if array.dtype != self._dtype:
            raise TypeError(f"expected an array of {self._dtype}, not of {array.dtype}")
        return ctypes.byref(ctypes.c_char.from_buffer(array))  # raises unless it is contiguous


class _WindowArgument(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in Window._fields]

    @classmethod
    def from_param(cls, window: Window) -> "_WindowArgument":
        return cls(*window)


def _argument_type(parameter: Parameter, is_bfloat16: bool) -> object:
    if parameter.is_array:
        return _ArrayArgument(parameter.dtype_in(is_bfloat16))
    if parameter.dtype.kind == "V":
        return _WindowArgument
    return np.ctypeslib.as_ctypes_type(parameter.dtype)
