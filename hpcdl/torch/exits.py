"""How a script ends on an error that it does not catch."""

import sys
import time
from types import TracebackType

from hpcdl.errors import HpcdlError, Interrupted
from hpcdl.mpi.launcher import QUIET_RANK_SECONDS, current_launch, load_mpi


def handle_uncaught_errors() -> None:
    """One of hpcdl's gives one message and its status, as from `hpcdl train`.

    Any other ends the whole job, or the other ranks would wait for this one for ever.
    """
    plain = sys.excepthook

    def handle(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        launch, is_stop = current_launch(), isinstance(error, Interrupted)
        if not isinstance(error, HpcdlError) or hasattr(sys, "ps1"):  # a prompt must go on
            plain(kind, error, traceback)
            if launch.size != 1:
                load_mpi()
                from hpcdl.mpi.world import end_job

                end_job(launch)
            return
        if not launch.rank:
            print(f"The run was {error}" if is_stop else f"Error: {error}", file=sys.stderr)
        elif not is_stop:
            time.sleep(QUIET_RANK_SECONDS)
        sys.exit(error.exit_status)

    sys.excepthook = handle
