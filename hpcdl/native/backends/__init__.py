"""The ops that layers are written against, on NumPy, on C kernels and on CUDA."""

import importlib.util

from hpcdl.config import Device, Precision
from hpcdl.errors import UserError
from hpcdl.native.backends.base import Backend
from hpcdl.native.backends.cpu import CpuBackend, bfloat16_build, instruction_sets
from hpcdl.native.backends.reference import ReferenceBackend


def host_backend() -> ReferenceBackend:
    """Returns the fastest back end for this processor."""
    if usable := instruction_sets():
        return CpuBackend(usable[-1], bfloat16_build())
    backend = ReferenceBackend()
    backend.notices.append(
        "The C kernels were not built, or lack their OpenMP library here, so the slower NumPy back "
        "end is in use. Install a C compiler with OpenMP, such as gcc, then reinstall hpcdl."
    )
    return backend


def open_backend(device: Device, index_on_node: int = 0) -> Backend:
    """Opens the back end for `device`. Only "auto" may fall back to the CPU, with a notice."""
    if device == "cpu" or (device == "auto" and not importlib.util.find_spec("pycuda")):
        return host_backend()
    from hpcdl.native.backends.cuda import open_cuda

    try:
        return open_cuda(index_on_node)
    except UserError as error:
        if device == "cuda":
            raise UserError(f'the device is "cuda", but {error}') from error
        backend = host_backend()
        backend.notices.append(f"Using the CPU, since {error}")
        return backend


def choose_precision(wanted: Precision, ops: Backend) -> Precision:
    """Resolves the key train.precision."""
    if wanted == "auto":
        return "bfloat16" if ops.has_bfloat16 else "float32"
    if wanted == "bfloat16" and not (ops.has_bfloat16 or ops.emulates_bfloat16):
        needed = "an A100 or later" if ops.device == "cuda" else "a processor with avx512_bf16"
        raise UserError(
            f'train.precision is "bfloat16", which this {ops.device} device ({ops.description}) '
            f'does not have. It needs {needed}. Set it to "auto" or "float32".'
        )
    return wanted
