"""Builds the stand-in. Run as a script, it builds PyCUDA against it and installs that."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from hpcdl.files import written_whole
from hpcdl.native.backends.cuda.compiler import whole_source
from hpcdl.native.backends.signatures import signatures, source_folder

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / "cuda-standin"
PYCUDA_VERSION = "2026.1"
HEADER_WHEELS = "nvidia-cublas==13.1.*", "nvidia-cudnn-cu13==9.19.*"
LIBRARIES = {"cublas": "libcublas.so.13", "cudnn": "libcudnn.so.9"}
DOWNLOADS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hpcdl-dev"
HEADERS = DOWNLOADS / "cublas-13.1-cudnn-9.19-headers"
PIP = [sys.executable, "-m", "pip", "--quiet"]
COMPILE = ["g++", "-std=c++17", "-O2", "-fPIC", "-Wno-deprecated-declarations", f"-I{HERE}"]


def run(*command, **options):
    return subprocess.run([str(part) for part in command], check=True, text=True, **options)


def find_nvcc():
    folder = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which("nvcc", path=f"{folder}/bin")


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
    """Holds libcuda.so.1 and the LIBRARIES."""
    return cached("driver", sources(HERE, "*.cpp", "*.h"), _build_driver)


def _build_driver(folder):
    # PyCUDA links against most of the API. What the stand-in lacks answers "not supported".
    include = toolkit() / "include"
    api = run("gcc", "-E", f"-I{include}", include / "cudaProfiler.h", capture_output=True).stdout
    names = sorted(set(re.findall(r"\bCUresult\s+(cu\w+)", api)))
    stubs = "".join(f"__attribute__((weak)) int {name}() {{ return 801; }}\n" for name in names)
    run("gcc", "-c", "-fPIC", "-x", "c", "-", "-o", folder / "stubs.o", input=stubs)

    link = [*COMPILE, f"-I{include}", "-shared"]
    parts = [path for path in HERE.glob("*.cpp") if path.stem not in LIBRARIES]
    driver = folder / "libcuda.so.1"
    inlined = "-flto", "-fno-semantic-interposition"  # the checker runs at every load and store
    run(*link, *inlined, *parts, folder / "stubs.o", "-Wl,-soname,libcuda.so.1", "-o", driver)
    for name, file in LIBRARIES.items():
        options = f"-I{HEADERS}", "-Werror=missing-declarations", f"-Wl,-soname,{file}"
        run(*link, *options, HERE / f"{name}.cpp", driver, "-o", folder / file)
    (folder / "libcuda.so").symlink_to(driver.name)


def kernel_library(source=None):
    """A folder of checked g++ builds: of hpcdl's kernels, or of `clamp` in another `source`."""

    def make(folder):
        checks = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
        options = [*checks, f"-I{source_folder('cuda')}", "-fno-gnu-unique", "-c", "-x", "c++"]
        for build, defines in ("float32", []), ("bfloat16", ["-DBFLOAT16"]):
            names = ["clamp"] if source else kernel_names(bool(defines))
            exports = "".join(f"EXPORT_KERNEL({name})\n" for name in names)
            unit = f'#include "device_code.h"\n{source or whole_source()}\n{exports}'
            run(*COMPILE, *options, *defines, "-", "-o", folder / "kernels.o", input=unit)
            link = "g++", "-shared", "-Wl,-Bsymbolic", folder / "kernels.o"
            run(*link, driver_folder() / "libcuda.so.1", "-o", folder / f"{build}.so")

    texts = [
        source or "",
        *sources(source_folder("cuda"), "*.cu*", "../*.h"),
        *sources(HERE, "*.h"),
    ]
    return cached("kernels", texts, make)


def kernel_names(is_bfloat16):
    """Those that hpcdl launches from one build."""
    kernels = signatures("cuda").items()
    return [name for name, each in kernels if not is_bfloat16 or any(p.is_real for p in each)]


def fetch_headers():
    """Only the headers are kept, as the libraries would be loaded in place of their stand-ins."""
    if HEADERS.exists():
        return
    with tempfile.TemporaryDirectory() as scratch, written_whole(HEADERS) as draft:
        run(*PIP, "download", "--no-deps", "-d", scratch, *HEADER_WHEELS)
        draft.mkdir()
        for wheel in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                for name in archive.namelist():
                    if name.endswith(".h"):
                        (draft / Path(name).name).write_bytes(archive.read(name))


def pycuda_wheel(python=sys.executable, optimisation="-O0"):
    """PyCUDA comes as source only and takes minutes to build, so its wheel is kept."""
    code = "import sys; print(sys.implementation.cache_tag)"
    tag = run(python, "-c", code, capture_output=True).stdout.strip()
    wheels = DOWNLOADS / f"pycuda-{PYCUDA_VERSION}-{tag}{optimisation}"
    if not wheels.exists():
        with tempfile.TemporaryDirectory() as scratch, written_whole(wheels) as draft:
            run(*PIP, "download", "--no-deps", "-d", scratch, f"pycuda=={PYCUDA_VERSION}")
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            source = Path(scratch, f"pycuda-{PYCUDA_VERSION}")
            settings = {
                "CUDA_ROOT": str(toolkit()),
                "CUDADRV_LIB_DIR": [str(driver_folder())],
                "CUDA_ENABLE_CURAND": False,
                "CXXFLAGS": [optimisation, "-g0", "-w"],
            }
            text = "".join(f"{key} = {value!r}\n" for key, value in settings.items())
            (source / "siteconf.py").write_text(text)
            run(python, *PIP[1:], "wheel", "--no-deps", "-w", draft, source)
    return next(wheels.glob("*.whl"))


if __name__ == "__main__":
    fetch_headers()
    run(*PIP, "install", pycuda_wheel())  # only for tests, so build time matters most
    kernel_library()
