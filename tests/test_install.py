"""The package as users install it, run from outside the checkout."""

import shutil
import sys
import sysconfig

import pytest

from tests.support import ROOT, run, succeeded, summary

PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
pytestmark = pytest.mark.slow


@pytest.fixture
def checkout(tmp_path):
    """The sources alone, with nothing that an earlier build left."""
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)


def demo(folder, requirement, env=None):
    """Installs only hpcdl, and borrows its dependencies without their editable copy of it."""
    target = folder / "installed"
    succeeded(run([*PIP, "--target", target, requirement], env=env, timeout=250))
    for name in (
        "kernels/shared.h",
        "kernels/cuda/common.cuh",
        "kernels/cpu/loss.c",
        "jobs/mpirun.sh",
        "py.typed",
    ):
        assert (target / "hpcdl" / name).is_file()
    path = {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"}
    where = run([sys.executable, "-c", "import hpcdl; print(hpcdl.__file__)"], env=path, cwd=folder)
    assert succeeded(where).startswith(str(target))
    printed = succeeded(run([sys.executable, "-m", "hpcdl", "demo"], env=path, cwd=folder))
    result = summary(folder / "demo-run")
    assert result["workers"] == 2
    assert result["test"]["r2"] > 0.95
    return printed


def test_a_wheel_built_from_the_sdist_trains(checkout, tmp_path):
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\nexec cc "$@" -Og\n')  # -O3 takes a minute
    compiler.chmod(0o755)
    build = sys.executable, "-m", "build", "--no-isolation", checkout
    succeeded(run(build, {"CC": str(compiler)}, timeout=250))
    (wheel,) = (checkout / "dist").glob("*.whl")
    assert "C kernels, " in demo(tmp_path, wheel)


def test_a_git_url_installs_and_trains_with_no_compiler(checkout, tmp_path):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in ["init"], ["add", "."], ["commit", "-m", "Test"]:
        succeeded(run([*git, *arguments]))
    printed = demo(tmp_path, f"git+file://{checkout}", env={"CC": "/nonexistent/cc"})
    assert "The C kernels were not built" in printed
