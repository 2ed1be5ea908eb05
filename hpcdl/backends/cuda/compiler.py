"""Compiles the kernels to a cubin, once per source and architecture, in a cache that ranks share.

PyCUDA's own SourceModule needs nvcc even when its cache is warm, and writes that cache unsafely.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from hpcdl.backends.signatures import source_folder, sources
from hpcdl.errors import UserError
from hpcdl.files import cache_folder, explained, written_whole

FLAGS = ("-std=c++17", "-O3", "-lineinfo")


def find_nvcc() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which("nvcc", path=f"{toolkit}/bin")


def whole_source() -> str:
    """One translation unit with every kernel."""
    return "".join(
        f'#include "{path.name}"\n' for path in sorted(source_folder("cuda").glob("*.cu"))
    )


def cubin(architecture: str) -> bytes:
    """The kernels for an architecture such as "sm_90"."""
    return cubin_path(architecture).read_bytes()


def cubin_path(architecture: str) -> Path:
    key = hashlib.sha256(" ".join(FLAGS).encode())
    for source in sources("cuda"):
        key.update(source.read_bytes())
    path = cache_folder("kernels") / f"{architecture}-{key.hexdigest()[:24]}.cubin"
    if not path.exists():
        _fill_cache(path, architecture)
    return path


def _fill_cache(path: Path, architecture: str) -> None:
    with explained("write (set HPCDL_CACHE to move it) the kernel cache", path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_suffix(".lock").open("a")
    with lock:
        # The lock only saves ranks from all compiling at once; the rename keeps the file whole.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with written_whole(path) as draft:
                run_nvcc(architecture, "-cubin", draft)


def run_nvcc(architecture: str, product: str, output: Path) -> None:
    """`product` is nvcc's flag for what to make: -cubin or -ptx."""
    nvcc = find_nvcc()
    if nvcc is None:
        raise UserError(
            f"nvcc is needed once, to compile the kernels for {architecture}. Put it on PATH or "
            f"set CUDA_HOME, or run `hpcdl kernels build --arch {architecture}` where there is one."
        )
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "kernels.cu")
        source.write_text(whole_source())
        options = [*FLAGS, product, f"-arch={architecture}", f"-I{source_folder('cuda')}"]
        result = subprocess.run(
            [nvcc, *options, str(source), "-o", str(output)], capture_output=True, text=True
        )
    if result.returncode:
        raise UserError(
            f"{nvcc} could not compile the kernels for {architecture}. Use a CUDA toolkit that "
            f"supports this GPU (V100 needs CUDA 12). It said: {result.stderr.strip()}"
        )
