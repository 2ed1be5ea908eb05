"""What each rank runs under `--group-size`: `python -m hpcdl.cli.group_rank SIZE SCRIPT ...`."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpcdl.cli import JOINING_SECONDS
from hpcdl.mpi.grouping import Grouping
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.mpi.launcher import current_launch, load_mpi


def run_rank(size: int, script: Path, arguments: Sequence[str]) -> None:
    if size == 1:
        from hpcdl.torch import group

        group()
    else:
        os.environ.setdefault("RDMAV_FORK_SAFE", "1")  # a loader's processes start after MPI
        heartbeat.expect_monitor(JOINING_SECONDS)
        heartbeat.report(knows_status=True)
        load_mpi()
        (_join_group if current_launch().rank else _serve)(size)
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
        heartbeat.note_exit(None)
    except SystemExit as ending:
        heartbeat.note_exit(ending.code)
        raise


def _serve(size: int) -> None:
    from hpcdl.training.group_server import form_groups, serve_groups

    status = serve_groups(len(form_groups(size, lambda grouping: None)))
    heartbeat.report_exit(status)
    sys.exit(status)


def _join_group(size: int) -> None:
    from hpcdl.training.group_server import form_groups

    def introduce(grouping: Grouping) -> Any:
        # Only now, as the server would spin in MPI_Init during so slow an import.
        from hpcdl.torch.groups.group import Rendezvous

        own.append(Rendezvous(grouping))
        return tuple(own[0].address)  # the server could not unpickle a class of hpcdl.torch

    own: list[Any] = []
    addresses = form_groups(size, introduce)
    own[0].connect(addresses)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
