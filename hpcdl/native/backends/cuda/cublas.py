"""Row-major matrix products on cuBLAS."""

from ctypes import byref, c_float, c_int, c_longlong, c_size_t, c_void_p

from hpcdl.errors import UserError
from hpcdl.native.backends.base import BFLOAT16
from hpcdl.native.backends.cuda.libraries import LibraryError, load, require_match
from hpcdl.native.backends.cuda.memory import DeviceArray

CUDA_R_32F, CUDA_R_16BF = 0, 14
COMPUTE_32F, COMPUTE_32F_FAST_TF32 = 68, 77
DISALLOW_REDUCED_PRECISION_REDUCTION = 16
GEMM_DEFAULT = -1
MAJOR_VERSION, MINOR_VERSION = 0, 1


class Cublas:
    def __init__(self, stream: int, workspace: DeviceArray, driver: int) -> None:
        self._library = cublas = load("cublas", driver)
        self._handle, major, minor = c_void_p(), c_int(), c_int()
        cublas.cublasGetProperty(MAJOR_VERSION, byref(major))
        cublas.cublasGetProperty(MINOR_VERSION, byref(minor))
        self.version = f"{major.value}.{minor.value}"
        require_match("cuBLAS", major.value, driver)
        try:
            cublas.cublasCreate_v2(byref(self._handle))
        except LibraryError as error:
            raise UserError(f"cuBLAS did not start ({error}). Is the GPU's memory full?") from error
        cublas.cublasSetStream_v2(self._handle, c_void_p(stream))
        cublas.cublasSetMathMode(self._handle, DISALLOW_REDUCED_PRECISION_REDUCTION)
        # With no workspace of ours, cuBLAS would allocate inside every captured graph.
        cublas.cublasSetWorkspace_v2(self._handle, workspace.pointer, c_size_t(workspace.nbytes))

    def close(self) -> None:
        self._library.unchecked.cublasDestroy_v2(self._handle)

    def matmul(
        self,
        a: DeviceArray,
        b: DeviceArray,
        out: DeviceArray,
        transpose_a: bool,
        transpose_b: bool,
        tf32: bool,
    ) -> None:
        """Multiplies two matrices, or two batches of matrices."""
        # cuBLAS is column-major and so sees each matrix transposed: out^T = b^T a^T.
        *batch, rows, columns = out.shape
        inner = a.shape[-2 if transpose_a else -1]
        (self._library.cublasGemmStridedBatchedEx if batch else self._library.cublasGemmEx)(
            self._handle,
            *(int(transpose_b), int(transpose_a), columns, rows, inner),
            *(byref(c_float(1)), *_matrix(b), *_matrix(a), byref(c_float(0)), *_matrix(out)),
            *batch,
            COMPUTE_32F_FAST_TF32 if tf32 and a.dtype != BFLOAT16 else COMPUTE_32F,
            GEMM_DEFAULT,
        )


def _matrix(array: DeviceArray) -> list[object]:
    """Returns cuBLAS's arguments for a matrix. A batch also has the stride between matrices."""
    *batch, rows, columns = array.shape
    kind = CUDA_R_16BF if array.dtype == BFLOAT16 else CUDA_R_32F
    return [array.pointer, kind, columns, *(c_longlong(rows * columns) for _ in batch)]
