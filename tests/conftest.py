import ctypes
import importlib.util
import os

import numpy as np
import pytest
from hypothesis import settings

from hpcdl.errors import UserError
from hpcdl.mpi.launcher import mpi_vendor, mpiexec_command
from hpcdl.native.backends.cpu import INSTRUCTION_SETS, CpuBackend, instruction_sets
from hpcdl.native.backends.cuda import open_cuda
from hpcdl.native.backends.cuda.compiler import Nvrtc
from hpcdl.native.backends.reference import ReferenceBackend
from tests.bfloat16 import paired_backend
from tests.cuda_standin import build
from tests.support import ROOT, lacking, write_small_job

LONGEST = "test_slurm.py", "test_faults.py", "test_trainers.py", "test_groups.py"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run the CUDA tests on a real GPU.")


def pytest_collection_modifyitems(items):
    """Files that start ranks mostly wait. They go first, so that the others fill the gaps."""
    waiting = {each.path for each in items if each.get_closest_marker("mpi")}
    items.sort(key=lambda each: (each.path.name not in LONGEST, each.path not in waiting))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["HPCDL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    paths = str(ROOT / "tests/startup"), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin as NumPy is imported


@pytest.fixture(autouse=True)
def no_standin_unasked(request, monkeypatch):
    """Once it is loaded, the device "auto" would find it, and train a hundred times slower."""
    is_asked = "cuda_environment" in request.fixturenames or request.node.get_closest_marker("cuda")
    if "STANDIN_KERNELS" in os.environ and not is_asked:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def private_launcher_files(request, monkeypatch, tmp_path_factory):
    """Open MPI cannot start on the files that a killed mpiexec of the same process ID has left."""
    if any(map(request.node.get_closest_marker, ["mpi", "slow"])):
        monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))


@pytest.fixture(scope="session")
def nvrtc():
    try:
        return Nvrtc()
    except UserError as error:
        lacking(str(error))


@pytest.fixture(scope="session")
def cuda_environment(request, nvrtc):
    """Makes CUDA usable in this process, and gives the variables that do so for another."""
    if request.config.getoption("--gpu"):
        return {}
    if not importlib.util.find_spec("pycuda") or not (build.HEADERS.exists() and build.find_nvcc()):
        lacking("PyCUDA is not installed: `make cuda-standin` builds it")
    folder = build.driver_folder()
    os.environ["STANDIN_KERNELS"] = str(build.kernel_library())
    for name in "libcuda.so.1", *build.LIBRARIES.values():
        ctypes.CDLL(str(folder / name))
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.fixture(scope="session")
def standin(request, cuda_environment):
    if request.config.getoption("--gpu"):
        pytest.skip("needs the stand-in driver")
    return cuda_environment


@pytest.fixture(scope="session")
def real_gpu(request):
    """For PyTorch, which cannot run on the stand-in driver, and for models too large for it."""
    if not request.config.getoption("--gpu") or "STANDIN_KERNELS" in os.environ:
        pytest.skip("needs a real GPU: `make gpu-check` runs this")


@pytest.fixture
def cuda(cuda_environment):
    backend = open_cuda(0)
    yield backend
    backend.close()
    assert not backend.notices  # or a plain kernel would have hidden a fault in a tuned one


@pytest.fixture(params=["numpy", *INSTRUCTION_SETS, pytest.param("cuda", marks=pytest.mark.cuda)])
def ops(request):
    """Each back end in turn."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    if request.param == "numpy":
        return ReferenceBackend()
    return cpu_backend(request.param)


@pytest.fixture(params=INSTRUCTION_SETS)
def c_kernels(request):
    return cpu_backend(request.param)


def cpu_backend(instruction_set):
    if not instruction_sets():
        lacking("the C kernels were not built")
    if instruction_set not in instruction_sets():
        pytest.skip(f"this processor has no {instruction_set}")
    return CpuBackend(instruction_set)


@pytest.fixture(params=["numpy", "widened", "paired", pytest.param("cuda", marks=pytest.mark.cuda)])
def ops16(request):
    """Each back end that computes in bfloat16."""
    if request.param == "cuda":
        if not (ops := request.getfixturevalue("cuda")).has_bfloat16:
            pytest.skip("this GPU has no bfloat16")
        return ops
    if request.param == "numpy":
        return ReferenceBackend()
    request.getfixturevalue("avx512")
    return (
        paired_backend() if request.param == "paired" else CpuBackend("avx512", "bfloat16_widened")
    )


@pytest.fixture
def avx512():
    cpu_backend("avx512")


@pytest.fixture
def ulfm():
    if mpi_vendor() != "Open MPI":
        pytest.skip("only Open MPI has ULFM: `make test-openmpi` runs this")
    return mpiexec_command(4, survive_deaths=True)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder with a small config, and train, valid and test sets of three separable classes."""
    return write_small_job(tmp_path_factory.mktemp("blobs"))
