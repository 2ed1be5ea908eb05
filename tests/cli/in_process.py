"""The command line inside the test's own process, which saves starting Python and NumPy again."""

import io
import subprocess
import sys
import warnings
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest.mock import patch

from hpcdl.cli import run_command
from hpcdl.launch.preemption import listening


def in_process(*arguments, cwd="."):
    """Like `tests.support.hpcdl`, for a command that needs no launcher and no scripted fault."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    status = 0
    with (
        patch.object(sys, "argv", ["hpcdl", *map(str, arguments)]),
        chdir(cwd),
        redirect_stdout(out),
        redirect_stderr(err),
        warnings.catch_warnings(),
        listening(),  # which puts pytest's signal handlers back afterwards
    ):
        try:
            run_command()
        except SystemExit as ending:
            status = ending.code
    printed = (stream.buffer.getvalue().decode() for stream in (out, err))
    return subprocess.CompletedProcess(arguments, status, *printed)
