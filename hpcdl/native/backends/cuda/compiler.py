"""Compiles the kernels into a shared cache, once for each source, GPU, NVRTC and driver.

PyCUDA's own SourceModule needs nvcc even when its cache is warm, and writes that cache unsafely.
"""

import ctypes
import fcntl
import hashlib
import os
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from hpcdl.errors import UserError
from hpcdl.files import cache_folder, explained, written_whole
from hpcdl.native.backends.cuda.libraries import LibraryError, load, require_match
from hpcdl.native.backends.signatures import source_folder, sources

FLAGS = ("--std=c++17", "--generate-line-info", "--device-as-default-execution-space")


def whole_source() -> str:
    """Returns one translation unit with every kernel."""
    return "".join(
        f'#include "{path.name}"\n' for path in sorted(source_folder("cuda").glob("*.cu"))
    )


def flags(is_bfloat16: bool) -> list[str]:
    return [*FLAGS, "-DBFLOAT16"] if is_bfloat16 else [*FLAGS]


class Nvrtc:
    def __init__(self, driver: int | None = None) -> None:
        self._library = load("nvrtc", driver)
        major, minor = c_int(), c_int()
        self._library.nvrtcVersion(byref(major), byref(minor))
        require_match("NVRTC", major.value, driver)
        self.version = f"{major.value}.{minor.value}"

    def compile(self, architecture: str, is_bfloat16: bool, product: str = "CUBIN") -> bytes:
        """Compiles every kernel. `product` is "CUBIN" or "PTX"."""
        nvrtc, program = self._library, c_void_p()
        words = *flags(is_bfloat16), f"-arch={architecture}", f"-I{source_folder('cuda')}"
        options = (c_char_p * len(words))(*map(os.fsencode, words))
        nvrtc.nvrtcCreateProgram(byref(program), whole_source().encode(), b"all.cu", 0, None, None)
        try:
            nvrtc.nvrtcCompileProgram(program, len(options), options)
            return self._output(program, product)
        except LibraryError as error:
            log = self._output(program, "ProgramLog").decode(errors="replace").strip("\0\n")
            raise UserError(
                f"NVRTC {self.version} could not compile the kernels for {architecture}. Use a "
                f"CUDA that supports this GPU (V100 needs CUDA 12). It said: {log or error}"
            ) from error
        finally:
            nvrtc.nvrtcDestroyProgram(byref(program))

    def _output(self, program: c_void_p, name: str) -> bytes:
        size = c_size_t()
        getattr(self._library, f"nvrtcGet{name}Size")(program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(self._library, f"nvrtcGet{name}")(program, buffer)
        return buffer.raw


def cubin(architecture: str, is_bfloat16: bool = False, driver: int | None = None) -> bytes:
    """Returns the compiled kernels for an architecture such as "sm_90"."""
    return cubin_path(architecture, is_bfloat16, driver).read_bytes()


def cubin_path(architecture: str, is_bfloat16: bool = False, driver: int | None = None) -> Path:
    """Returns the cached cubin, and compiles it if it is missing.

    Without NVRTC, it uses one that was compiled elsewhere for a CUDA that the driver can run.
    """
    key = hashlib.sha256(" ".join(flags(is_bfloat16)).encode())
    for source in sources("cuda"):
        key.update(source.read_bytes())
    folder, stem = cache_folder("kernels"), f"{architecture}-{key.hexdigest()[:24]}"
    try:
        nvrtc = Nvrtc(driver)
    except UserError:
        for major in range(driver // 1000, 0, -1) if driver else ["*"]:
            for built in folder.glob(f"{stem}-nvrtc{major}.*.cubin"):
                return built
        raise
    path = folder / f"{stem}-nvrtc{nvrtc.version}-driver{driver or 0}.cubin"
    if not path.exists():
        with explained("write (set HPCDL_CACHE to move it) the kernel cache", folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock = path.with_suffix(".lock").open("a")
        with lock:
            # The lock only avoids duplicate work. The atomic rename is what keeps the file intact.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                with written_whole(path) as draft:
                    draft.write_bytes(nvrtc.compile(architecture, is_bfloat16))
    return path
