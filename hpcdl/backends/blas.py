"""Finds the BLAS that NumPy has loaded, for the C kernels that call it from their own loops."""

import ctypes
from importlib import import_module
from typing import NamedTuple

# Each build's name for cblas_sgemm, and whether it takes 64-bit sizes.
NAMES = {
    "scipy_cblas_sgemm64_": True,
    "cblas_sgemm64_": True,
    "cblas_sgemm$NEWLAPACK$ILP64": True,
    "scipy_cblas_sgemm": False,
    "cblas_sgemm": False,
}


class Sgemm(NamedTuple):
    address: int
    long_sizes: bool


def numpy_sgemm() -> Sgemm | None:
    # A lookup in NumPy's own extension also searches the libraries that it links to.
    library = ctypes.CDLL(import_module("numpy._core._multiarray_umath").__file__)
    for name, long_sizes in NAMES.items():
        if function := getattr(library, name, None):
            return Sgemm(ctypes.cast(function, ctypes.c_void_p).value or 0, long_sizes)
    return None
