"""Runs a launcher, starts it again if its ranks are killed, and gives the run's true exit status.

A launcher's own status cannot be trusted: under ULFM it is 0 even if the server died. So the
verdict comes from summary.json, which only a server that ended in good order writes.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hpcdl.errors import HpcdlError, Interrupted, UserError
from hpcdl.files import explained
from hpcdl.monitor.records import EVENTS, SUMMARY, is_run, read_summary
from hpcdl.mpi.launcher import end_with_parent
from hpcdl.training.preemption import heard, listening
from hpcdl.training.supervised import NOTES_VARIABLE, RUN, STATUS

POLL_SECONDS = 0.05
LEAVING_SECONDS = 30.0  # that ranks get to end, once the outcome is written


def supervise(
    command: Sequence[str],
    run: Path,
    restarts: int,
    to_resume: Sequence[str] = (),
    until: str | None = None,
    is_script: bool = False,
) -> int:
    """`command` trains into `run`, and goes on from its checkpoint once `to_resume` is added.

    If it has work left after training, `until` names the file in `run` that it writes last. For a
    script, `run` comes from `script_folder`.
    """
    kind, again = (_ScriptAttempt, "to go on") if is_script else (_Attempt, "with --resume")
    with listening():
        for attempt in range(1, restarts + 2):
            outcome = kind(run, until).make([*command, *(to_resume if attempt > 1 else ())])
            if isinstance(outcome, int):
                return outcome
            if heard.names:
                raise Interrupted(f"stopped by {heard.names[0]}. Run it again {again}.")
            if attempt <= restarts:
                print(
                    f"Restart {attempt} of {restarts}, as {outcome}.", file=sys.stderr, flush=True
                )
    raise HpcdlError(
        f"{outcome}, and no restart is left of {restarts}. `hpcdl doctor` may find the cause. "
        f"The run has its last checkpoint: run it again {again}."
    )


@contextmanager
def script_folder() -> Iterator[Path]:
    """A path that will lead to the run's folder, once the script has said which that is."""
    with tempfile.TemporaryDirectory(prefix="hpcdl-") as notes:
        os.environ[NOTES_VARIABLE] = notes
        yield Path(notes, RUN)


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
                command, stdin=subprocess.DEVNULL, process_group=0, preexec_fn=end_with_parent
            )
        try:
            self._watch(launcher)
        finally:
            _end(launcher)
        verdict = self._outcome()
        verdict = self._own_ending(launcher.returncode) if verdict is None else verdict
        if verdict is None:
            return f"the ranks were killed (the launcher's status was {launcher.returncode})"
        return verdict

    def _own_ending(self, status: int) -> int | None:
        """The launcher's status, if the ranks said why they ended, and would do so again."""
        could_not_start = status == HpcdlError.exit_status and not is_run(self._run)
        return status if could_not_start or status == UserError.exit_status else None

    def _outcome(self) -> int | str | None:
        """None until the run has ended in good order."""
        if self._last_file and self._last_file.exists():
            return 0
        summary = read_summary(self._run) if self._summary.is_fresh else None
        if not summary or (self._last_file and summary["status"] == "finished"):
            return None
        return str(summary["fault"]) if summary.get("fault") else int(summary["exit_status"])

    def _is_expendable(self) -> bool:
        """Whether a signal should simply end it."""
        return False

    def _watch(self, launcher: subprocess.Popen[bytes]) -> None:
        warned, leaving = False, 0.0
        while launcher.poll() is None and leaving < LEAVING_SECONDS:
            time.sleep(POLL_SECONDS)
            leaving += POLL_SECONDS if leaving or self._outcome() is not None else 0
            if heard.names and self._is_expendable():
                return
            # Not before the run has begun: a rank that is still starting would die of the signal.
            if heard.names and not warned and self._events.is_fresh:
                launcher.send_signal(signal.SIGUSR1)
                warned = True


class _ScriptAttempt(_Attempt):
    """A script has its own work before and after a run, and its own status."""

    def __init__(self, run: Path, until: str | None) -> None:
        self._status = run.with_name(STATUS)
        for note in run, self._status:
            note.unlink(missing_ok=True)
        super().__init__(run, until)

    def _outcome(self) -> int | str | None:
        return super()._outcome() or None  # a finished run is not yet the script's end

    def _own_ending(self, status: int) -> int | None:
        if self._status.exists():
            return status or int(self._status.read_text() or 1)
        if self._run.exists():
            has_failed = status in (HpcdlError.exit_status, UserError.exit_status)
            return status if has_failed and read_summary(self._run) else None
        return None if heard.names or abs(status) % 128 == signal.SIGKILL else status

    def _is_expendable(self) -> bool:
        return not self._run.exists()


def _end(launcher: subprocess.Popen[bytes]) -> None:
    launcher.terminate()
    try:
        launcher.wait(5)
    except subprocess.TimeoutExpired:
        os.killpg(launcher.pid, signal.SIGKILL)
        launcher.wait()
