"""Starts ranks, restarts them if they are killed, and works out the run's true exit status.

Every way of starting ranks ends up in `Supervisor.launch`. The exit status of mpiexec or srun
cannot be trusted: under ULFM it is 0 even if the server died, and the launcher may never exit.
The verdict therefore comes from the ranks' heartbeats and from the run's summary.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from hpcdl.checkpoint.lock import LOCK
from hpcdl.errors import HpcdlError, Interrupted, UserError
from hpcdl.files import explained
from hpcdl.launch.preemption import listening, received
from hpcdl.monitor.records import EVENTS, SUMMARY, is_run, read_summary
from hpcdl.mpi.heartbeat import ADDRESS_VARIABLE, END, JOINING, SAVING, STARTING, STOP, Beat
from hpcdl.mpi.launcher import (
    DEFAULT_RESTARTS,
    end_with_parent,
    mpiexec_command,
    mpiexec_stays_here,
)
from hpcdl.mpi.liveness import POLL_SECONDS, Monitor
from hpcdl.mpi.waiting import Stopwatch

EXIT_SECONDS = 30.0  # how long ranks may take to exit once the outcome is known
KILL_SECONDS = 5.0  # between SIGTERM and SIGKILL

NEVER_JOINED = (
    "the script ended without joining a run, so each rank worked on its own, and what they saved "
    "is not one model. Train with hpcdl.torch.elastic, hpcdl.torch.lightning.Elastic or "
    "hpcdl.torch.transformers.Trainer."
)

Verdict = int | str  # the exit status, or the fault that calls for a restart


@dataclass
class Supervisor:
    """Runs a command on ranks until it has an exit status of its own.

    Args:
        run: The folder that the command trains into. None for a script, which chooses its own.
        restarts: How many times to restart ranks that were killed or stopped responding.
        until: The file in `run` that the command writes last, if that is not the summary.
        silent_seconds: How long a rank may miss its heartbeats. By default, rank 0's setting.
        wait: Called with a number of seconds between checks, in place of sleeping.
    """

    run: Path | None
    restarts: int = DEFAULT_RESTARTS
    until: str | None = None
    silent_seconds: float | None = None
    wait: Callable[[float], None] = time.sleep
    last_run: Path | None = field(default=None, init=False)  # the last folder that rank 0 claimed

    def launch(self, command: Sequence[str], ranks: int = 1, resume_flag: str | None = None) -> int:
        """Runs `command` to its end. A stop signal makes the run save a checkpoint and exit.

        Args:
            command: What each rank runs.
            ranks: How many ranks to start with mpiexec. With 1 the command runs as it is, so it
                may bring a launcher of its own, such as srun.
            resume_flag: Added to the command on a restart, unless it resumes by itself.

        Returns:
            The exit status of the ranks.

        Raises:
            Interrupted: A signal arrived, and the ranks were killed before they could report.
            HpcdlError: The ranks were killed, and no restart is left.
        """
        launcher = mpiexec_command(ranks, survive_deaths=True) if ranks > 1 else []
        is_local = ranks > 1 and mpiexec_stays_here()
        command = restart_command = [*launcher, *command]
        # If the folder existed before, the flag would make a restart resume someone else's run.
        if resume_flag and self.run and not (self.run / LOCK).exists():
            restart_command = [*command, resume_flag]
        advice = "Run it again with --resume." if resume_flag else "Run it again to resume."

        restarts = 0
        with listening():
            while True:
                with closing(Monitor(self.silent_seconds, is_local=is_local)) as monitor:
                    attempt = _Attempt(self, monitor)
                    verdict, command = attempt.execute(command), restart_command
                self.last_run = attempt.claimed_folder or self.last_run
                if isinstance(verdict, int):
                    return verdict
                if received.signals:
                    raise Interrupted(f"stopped by {received.signals[0]}. {advice}")
                if attempt.is_fault_settled:
                    print(f"Restarting, as {verdict}.", file=sys.stderr)
                elif (restarts := restarts + 1) <= self.restarts:
                    print(f"Restart {restarts} of {self.restarts}, as {verdict}.", file=sys.stderr)
                else:
                    break
        raise HpcdlError(
            f"{verdict}, and no restart is left of {self.restarts}. `hpcdl doctor` may find the "
            f"cause. The run keeps its last checkpoint. {advice}"
        )


class _Attempt:
    """One start of the launcher.

    If a firewall hides rank 0's heartbeat, the attempt is judged by the run's files alone.
    """

    def __init__(self, supervisor: Supervisor, monitor: Monitor) -> None:
        self._run, self._until, self._wait = supervisor.run, supervisor.until, supervisor.wait
        # Every rank of a script has work of its own before and after the run, and its own status.
        self._is_script = supervisor.run is None
        self._monitor = monitor
        self._beats: dict[int, Beat] = {}
        self._first_stamps = {name: self._stamp(name) for name in (EVENTS, SUMMARY)}

    @property
    def claimed_folder(self) -> Path | None:
        server = self._beats.get(0)
        return Path(os.fsdecode(server.run)) if server and server.run else None

    @property
    def is_fault_settled(self) -> bool:
        return any(beat.is_fault_settled for beat in self._beats.values())

    def execute(self, command: Sequence[str]) -> Verdict:
        with explained("run", command[0]):
            # Launchers answer Ctrl-C and SIGTERM by killing their ranks, so hide those from it.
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
            if not received.signals:
                self._monitor.tell(END, *self._beats)
            _terminate(launcher)

        status = launcher.returncode
        judge = self._verdict_of_ranks if self._beats else self._verdict_of_launcher
        for verdict in self._verdict_of_files(), judge(status), fault:
            if verdict == 0 and self._is_script and not self._has_joined():
                raise UserError(NEVER_JOINED)
            if verdict is not None:
                return verdict
        return f"the ranks were killed (the launcher's status was {status})"

    def _watch(self, launcher: subprocess.Popen[bytes]) -> str | None:
        """Waits until the launcher exits or must be ended. Returns the fault, if there is one."""
        clock, has_passed_signal_on, seconds_since_outcome = Stopwatch(), False, 0.0
        while seconds_since_outcome < EXIT_SECONDS:
            self._wait(POLL_SECONDS)
            has_exited = launcher.poll() is not None
            self._monitor.poll()
            self._beats = self._monitor.beats
            has_nothing_to_save = self._is_script and not self.claimed_folder
            if has_exited or (received.signals and has_nothing_to_save):
                break
            if fault := self._monitor.fault():
                return fault
            seconds = clock.lap()
            seconds_since_outcome = seconds_since_outcome + seconds if self._is_over() else 0.0
            # A rank that is still starting has no handler yet, and would die of the signal.
            if received.signals and not has_passed_signal_on and self._has_begun():
                self._ask_to_stop(launcher)
                has_passed_signal_on = True
        return None

    def _ask_to_stop(self, launcher: subprocess.Popen[bytes]) -> None:
        if 0 in self._beats:  # runs that train side by side have a server each
            self._monitor.tell(STOP, *(rank for rank, beat in self._beats.items() if beat.run))
        else:
            launcher.send_signal(signal.SIGUSR1)

    def _has_joined(self) -> bool:
        """A finished study starts no run, but its ranks still meet."""
        return any(beat.has_joined or beat.phase != STARTING for beat in self._beats.values())

    def _has_begun(self) -> bool:
        return bool(self.claimed_folder) if 0 in self._beats else self._was_written(EVENTS)

    def _is_over(self) -> bool:
        if any(beat.phase == SAVING for beat in self._beats.values()):
            return False
        all_reported = all(beat.status is not None for beat in self._beats.values())
        return self._verdict_of_files() is not None or bool(self.claimed_folder and all_reported)

    def _stamp(self, name: str) -> tuple[int, int] | None:
        with suppress(OSError):
            if self._run:
                status = (self._run / name).stat()
                return status.st_mtime_ns, status.st_size
        return None

    def _was_written(self, name: str) -> bool:
        """Whether this file of the run has changed since the attempt began."""
        return self._stamp(name) not in (None, self._first_stamps[name])

    def _verdict_of_files(self) -> Verdict | None:
        """None until the run's files show that the command has done all that it can."""
        if self._run and self._until and (self._run / self._until).exists():
            return 0
        # Another job may have written the summary of a folder that this job never claimed.
        if 0 in self._beats:
            run = self.claimed_folder
        else:
            run = self._run if self._was_written(SUMMARY) else None
        if not run or not (summary := read_summary(run)):
            return None
        is_last_work = self._run and not self._until and run.resolve() == self._run.resolve()
        if summary["status"] == "finished" and not is_last_work:
            return None
        return str(summary["fault"]) if summary.get("fault") else int(summary["exit_status"])

    def _verdict_of_ranks(self, launcher_status: int) -> Verdict | None:
        """What the ranks reported as they exited. Their own errors would recur on a restart."""
        beats = self._beats.values()
        if self._have_ranks_succeeded():
            # Only the launcher knows what a script passed to sys.exit.
            has_own_status = self._is_script and all(
                beat.status == 0 and not beat.knows_status for beat in beats
            )
            return launcher_status if has_own_status and 0 < launcher_status < 128 else 0
        for beat in beats:
            if beat.status and not beat.fault and beat.status != Interrupted.exit_status:
                return beat.status
        early = [beat for beat in beats if (beat.phase, beat.status) == (STARTING, 0)]
        if early and any(beat.phase == JOINING for beat in beats):
            raise HpcdlError(f"{early[0].name} ended before it joined the other ranks.")
        if fault := next((beat.fault for beat in beats if beat.fault), None):
            return fault
        return (self._beats[0].status or None) if 0 in self._beats else None

    def _have_ranks_succeeded(self) -> bool:
        beats = self._beats.values()
        deciding = [self._beats[0]] if 0 in self._beats else beats
        if any(beat.status != 0 or (beat.rank and beat.phase == STARTING) for beat in deciding):
            return False
        if not self._is_script:
            return True
        statuses = {beat.status for beat in beats}
        survives_losses = any(beat.survives_losses for beat in beats)
        errors = HpcdlError.exit_status, UserError.exit_status
        return statuses == {0} or (survives_losses and statuses.isdisjoint(errors))

    def _verdict_of_launcher(self, status: int) -> int | None:
        """With no heartbeats: the launcher's status, if it appears to come from the ranks."""
        if self._run is None:
            return None if received.signals or abs(status) % 128 == signal.SIGKILL else status
        could_not_start = status == HpcdlError.exit_status and not is_run(self._run)
        return status if could_not_start or status == UserError.exit_status else None


def _terminate(launcher: subprocess.Popen[bytes]) -> None:
    """Signals the whole process group, because Intel's mpirun is a script around the real one."""
    for number in signal.SIGTERM, signal.SIGKILL:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if launcher.poll() is None:
                os.killpg(launcher.pid, number)
            launcher.wait(KILL_SECONDS)
