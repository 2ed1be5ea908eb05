"""Runs a launcher, starts it again if its ranks are killed, and gives the run's true exit status.

A launcher's own status cannot be trusted: under ULFM it is 0 even if the server died, and it may
never end. So the verdict comes from the ranks' heartbeats, and from the run's summary.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcdl.checkpoint.lock import LOCK
from hpcdl.errors import HpcdlError, Interrupted, UserError
from hpcdl.files import explained
from hpcdl.launch.preemption import heard, listening
from hpcdl.monitor.records import EVENTS, SUMMARY, is_run, read_summary
from hpcdl.mpi.heartbeat import ADDRESS_VARIABLE, END, JOINING, STARTING, STOP, Beat
from hpcdl.mpi.launcher import end_with_parent, mpiexec_command
from hpcdl.mpi.liveness import POLL_SECONDS, Monitor

LEAVING_SECONDS = 30.0  # that ranks get to end, once the outcome is known
KILL_SECONDS = 5.0

Verdict = int | str  # the exit status, or else the fault that calls for a restart


@dataclass
class Supervisor:
    run: Path | None  # None is for a script, which names its own
    restarts: int
    until: str | None = None  # the file in `run` that is written last, if that is not the summary
    silent_seconds: float | None = None
    last_run: Path | None = None  # the folder that rank 0 claimed last
    meanwhile: Callable[[], None] = lambda: None  # is called many times a second

    def supervise(self, command: Sequence[str], to_resume: Sequence[str] = ()) -> int:
        """`command` goes on from its checkpoint once `to_resume` is added."""
        again = "with --resume" if self.run else "to go on"
        with listening():
            for number in range(1, self.restarts + 2):
                with closing(Monitor(self.silent_seconds)) as monitor:
                    attempt = (_Attempt if self.run else _ScriptAttempt)(self, monitor)
                    verdict = attempt.make([*command, *(to_resume if number > 1 else ())])
                    self.last_run = attempt.claimed or self.last_run
                if isinstance(verdict, int):
                    return verdict
                if heard.names:
                    raise Interrupted(f"stopped by {heard.names[0]}. Run it again {again}.")
                if number <= self.restarts:
                    print(f"Restart {number} of {self.restarts}, as {verdict}.", file=sys.stderr)
        raise HpcdlError(
            f"{verdict}, and no restart is left of {self.restarts}. `hpcdl doctor` may find the "
            f"cause. The run has its last checkpoint: run it again {again}."
        )


class _Watched:
    """A file that the attempt will write."""

    def __init__(self, folder: Path | None, name: str) -> None:
        self._path = folder and folder / name
        self._before = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            if status := self._path and self._path.stat():
                return status.st_mtime_ns, status.st_size
        return None

    @property
    def is_fresh(self) -> bool:
        return self._stamp() not in (None, self._before)


class _Attempt:
    """Where rank 0's heartbeat does not reach the supervisor, it goes by the run's files alone."""

    def __init__(self, supervisor: Supervisor, monitor: Monitor) -> None:
        self._run, self._until, self._monitor = supervisor.run, supervisor.until, monitor
        self._events, self._summary = _Watched(self._run, EVENTS), _Watched(self._run, SUMMARY)
        self._beats: dict[int, Beat] = {}
        self._meanwhile = supervisor.meanwhile

    @property
    def claimed(self) -> Path | None:
        server = self._beats.get(0)
        return Path(os.fsdecode(server.run)) if server and server.run else None

    def make(self, command: list[str]) -> Verdict:
        with explained("run", command[0]):
            # In a group of its own, as launchers answer Ctrl-C and SIGTERM by killing their ranks.
            launcher = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                env=os.environ | {ADDRESS_VARIABLE: self._monitor.address},
                process_group=0,
                preexec_fn=end_with_parent,
            )
        try:
            fault = self._watch(launcher)
        finally:
            self._monitor.tell(END, *(() if heard.names else self._beats))
            _end(launcher)
        status = launcher.returncode
        killed = fault or f"the ranks were killed (the launcher's status was {status})"
        verdicts = self._outcome(), self._reported(status) if self._beats else self._guessed(status)
        return next((each for each in verdicts if each is not None), killed)

    def _watch(self, launcher: subprocess.Popen[bytes]) -> str | None:
        """Until the launcher ends, or must be ended. Gives the fault, if the monitor found one."""
        warned, leaving = False, 0.0
        while leaving < LEAVING_SECONDS:
            time.sleep(POLL_SECONDS)
            self._meanwhile()
            has_ended = launcher.poll() is not None
            self._monitor.poll()
            self._beats = self._monitor.beats
            if has_ended or (heard.names and self._is_expendable()):
                break
            if fault := self._monitor.fault():
                return fault
            leaving = leaving + POLL_SECONDS if self._is_over() else 0.0
            # Not before the run has begun: a rank that is still starting would die of the signal.
            if heard.names and not warned and (warned := self._has_begun()):
                if 0 in self._beats:  # runs side by side each have a server
                    self._monitor.tell(STOP, *(r for r, e in self._beats.items() if e.run))
                else:
                    launcher.send_signal(signal.SIGUSR1)
        return None

    def _has_begun(self) -> bool:
        return bool(self.claimed) if 0 in self._beats else self._events.is_fresh

    def _is_over(self) -> bool:
        has_statuses = all(each.status is not None for each in self._beats.values())
        return self._outcome() is not None or bool(self.claimed and has_statuses)

    def _is_expendable(self) -> bool:
        """Whether a signal should simply end it."""
        return False

    def _outcome(self) -> Verdict | None:
        """What the run's files say. None until they say that the command has done all it can."""
        if self._run and self._until and (self._run / self._until).exists():
            return 0
        # Another job may have written the summary of a folder that this one never got.
        run = self.claimed if 0 in self._beats else self._run if self._summary.is_fresh else None
        if not run or not (summary := read_summary(run)):
            return None
        is_all = self._run and not self._until and run.resolve() == self._run.resolve()
        if summary["status"] == "finished" and not is_all:
            return None
        return str(summary["fault"]) if summary.get("fault") else int(summary["exit_status"])

    def _reported(self, status: int) -> Verdict | None:
        """What the ranks said as they ended. A failure of their own would only come again."""
        beats = self._beats.values()
        if self._has_succeeded():
            return 0
        for each in beats:
            if each.status and not each.fault and each.status != Interrupted.exit_status:
                return each.status
        if any(each.phase == JOINING for each in beats):
            for each in (each for each in beats if (each.phase, each.status) == (STARTING, 0)):
                raise HpcdlError(f"{each.name} ended before it joined the other ranks.")
        if fault := next((each.fault for each in beats if each.fault), None):
            return fault
        return (self._beats[0].status or None) if 0 in self._beats else None

    def _has_succeeded(self) -> bool:
        judges = [self._beats[0]] if 0 in self._beats else self._beats.values()
        return all(e.status == 0 and (not e.rank or e.phase != STARTING) for e in judges)

    def _guessed(self, status: int) -> int | None:
        """The launcher's status, if it seems to be the ranks' own."""
        could_not_start = status == HpcdlError.exit_status and not (self._run and is_run(self._run))
        return status if could_not_start or status == UserError.exit_status else None


