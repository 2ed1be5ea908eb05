"""Builds the stand-in. Run as a script, it builds PyCUDA against it and installs that."""

import fcntl
import hashlib
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from hpcdl.backends.cuda.compiler import find_nvcc, whole_source
from hpcdl.backends.signatures import signatures, source_folder
from hpcdl.files import written_whole

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / "cuda-standin"
PYCUDA_VERSION = "2026.1"
COMPILE = ["g++", "-std=c++17", "-O2", "-fPIC", "-Wno-deprecated-declarations", f"-I{HERE}"]


def run(*command, **options):
    return subprocess.run([str(part) for part in command], check=True, text=True, **options)


def toolkit():
    """nvcc may be a wrapper script, so it is asked where it lives."""
    plan = run(find_nvcc(), "--dryrun", "-E", "-x", "cu", os.devnull, capture_output=True).stderr
    return Path(re.search(r"^#\$ TOP=(.*)$", plan, re.MULTILINE)[1]).resolve()


def cached(name, texts, make):
    path = BUILD / f"{name}-{hashlib.sha256(''.join(texts).encode()).hexdigest()[:16]}"
    BUILD.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock:  # tests run in two processes
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with written_whole(path) as draft:
                draft.mkdir()
                make(draft)
    return path


def sources(folder, *patterns):
    return [path.read_text() for pattern in patterns for path in sorted(folder.glob(pattern))]


def driver_folder():
    """Holds libcuda.so.1 and libcublas.so.13."""
    return cached("driver", sources(HERE, "*.cpp", "*.h"), _build_driver)


def _build_driver(folder):
    # PyCUDA links against most of the API. What the stand-in lacks answers "not supported".
    include = toolkit() / "include"
    api = run("gcc", "-E", f"-I{include}", include / "cudaProfiler.h", capture_output=True).stdout
    names = sorted(set(re.findall(r"\bCUresult\s+(cu\w+)", api)))
    stubs = "".join(f"__attribute__((weak)) int {name}() {{ return 801; }}\n" for name in names)
    run("gcc", "-c", "-fPIC", "-x", "c", "-", "-o", folder / "stubs.o", input=stubs)

    link = [*COMPILE, f"-I{include}", "-shared"]
    parts = [path for path in HERE.glob("*.cpp") if path.stem != "cublas"]
    driver = folder / "libcuda.so.1"
    run(*link, *parts, folder / "stubs.o", "-Wl,-soname,libcuda.so.1", "-o", driver)
    cublas = "libcublas.so.13"
    run(*link, HERE / "cublas.cpp", driver, f"-Wl,-soname,{cublas}", "-o", folder / cublas)
    (folder / "libcuda.so").symlink_to(driver.name)


def kernel_library(source=None, names=None):
    """The checked g++ build of hpcdl's kernels, or of the `names` in another `source`."""
    exports = "".join(f"EXPORT_KERNEL({name})\n" for name in names or signatures("cuda"))
    unit = f'#include "device_code.h"\n{source or whole_source()}\n{exports}'

    def make(folder):
        checks = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
        options = [*checks, f"-I{source_folder('cuda')}", "-fno-gnu-unique", "-c", "-x", "c++"]
        run(*COMPILE, *options, "-", "-o", folder / "kernels.o", input=unit)
        driver = driver_folder() / "libcuda.so.1"
        run("g++", "-shared", folder / "kernels.o", driver, "-o", folder / "kernels.so")

    texts = [unit, *sources(source_folder("cuda"), "*.cu*", "../*.h"), *sources(HERE, "*.h")]
    return cached("kernels", texts, make) / "kernels.so"


def install_pycuda():
    """PyCUDA comes as source only and takes minutes to build, so its wheel is kept."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    wheels = cache / "hpcdl-dev" / f"pycuda-{PYCUDA_VERSION}-{sys.implementation.cache_tag}"
    if not wheels.exists():
        with tempfile.TemporaryDirectory() as scratch, written_whole(wheels) as draft:
            run(*pip, "download", "--no-deps", "-d", scratch, f"pycuda=={PYCUDA_VERSION}")
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            source = Path(scratch, f"pycuda-{PYCUDA_VERSION}")
            settings = {
                "CUDA_ROOT": str(toolkit()),
                "CUDADRV_LIB_DIR": [str(driver_folder())],
                "CUDA_ENABLE_CURAND": False,
                "CXXFLAGS": ["-O0", "-g0", "-w"],  # only for tests, so build time matters most
            }
            text = "".join(f"{key} = {value!r}\n" for key, value in settings.items())
            (source / "siteconf.py").write_text(text)
            run(*pip, "wheel", "--no-deps", "-w", draft, source)
    run(*pip, "install", *wheels.glob("*.whl"))


if __name__ == "__main__":
    install_pycuda()
