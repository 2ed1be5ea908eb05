"""How a script ends on an error that it does not catch."""

import sys
import time
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

from hpcdl.errors import HpcdlError, Interrupted, UserError
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.mpi.launcher import QUIET_RANK_SECONDS, Launch, current_launch, load_mpi


def handle_uncaught_errors() -> None:
    """One of hpcdl's gives one message and its status, as from `hpcdl train`.

    An error on this rank alone ends the whole job, or the others would wait for it for ever.
    """
    plain = sys.excepthook

    def handle(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        launch = current_launch()
        if not isinstance(error, HpcdlError) or hasattr(sys, "ps1"):  # a prompt must go on
            plain(kind, error, traceback)
            _end_job(launch, HpcdlError.exit_status)
            return
        is_stop = isinstance(error, Interrupted)
        if not (launch.rank and error.is_on_every_rank):
            print(f"The run was {error}" if is_stop else f"Error: {error}", file=sys.stderr)
        elif not is_stop:
            time.sleep(QUIET_RANK_SECONDS)
        if not error.is_on_every_rank:
            _end_job(launch, error.exit_status)
        sys.exit(error.exit_status)

    sys.excepthook = handle
    plain_exit = sys.exit

    def exit(status: Any = None, /) -> NoReturn:
        """Python tells no exit handler the status, and an abort past a stuck rank needs it."""
        heartbeat.note_exit(status)
        plain_exit(status)

    sys.exit = exit


def _end_job(launch: Launch, status: int) -> None:
    with suppress(UserError):  # with no MPI that works, there is no job
        if launch.size != 1:
            load_mpi()
            from hpcdl.mpi.world import end_job

            end_job(launch, status)
