"""Each rank tells a monitor that it lives, and what it is doing. Nothing here uses MPI.

A thread does that over TCP, so it goes on while the rank computes or is blocked in MPI, and stops
when the rank is frozen or dead. The monitor is the supervisor, or else a thread of rank 0.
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

from hpcdl.mpi.launcher import QUIET_RANK_SECONDS, current_launch, current_team, under_ulfm
from hpcdl.mpi.waiting import Stopwatch

ADDRESS_VARIABLE = "HPCDL_SUPERVISOR"
STARTING, JOINING, AFTER, ENDING = "starting", "joining MPI", "past its run", "ending"
ABORTING = "aborting"
STOP, END = "stop", "end"  # what a monitor may tell a rank
BEAT_SECONDS = 2.0
LEAST_SILENCE = 10.0  # as loading a library holds up every thread
SERVER_SILENCES = 3  # it may take over this many in training, as in `Watchdog`


class Beat(Struct, frozen=True):
    rank: int
    size: int | None
    host: str
    token: str = ""
    phase: str = STARTING
    status: int | None = None  # that it is ending with
    fault: str | None = None  # why it is ending, if another start may fare better
    run: bytes | None = None  # the folder of the run that it serves, or of its runs side by side
    # The rest is rank 0's.
    silent_seconds: float = 300.0
    bears_losses: bool = False  # it goes on without a rank, so another's silence ends nothing

    @property
    def name(self) -> str:
        return f"rank {self.rank} on {self.host}"

    def silence(self, seconds: float) -> str:
        return f"{self.name} was silent for {seconds:.0f} s while {self.phase}"

    def limit(self, silent_seconds: float) -> float:
        return max(silent_seconds * (SERVER_SILENCES if self.bears_losses else 1), LEAST_SILENCE)


class Heartbeat:
    """This process's end. With no monitor, it only keeps what it is told."""

    def __init__(self) -> None:
        self.beat = Beat(*current_launch(), socket.gethostname())
        self._lock = threading.RLock()
        self._socket: socket.socket | None = None
        self.address: str | None = None

    @property
    def status(self) -> int | None:
        return self.beat.status

    def connect(self, address: str, server: Beat | None = None) -> None:
        """Returns at once. If the monitor cannot be reached, this rank goes unwatched.

        `server` is rank 0's last beat, if that is the monitor.
        """
        if self.address is None:
            self.address = address
            self._server = server if self.beat.rank else None
            threading.Thread(target=self._run, name="hpcdl-heartbeat", daemon=True).start()
            os.register_at_fork(after_in_child=self._forget)

    def expect_monitor(self, seconds: float) -> None:
        """With no supervisor there is none until all ranks have joined MPI."""

        def check() -> None:
            if self.beat.phase == JOINING and not self.address:
                self.end_job(f"{self.beat.name} waited {seconds:g} s for the others to join MPI")

        (timer := threading.Timer(seconds, check)).daemon = True
        timer.start()

    def report(self, **changes: Any) -> None:
        with self._lock, suppress(OSError):
            self.beat = replace(self.beat, **changes)
            if self._socket:
                self._socket.sendall(json.encode(self.beat) + b"\n")

    def report_run(self, folder: Path, bears_losses: bool = False) -> None:
        """Of runs side by side, none speaks for the job, and any lost rank restarts them all."""
        self.report(phase="training")
        if not current_team.get():
            self.report(run=bytes(folder.absolute()), bears_losses=bears_losses)

    def report_exit(self, status: int | None = None) -> None:
        """The first status stands. At exit, it is that of any uncaught error."""
        error = getattr(sys, "last_value", None)
        statuses = self.status, status, getattr(error, "exit_status", 1) if error else 0
        self.report(status=next(each for each in statuses if each is not None))

    def leave(self, status: int | None = None) -> None:
        with self._lock, suppress(OSError):
            self.report_exit(status)
            if self._socket:
                self._socket.shutdown(socket.SHUT_WR)

    def end_job(self, fault: str) -> NoReturn:
        """From any thread, where there is no supervisor. The launcher then kills the rest."""
        if self.beat.rank > 1:
            time.sleep(QUIET_RANK_SECONDS)
        if self.beat.phase != ABORTING:  # or it has said why already
            print(f"Error: {fault}.", file=sys.stderr, flush=True)
        if under_ulfm():
            os.kill(os.getppid(), signal.SIGTERM)
        os._exit(1 if self.status is None else self.status)

    def _forget(self) -> None:
        """A loader's process must not keep a dead rank's connection open."""
        if self._socket:
            os.close(self._socket.detach())
        self._lock, self._socket = threading.RLock(), None

    def _run(self) -> None:
        assert self.address
        host, port, token = self.address.rsplit(":", 2)
        with suppress(OSError):
            place = "localhost" if host == self.beat.host else host, int(port)
            self._socket = socket.create_connection(place)
            self._socket.settimeout(BEAT_SECONDS / 4)
            self.report(token=token)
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
atexit.register(heartbeat.leave)  # now, so that it comes after MPI's end
