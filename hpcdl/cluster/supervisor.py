"""Runs a launcher, starts it again if its ranks are killed, and gives the run's true exit status.

A launcher's own status cannot be trusted: under ULFM it is 0 even if the server died. So the
verdict comes from summary.json, which only a server that ended in good order writes.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hpcdl.errors import HpcdlError, Interrupted, UserError
from hpcdl.files import explained
from hpcdl.monitor.records import EVENTS, SUMMARY, is_run, read_summary
from hpcdl.training.preemption import heard, listening

POLL_SECONDS = 0.05
LEAVING_SECONDS = 30.0  # that ranks get to end, once the outcome is written
PR_SET_PDEATHSIG = 1


def supervise(
    command: Sequence[str],
    run: Path,
    restarts: int,
    to_resume: Sequence[str] = (),
    until: str | None = None,
) -> int:
    """`command` trains into `run`, and goes on from its checkpoint once `to_resume` is added.

    If it has work left after training, `until` names the file in `run` that it writes last.
    """
    with listening():
        for attempt in range(1, restarts + 2):
            outcome = _Attempt(run, until).make([*command, *(to_resume if attempt > 1 else ())])
            if isinstance(outcome, int):
                return outcome
            if heard.names:
                raise Interrupted(f"stopped by {heard.names[0]}. Run it again with --resume.")
            if attempt <= restarts:
                print(
                    f"Restart {attempt} of {restarts}, as {outcome}.", file=sys.stderr, flush=True
                )
    raise HpcdlError(
        f"{outcome}, and no restart is left of {restarts}. `hpcdl doctor` may find the cause. "
        "The run goes on from its last checkpoint with --resume."
    )


class _Watched:
    """A file that the attempt will write."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._before = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_mtime_ns, status.st_size
        return None

    @property
    def is_fresh(self) -> bool:
        return self._stamp() not in (None, self._before)


class _Attempt:
    def __init__(self, run: Path, until: str | None) -> None:
        self._run, self._last_file = run, run / until if until else None
        self._events, self._summary = _Watched(run / EVENTS), _Watched(run / SUMMARY)

    def make(self, command: list[str]) -> int | str:
        """The exit status, or else the fault that calls for a restart."""
        with explained("run", command[0]):
            # In a group of its own, as launchers answer Ctrl-C and SIGTERM by killing their ranks.
            launcher = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, process_group=0, preexec_fn=_end_with_parent
            )
        try:
            self._watch(launcher)
        finally:
            _end(launcher)
        if (outcome := self._outcome()) is not None:
            return outcome
        if launcher.returncode == UserError.exit_status:
            return launcher.returncode
        if launcher.returncode == HpcdlError.exit_status and not is_run(self._run):
            return launcher.returncode  # it said why it could not start, and would say so again
        return f"the ranks were killed (the launcher's status was {launcher.returncode})"

    def _outcome(self) -> int | str | None:
        """None until the run has ended in good order."""
        if self._last_file and self._last_file.exists():
            return 0
        summary = read_summary(self._run) if self._summary.is_fresh else None
        if not summary or (self._last_file and summary["status"] == "finished"):
            return None
        return str(summary["fault"]) if summary.get("fault") else int(summary["exit_status"])

    def _watch(self, launcher: subprocess.Popen[bytes]) -> None:
        warned, leaving = False, 0.0
        while launcher.poll() is None and leaving < LEAVING_SECONDS:
            time.sleep(POLL_SECONDS)
            leaving += POLL_SECONDS if leaving or self._outcome() is not None else 0
            # Not before the run has begun: a rank that is still starting would die of the signal.
            if heard.names and not warned and self._events.is_fresh:
                launcher.send_signal(signal.SIGUSR1)
                warned = True


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _end(launcher: subprocess.Popen[bytes]) -> None:
    launcher.terminate()
    try:
        launcher.wait(5)
    except subprocess.TimeoutExpired:
        os.killpg(launcher.pid, signal.SIGKILL)
        launcher.wait()