class _ScriptAttempt(_Attempt):
    """Each rank of a script has its own work before and after a run, and its own status."""

    def _is_expendable(self) -> bool:
        return not self.claimed

    def _reported(self, status: int) -> Verdict | None:
        verdict = super()._reported(status)
        # Only the launcher knows what was given to sys.exit.
        is_whole = all(each.status == 0 for each in self._beats.values())
        return status if verdict == 0 and is_whole and 0 < status < 128 else verdict

    def _has_succeeded(self) -> bool:
        statuses = {each.status for each in self._beats.values()}
        bears_losses = any(each.bears_losses for each in self._beats.values())
        return super()._has_succeeded() and (
            statuses == {0} or (bears_losses and 1 not in statuses)
        )

    def _guessed(self, status: int) -> int | None:
        return None if heard.names or abs(status) % 128 == signal.SIGKILL else status


def _end(launcher: subprocess.Popen[bytes]) -> None:
    """Its whole group, as Intel's mpirun is a shell script round the real one."""
    for number in signal.SIGTERM, signal.SIGKILL:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if launcher.poll() is None:
                os.killpg(launcher.pid, number)
            launcher.wait(KILL_SECONDS)


def supervise_ranks(
    ranks: int, command: Sequence[str], out: Path, restarts: int, **options: Any
) -> int:
    """Starts so many ranks that train into `out`, and gives the exit status."""
    is_new = not (out / LOCK).exists()  # or a restart would resume another's run
    command = [*mpiexec_command(ranks, survive_deaths=True), *command]
    return Supervisor(out, restarts, **options).supervise(command, ["--resume"] * is_new)
