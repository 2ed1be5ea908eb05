"""Helpers that tests share."""

import ast
import importlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

from hpcdl import ShardWriter
from hpcdl.monitor.records import read_events
from hpcdl.mpi.launcher import mpiexec_command
from hpcdl.native.backends.reference.functions import wide

ROOT = Path(__file__).resolve().parents[1]
FULL_DISK = """
        import resource, signal, sys
        sys.dont_write_bytecode = True  # a truncated .pyc would break later imports
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))
"""


def lacking(reason):
    """CI installs everything, so there a skip would hide a gap."""
    (pytest.fail if os.environ.get("HPCDL_NO_SKIPS") else pytest.skip)(reason)


def extra(*modules):
    """Imports modules that a GPU host may lack, and returns the first."""
    try:
        return next(iter([importlib.import_module(name) for name in modules]))
    except ModuleNotFoundError as error:
        lacking(f"{error.name} is not installed")


def put(ops, values):
    """Copies host values to a new array of the back end."""
    values = np.asarray(values)
    array = ops.zeros(values.shape, np.int32 if values.dtype.kind == "i" else None)
    ops.mirror(array).write(values)
    return array


def unset(ops, *shape):
    """An output full of NaN, so that an element which is not written shows."""
    return put(ops, np.full(shape, np.nan))


def get(ops, array):
    return wide(ops.mirror(array).read().copy())


def assert_close(actual, expected, tolerance=2e-5):
    """Relative to the largest expected value. NaN never passes."""
    expected = expected.detach().numpy() if hasattr(expected, "detach") else np.asarray(expected)
    assert actual.shape == expected.shape
    scale = max(np.abs(expected).max(), 1e-3)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def blobs(count, seed=0):
    random = np.random.default_rng(seed)
    y = random.integers(3, size=count)
    centres = np.random.default_rng(99).normal(size=(3, 7)) * 1.5
    return (centres[y] + random.normal(size=(count, 7))).astype(np.float32) * 5 + 40, y


def write_dataset(path, x, y=None, group=None, **options):
    with ShardWriter(path, **options) as writer:
        writer.append(x, y, group=group)
    return path


def write_small_job(folder):
    for seed, (name, size) in enumerate({"train": 1001, "valid": 2311, "test": 157}.items()):
        write_dataset(folder / name, *blobs(size, seed), shard_bytes=9000)
    (folder / "small.toml").write_text(
        """
        train = { epochs = 3, device = "cpu" }
        batch = { size = 32 }
        easgd = { mode = "async" }
        layers = [
            { type = "connected", size = 17, batchnorm = true, activation = "relu" },
            { type = "connected" },
        ]
        """
    )
    return folder


def run(command, env=None, cwd=None, timeout=120):
    """Runs a process in a group of its own, so that a timeout ends all its ranks."""
    environment = {**os.environ, **(env or {})}
    with subprocess.Popen(
        [str(part) for part in command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
        cwd=cwd,
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def user_environment():
    """What a shell has once hpcdl's environment is active and its MPI is loaded."""
    folders = Path(mpiexec_command(1)[0]).parent, Path(sys.executable).parent, os.environ["PATH"]
    as_root = dict.fromkeys(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"], "1")
    return {"PATH": os.pathsep.join(map(str, folders)), **as_root}


def eventually(condition, seconds=100):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came to that"
        time.sleep(0.05)
    return result


class _CheckPatches(ast.NodeTransformer):
    def visit_Assign(self, node):
        patched = (e for t in node.targets for e in ast.walk(t) if isinstance(e, ast.Attribute))
        return [*(ast.parse(ast.unparse(each)).body[0] for each in patched), node]


def strict(code):
    """Reads each attribute before setting it, so that a patch of a renamed one fails."""
    return ast.unparse(_CheckPatches().visit(ast.parse(textwrap.dedent(code))))


def python(code, *arguments, ranks=None, **options):
    launcher = mpiexec_command(ranks) if ranks else []
    return run([*launcher, sys.executable, "-c", textwrap.dedent(code), *arguments], **options)


def hpcdl(*arguments, ranks=None, before="", **options):
    """The command line, under a real mpiexec if `ranks` is given.

    `before` is code that each rank runs first, with `rank` set: a way to script a fault.
    """
    start = "from hpcdl.mpi.launcher import current_launch\nrank = current_launch().rank\n"
    code = f"{start}{strict(before)}\nfrom hpcdl.cli import main\nmain()"
    return python(code, *arguments, ranks=ranks, **options)


def train(data, out, *settings, splits=(), resume=False, **options):
    """Trains the `data` fixture's config. Each setting is KEY=VALUE."""
    arguments = [f"--{split}={data / split}" for split in splits]
    arguments += [f"--set={setting}" for setting in settings] + ["--resume"] * resume
    config = data / "small.toml"
    return hpcdl("train", config, "--data", data / "train", "--out", out, *arguments, **options)


def succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def refusal(result, status=2):
    """The one message of a command that failed cleanly."""
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert result.stderr.count("Error:") == 1, result.stderr
    return result.stderr


def summary(run_folder):
    return json.loads((run_folder / "summary.json").read_text())


def events(run_folder, kind):
    return [event for event in read_events(run_folder) if event["event"] == kind]
