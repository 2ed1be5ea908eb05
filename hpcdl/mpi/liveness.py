"""Receives the ranks' heartbeats, and detects a rank that has died or frozen."""

import atexit
import resource
import secrets
import selectors
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from msgspec import DecodeError, json

from hpcdl.errors import some
from hpcdl.mpi.heartbeat import AFTER, ENDING, JOINING, STARTING, Beat, heartbeat
from hpcdl.mpi.waiting import Stopwatch

POLL_SECONDS = 0.05
GRACE_SECONDS = 2.0  # after a rank has gone, for the others to exit by themselves
MAX_BEAT_BYTES = 1 << 16


@dataclass
class _Rank:
    beat: Beat
    connection: socket.socket
    heard_at: float
    entered_at: float  # when it entered its current phase
    is_gone: bool = False

    def fault(self, now: float, silent_seconds: float, are_others_joining: bool) -> str | None:
        beat, waited = self.beat, now - self.heard_at
        if not self.is_gone:
            return beat.silence(waited) if waited > beat.limit(silent_seconds) else None
        if waited <= GRACE_SECONDS:
            return None
        if beat.status is None:
            return f"{beat.name} died while {beat.phase}"
        is_needed = (
            are_others_joining if beat.phase == STARTING else beat.phase not in (AFTER, ENDING)
        )
        return f"{beat.name} ended while {beat.phase}" if is_needed else None


class Monitor:
    """Watches a job's ranks. Once MPI is up, it ignores any that a firewall has always hidden.

    Args:
        silent_seconds: How long a rank may miss its heartbeats. By default, rank 0's setting.
        answers: Answer each beat with rank 0's, so that the other ranks can watch rank 0 too.
        is_local: Whether all ranks are on this host, so that no other need reach the monitor.
    """

    def __init__(
        self, silent_seconds: float | None = None, answers: bool = False, is_local: bool = False
    ) -> None:
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # each rank needs a socket
            resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
        self._silent_seconds, self._answers, self._clock = silent_seconds, answers, Stopwatch()
        self._secret, self._ranks = secrets.token_hex(16).encode(), dict[int, _Rank]()
        self._listener = socket.create_server(
            ("localhost" if is_local else "", 0), backlog=socket.SOMAXCONN
        )
        self._listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        port = self._listener.getsockname()[1]
        self.address = f"{socket.gethostname()}:{port}:{self._secret.decode()}"

    @property
    def beats(self) -> dict[int, Beat]:
        """The latest beat of each rank."""
        return {rank: each.beat for rank, each in sorted(self._ranks.items())}

    def close(self) -> None:
        for key in self._selector.get_map().values():
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()
        self._listener.close()

    def tell(self, message: Beat | str, *ranks: int) -> None:
        for rank in ranks:
            with suppress(OSError):
                self._ranks[rank].connection.send(json.encode(message) + b"\n")

    def poll(self) -> None:
        """Accepts new connections and reads the beats that have arrived, without blocking."""
        with suppress(OSError):
            while True:
                (connection := self._listener.accept()[0]).setblocking(False)
                self._selector.register(connection, selectors.EVENT_READ, bytearray())
        for _ in range(2):  # a last beat, and the end of its connection
            for key, _ in self._selector.select(0):
                self._read(key.fileobj, key.data)  # type: ignore[arg-type]

    def _read(self, connection: socket.socket, unread: bytearray) -> None:
        now = self._clock.total()
        with suppress(OSError, DecodeError):
            data = connection.recv(MAX_BEAT_BYTES)
            *lines, unread[:] = (unread + data).split(b"\n")
            length = len(self._secret)
            is_ours = all(secrets.compare_digest(line[:length], self._secret) for line in lines)
            if data and len(unread) < MAX_BEAT_BYTES and is_ours:
                for line in lines:
                    self._note(json.decode(line[length:], type=Beat), connection, now)
                return
        self._selector.unregister(connection)
        connection.close()
        for each in (each for each in self._ranks.values() if each.connection is connection):
            each.is_gone, each.heard_at = True, now

    def _note(self, beat: Beat, connection: socket.socket, now: float) -> None:
        last = self._ranks.get(beat.rank)
        entered_at = last.entered_at if last and last.beat.phase == beat.phase else now
        self._ranks[beat.rank] = _Rank(beat, connection, now, entered_at)
        if self._answers and beat.rank and 0 in self._ranks:
            self.tell(self._ranks[0].beat, beat.rank)

    def fault(self) -> str | None:
        """Why the job cannot continue, or None if it can."""
        now, ranks = self._clock.total(), self._ranks
        server = ranks[0].beat if 0 in ranks else Beat(0, None, "")
        seconds = self._silent_seconds or server.silent_seconds
        joining = [each for each in ranks.values() if each.beat.phase == JOINING]
        for each in ranks.values():
            is_left_to_server = each.beat.rank and server.survives_losses
            if server.lost:
                is_left_to_server = each.beat.rank in server.lost
            if not is_left_to_server and (fault := each.fault(now, seconds, bool(joining))):
                return fault
        if joining and len(joining) == len(ranks):
            last = max(joining, key=lambda each: each.entered_at)
            missing = [str(rank) for rank in range(last.beat.size or 0) if rank not in ranks]
            if missing and now - last.entered_at > (limit := last.beat.limit(seconds)):
                return f"rank {some(missing)} did not start within {limit:.0f} s of the others"
        return None


_has_ended = threading.Event()


@atexit.register  # registered early, so that it runs after MPI_Finalize
def _stop_monitoring() -> None:
    """Closes the connections, or the other ranks would mistake rank 0's exit for silence."""
    _has_ended.set()
    for thread in (each for each in threading.enumerate() if each.name == "hpcdl-monitor"):
        thread.join()


@cache
def monitor_here(is_local: bool) -> str:
    """Starts a monitor on rank 0 of a job that has no supervisor, and returns its address."""
    monitor = Monitor(answers=True, is_local=is_local)

    def watch() -> None:
        while not _has_ended.wait(4 * POLL_SECONDS):
            monitor.poll()
            if fault := monitor.fault():
                heartbeat.end_job(fault)
        monitor.close()

    threading.Thread(target=watch, name="hpcdl-monitor", daemon=True).start()
    return monitor.address
