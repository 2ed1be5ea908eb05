"""The ops that layers are written against, on NumPy, on C kernels and on CUDA."""

import importlib.util

from hpcdl.backends.base import Backend
from hpcdl.backends.blas import numpy_sgemm
from hpcdl.backends.cpu import CpuBackend, instruction_sets
from hpcdl.backends.reference import ReferenceBackend
from hpcdl.config import Device
from hpcdl.errors import UserError


def host_backend() -> ReferenceBackend:
    """The fastest back end on this processor."""
    if usable := instruction_sets():
        return CpuBackend(usable[-1])
    backend = ReferenceBackend()
    backend.notices.append(
        "The C kernels were not built, so the slower NumPy back end is in use. "
        "Install a C compiler, then reinstall hpcdl."
        if numpy_sgemm()
        else "This NumPy has no BLAS, so the slower NumPy back end is in use. Install its wheel."
    )
    return backend


def open_backend(device: Device, index_on_node: int = 0) -> Backend:
    """The back end for `device`. Only "auto" may fall back to the CPU, and it then says why."""
    if device == "cpu" or (device == "auto" and not importlib.util.find_spec("pycuda")):
        return host_backend()
    from hpcdl.backends.cuda import open_cuda

    try:
        return open_cuda(index_on_node)
    except UserError as error:
        if device == "cuda":
            raise UserError(f'the device is "cuda", but {error}') from error
        backend = host_backend()
        backend.notices.append(f"Using the CPU, since {error}")
        return backend
