"""Row-major matrix products on cuBLAS, through ctypes: no kept Python binding is small enough."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import byref, c_float, c_size_t, c_void_p
from pathlib import Path

from hpcdl.backends.cuda.memory import DeviceArray
from hpcdl.errors import UserError

TF32_TENSOR_OP_MATH = 3


class Cublas:
    def __init__(self, stream: int, workspace: DeviceArray) -> None:
        self._library = _load()
        self._handle = c_void_p()
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasSetStream_v2", self._handle, c_void_p(stream))
        # With no workspace of ours, cuBLAS would allocate inside every captured graph.
        memory = c_void_p(workspace.address), c_size_t(workspace.nbytes)
        self._call("cublasSetWorkspace_v2", self._handle, *memory)

    def allow_tf32(self) -> None:
        self._call("cublasSetMathMode", self._handle, TF32_TENSOR_OP_MATH)

    def close(self) -> None:
        self._library.cublasDestroy_v2(self._handle)

    def matmul(
        self, a: DeviceArray, b: DeviceArray, out: DeviceArray, transpose_a: bool, transpose_b: bool
    ) -> None:
        # cuBLAS is column-major and so sees each matrix transposed: out^T = b^T a^T.
        rows, columns = out.shape
        inner = a.shape[0 if transpose_a else 1]
        self._call(
            "cublasSgemm_v2",
            self._handle,
            *(int(transpose_b), int(transpose_a), columns, rows, inner),
            byref(c_float(1)),
            *(c_void_p(b.address), b.shape[1]),
            *(c_void_p(a.address), a.shape[1]),
            byref(c_float(0)),
            *(c_void_p(out.address), columns),
        )

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"{function} failed with cuBLAS status {status}")


def _load() -> ctypes.CDLL:
    for candidate in _candidates():
        with suppress(OSError):
            return ctypes.CDLL(candidate)
    raise UserError(
        "libcublas was not found. Add the CUDA toolkit's lib64 folder to LD_LIBRARY_PATH, "
        "or run: pip install nvidia-cublas"
    )


def _candidates() -> Iterator[str]:
    yield from ("libcublas.so.13", "libcublas.so.12", "libcublas.so")
    for folder in sys.path:  # NVIDIA's wheels
        yield from map(str, Path(folder).glob("nvidia/*/lib/libcublas.so.*"))
