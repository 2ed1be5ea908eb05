"""Builds the folder that takes the GPU checks to a host with no network.

The host needs PyTorch with CUDA, NumPy and h5py. The folder has wheels of all the rest, the tests
and benchmarks, Fashion-MNIST, and check.sh. It has no `hpcdl` folder, which would shadow the wheel.
"""

import shutil
import tempfile
from pathlib import Path

import click

from hpcdl.files import written_whole
from tests.cuda_standin.build import fetch_headers, pycuda_wheel, run
from tests.support import ROOT

MOST_BYTES = 64 << 20  # that a host may take, with the checkout's own files
LEFT_OUT = "numpy", "h5py", "scipy"  # the host has the first two, and only reports need SciPy
TOOLS = "cuda-pathfinder", "hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "safetensors"
SHARED = "README.md", "pyproject.toml"
PACKAGE, CHECKS = ("hpcdl", "jobs", "kernels", "setup.py"), ("benchmarks", "examples", "tests")


def copy(names, target):
    target.mkdir(exist_ok=True)
    built = shutil.ignore_patterns("__pycache__", "*.so")
    for path in (ROOT / name for name in names):
        if path.is_dir():
            shutil.copytree(path, target / path.name, ignore=built)
        else:
            shutil.copy(path, target)


def build_wheels(python, wheels):
    fetch_headers()
    with tempfile.TemporaryDirectory() as source:
        copy([*SHARED, *PACKAGE], Path(source))
        wanted = f"{source}[mpich]", pycuda_wheel(python, "-O1"), *TOOLS
        run(python, "-m", "pip", "--quiet", "wheel", "--wheel-dir", wheels, *wanted)
    for name in LEFT_OUT:
        next(wheels.glob(f"{name}-*.whl")).unlink()


def size(paths):
    return sum(path.stat().st_size for path in paths if path.is_file())


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--python", required=True, help="A Python of the host's version, with pip.")
@click.option("--fashion", type=click.Path(exists=True), required=True, help="Its four IDX files.")
def main(folder, python, fashion):
    if not shutil.which(python):
        raise click.UsageError(f"{python} was not found. Give its path as GPU_PYTHON.")
    shutil.rmtree(folder, ignore_errors=True)
    with written_whole(folder) as draft:
        copy([*SHARED, *CHECKS, "tests/gpu/check.sh"], draft)
        shutil.copytree(fashion, draft / "fashion-mnist")
        build_wheels(python, draft / "wheels")
    tracked = run("git", "ls-files", cwd=ROOT, capture_output=True).stdout.splitlines()
    total = size(folder.rglob("*")) + size(ROOT / name for name in tracked)
    print(f"{folder} and the checkout are {total / 2**20:.1f} MiB together.")
    if total > MOST_BYTES:
        raise click.ClickException(f"that is more than {MOST_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
