"""Each rank tells a monitor that it is alive, and what it is doing. Nothing here uses MPI.

A thread sends the heartbeats over TCP, so they continue while the rank computes or is blocked in
MPI, and stop when it is frozen or dead. The monitor is the supervisor, or else a thread of rank 0.
"""

import atexit
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from msgspec import Struct, json
from msgspec.structs import replace

from hpcdl.mpi.launcher import QUIET_RANK_SECONDS, current_launch, current_run_group, under_ulfm
from hpcdl.mpi.waiting import Stopwatch

ADDRESS_VARIABLE = "HPCDL_SUPERVISOR"
STARTING, JOINING, AFTER, ENDING = "starting", "joining MPI", "past its run", "ending"
ABORTING, SAVING = "aborting", "saving its last checkpoint"
STOP, END = "stop", "end"  # what a monitor may tell a rank
BEAT_SECONDS = 2.0
MIN_SILENT_SECONDS = 10.0  # because loading a library blocks every thread
SERVER_PATIENCE = 3  # a server that is training may be silent for this many times the limit


class Beat(Struct, frozen=True):
    """One heartbeat: all that a rank has reported so far."""

    rank: int
    size: int | None
    host: str
    phase: str = STARTING
    status: int | None = None  # the exit status, once the rank knows it
    knows_status: bool = False  # even of a script that raises SystemExit, as a group's ranks do
    fault: str | None = None  # why it is exiting, if a restart may help
    run: bytes | None = None  # the folder of the run that it serves, or of its runs side by side
    is_fault_settled: bool = False  # it will not recur, so the restart does not count
    has_joined: bool = False  # a run, whether or not that had anything left to train
    # Only rank 0 sets the remaining fields.
    silent_seconds: float = 300.0
    survives_losses: bool = False  # the server can continue without a rank that goes silent
    lost: tuple[int, ...] = ()  # once a run of groups has ended; the other ranks are watched again

    @property
    def name(self) -> str:
        return f"rank {self.rank} on {self.host}"

    def silence(self, seconds: float) -> str:
        return f"{self.name} was silent for {seconds:.0f} s while {self.phase}"

    def limit(self, silent_seconds: float) -> float:
        """How long this rank may be silent before it counts as frozen."""
        factor = SERVER_PATIENCE if self.survives_losses else 1
        return max(silent_seconds * factor, MIN_SILENT_SECONDS)


def _uncaught_status() -> int:
    error = getattr(sys, "last_value", None)
    return int(getattr(error, "exit_status", 1)) if error else 0


class Heartbeat:
    """Sends this process's heartbeats. Without a monitor, it only remembers the reports."""

    def __init__(self) -> None:
        self.beat = Beat(*current_launch(), socket.gethostname())
        self.asked_status = 0  # through a script's sys.exit
        self._lock = threading.RLock()
        self._socket: socket.socket | None = None
        self._secret = b""  # from the monitor's address; it starts each line
        self.address: str | None = None

    @property
    def status(self) -> int | None:
        return self.beat.status

    def connect(self, address: str, server: Beat | None = None) -> None:
        """Connects in the background. If the monitor is unreachable, this rank is not watched.

        `server` is rank 0's latest beat, if rank 0 is the monitor.
        """
        if self.address is None:
            self.address = address
            self._server = server if self.beat.rank else None
            threading.Thread(target=self._run, name="hpcdl-heartbeat", daemon=True).start()
            os.register_at_fork(after_in_child=self._forget)

    def expect_monitor(self, seconds: float) -> None:
        """Limits the wait to join MPI. Without a supervisor, no monitor exists until then."""

        def check() -> None:
            if self.beat.phase == JOINING and not self.address:
                self.end_job(f"{self.beat.name} waited {seconds:g} s for the others to join MPI")

        (timer := threading.Timer(seconds, check)).daemon = True
        timer.start()

    def report(self, **changes: Any) -> None:
        with self._lock, suppress(OSError):
            self.beat = replace(self.beat, **changes)
            if self._socket:
                self._socket.sendall(self._secret + json.encode(self.beat) + b"\n")

    def report_run(self, folder: Path, survives_losses: bool = False) -> None:
        """Reports that training began. With runs side by side, a lost rank restarts them all."""
        self.report(phase="training")
        if not current_run_group.get():
            self.report(run=bytes(folder.absolute()), survives_losses=survives_losses)

    def report_exit(self, status: int | None = None) -> None:
        """The first status reported is kept. The default is that of any uncaught exception."""
        statuses = self.status, status, _uncaught_status()
        self.report(status=next(each for each in statuses if each is not None))

    def note_exit(self, code: object) -> None:
        """Notes what a script has passed to sys.exit."""
        self.asked_status = code if isinstance(code, int) else int(code is not None)

    def exit_status(self) -> int:
        """As the process ends: its status, also if a script has asked for one."""
        return self.status or _uncaught_status() or self.asked_status

    def leave(self, status: int | None = None) -> None:
        with self._lock, suppress(OSError):
            self.report_exit(status)
            if self._socket:
                self._socket.shutdown(socket.SHUT_WR)

    def end_job(self, fault: str) -> NoReturn:
        """Exits at once, from any thread, so that the launcher kills the other ranks."""
        if self.beat.rank > 1:
            time.sleep(QUIET_RANK_SECONDS)
        if self.beat.phase != ABORTING:  # an aborting rank has already printed its reason
            print(f"Error: {fault}.", file=sys.stderr, flush=True)
        if under_ulfm():
            os.kill(os.getppid(), signal.SIGTERM)
        os._exit(1 if self.status is None else self.status)

    def _forget(self) -> None:
        """A forked data loader must not keep a dead rank's connection open."""
        if self._socket:
            os.close(self._socket.detach())
        self._lock, self._socket = threading.RLock(), None

    def _run(self) -> None:
        assert self.address
        host, port, secret = self.address.rsplit(":", 2)
        self._secret = secret.encode()
        with suppress(OSError):
            place = "localhost" if host == self.beat.host else host, int(port)
            self._socket = socket.create_connection(place)
            self._socket.settimeout(BEAT_SECONDS / 4)
            self.report()
            self._listen(self._socket)

    def _listen(self, connection: socket.socket) -> None:
        """A monitor on rank 0 answers each beat with its own, so that it is watched too."""
        clock, unread, server, heard_at, sent_at = Stopwatch(), b"", self._server, 0.0, 0.0
        while True:
            with suppress(TimeoutError):
                if not (data := connection.recv(1 << 16)):
                    return
                *lines, unread = (unread + data).split(b"\n")
                for message in (json.decode(line, type=Beat | str) for line in lines):
                    if isinstance(message, Beat):
                        server, heard_at = message, clock.total()
                    else:  # not every launcher passes signals on
                        os.kill(os.getpid(), signal.SIGUSR1 if message == STOP else signal.SIGKILL)
            if (now := clock.total()) - sent_at > BEAT_SECONDS:
                sent_at = now
                self.report()
            if server and now - heard_at > server.limit(server.silent_seconds):
                self.end_job(server.silence(now - heard_at))


heartbeat = Heartbeat()
atexit.register(heartbeat.leave)  # registered early, so that it runs after MPI_Finalize
