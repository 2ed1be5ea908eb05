"""The `hpcdl` command. Each subcommand parses its options, calls one function and prints.

Subcommands import what they call only when they run, so `--help` is fast and needs no MPI or CUDA.
"""

import io
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from hpcdl.cli import cluster, data, exporting, importing, models, studies, training
from hpcdl.cli.options import StrictGroup
from hpcdl.errors import DataWarning, HpcdlError, Interrupted
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.mpi.launcher import QUIET_RANK_SECONDS, current_launch

JOINING_SECONDS = 600.0  # a command's ranks have only imports to do before they join MPI
# Every rank of these commands meets the same error, so only rank 0 prints it.
COLLECTIVE_COMMANDS = {"train", "crossval", "sweep", "demo", "run"}


@click.group(
    cls=StrictGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="hpcdl")
def hpcdl() -> None:
    """Train neural networks on MPI clusters with elastic averaging SGD.

    Start with `hpcdl demo`.
    """


for command in (
    *(training.demo, training.init, training.train, training.run_script, training.checkpoint),
    *(cluster.submit, cluster.supervise, cluster.status, cluster.doctor, cluster.kernels),
    *(importing.import_group, data.generate, data.inspect, exporting.export),
    *(models.evaluate, models.predict, studies.crossval, studies.sweep, studies.report),
):
    hpcdl.add_command(command)


def main() -> None:
    if current_launch().size != 1 and not heartbeat.address:
        heartbeat.expect_monitor(JOINING_SECONDS)
    try:
        if script := run_command():  # whose errors are its own, and not the command's
            script()
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else bool(ending.code)
        heartbeat.report_exit(int(status))
        raise


def run_command() -> Callable[[], None] | None:
    """Runs `sys.argv`, and turns an error that hpcdl can explain into one message and a status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # batch jobs often have an ASCII locale
    warnings.showwarning = partial(_show_warning, warnings.showwarning)
    try:
        result = hpcdl.main(prog_name="hpcdl", standalone_mode=False)
        return result if callable(result) else None
    except click.Abort:
        sys.exit("Interrupted.")
    except click.ClickException as error:
        _fail(error, error.exit_code, on_every_rank=True)
    except Interrupted as error:  # not a failure, so no rank waits and none prints "Error"
        if not current_launch().rank:
            click.echo(f"The run was {error}", err=True)
        sys.exit(error.exit_status)
    except MemoryError as error:
        _fail(click.ClickException(f"out of memory. {error}"), 1, on_every_rank=False)
    except HpcdlError as error:
        is_collective = sys.argv[1] in COLLECTIVE_COMMANDS
        _fail(click.ClickException(str(error)), error.exit_status, on_every_rank=is_collective)
    return None


def _show_warning(usual: Any, message: object, category: type[Warning], *place: Any) -> None:
    if category is DataWarning:
        click.echo(f"Warning: {message}", err=True)
    else:
        usual(message, category, *place)


def _fail(error: click.ClickException, status: int, on_every_rank: bool) -> None:
    if on_every_rank and current_launch().rank:
        time.sleep(QUIET_RANK_SECONDS)
    else:
        error.show()
    sys.exit(status)
