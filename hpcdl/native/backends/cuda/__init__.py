"""The CUDA back end: the kernels of kernels/cuda through PyCUDA, with cuBLAS and cuDNN."""

from hpcdl.errors import UserError
from hpcdl.native.backends.base import Backend
from hpcdl.native.backends.mig import take_mig_instance


def open_cuda(index_on_node: int) -> Backend:
    """Opens a GPU. The ranks of a node are assigned its visible GPUs in round-robin order."""
    take_mig_instance(index_on_node)
    try:
        from pycuda import driver
    except ModuleNotFoundError as error:
        raise UserError(
            "PyCUDA is not installed. In the hpcdl checkout, run: pip install '.[cuda]'"
        ) from error
    except ImportError as error:
        raise UserError(
            f"PyCUDA cannot load NVIDIA's driver ({error}). Run on a node with a GPU."
        ) from error
    try:
        driver.init()
        count = driver.Device.count()
    except (driver.Error, UnicodeDecodeError) as error:  # the second comes from NVIDIA's stub
        raise UserError(f"CUDA did not start ({error}). Run on a node with a GPU.") from error
    if count == 0:
        raise UserError("no GPU is visible. Check CUDA_VISIBLE_DEVICES and the job's GPUs.")

    from hpcdl.native.backends.cuda.backend import CudaBackend

    try:
        return CudaBackend(index_on_node % count)
    except driver.Error as error:
        raise UserError(f"GPU {index_on_node % count} cannot be used ({error}).") from error
