"""Hears the ranks' heartbeats, and finds the one that the job would wait for in vain."""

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
LAST_WORDS_SECONDS = 2.0  # in which the others may end by themselves, once a rank has gone
LONGEST_BEAT = 1 << 16


@dataclass
class _Rank:
    beat: Beat
    connection: socket.socket
    heard_at: float
    entered_at: float  # its phase
    is_gone: bool = False


class Monitor:
    """Once MPI has started it judges only ranks that it has heard, as a firewall may hide some."""

    def __init__(self, silent_seconds: float | None = None, answers: bool = False) -> None:
        """Without `silent_seconds`, it takes rank 0's."""
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # one for each rank
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._silent_seconds, self._answers, self._clock = silent_seconds, answers, Stopwatch()
        self._token, self._ranks = secrets.token_hex(8), dict[int, _Rank]()
        self._listener = socket.create_server(("", 0), backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self.address = f"{socket.gethostname()}:{self._listener.getsockname()[1]}:{self._token}"

    @property
    def beats(self) -> dict[int, Beat]:
        """The last of each rank."""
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
        """Takes in all that has come."""
        with suppress(OSError):
            while True:
                (connection := self._listener.accept()[0]).setblocking(False)
                self._selector.register(connection, selectors.EVENT_READ, bytearray())
        for _ in range(2):  # a last beat, and the end of its connection
            for key, _ in self._selector.select(0):
                self._read(key.fileobj, key.data)  # type: ignore[arg-type]

    def _read(self, connection: socket.socket, unread: bytearray) -> None:
        now = self._clock.total()
        with suppress(OSError, DecodeError, UnicodeError):
            data = connection.recv(LONGEST_BEAT)
            *lines, unread[:] = (unread + data).split(b"\n")
            beats = [json.decode(line, type=Beat) for line in lines]
            if data and len(unread) < LONGEST_BEAT and {b.token for b in beats} <= {self._token}:
                for beat in beats:
                    self._note(beat, connection, now)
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
        """Why the job cannot go on, if it cannot."""
        now, ranks = self._clock.total(), self._ranks
        server = ranks[0].beat if 0 in ranks else Beat(0, None, "")
        seconds = self._silent_seconds or server.silent_seconds
        joining = [each for each in ranks.values() if each.beat.phase == JOINING]
        for each in ranks.values():
            beat, waited = each.beat, now - each.heard_at
            if beat.rank and server.bears_losses:
                continue
            if not each.is_gone:
                if waited > beat.limit(seconds):
                    return beat.silence(waited)
                continue
            may_end = beat.phase in (AFTER, ENDING) or (beat.phase == STARTING and not joining)
            if waited > LAST_WORDS_SECONDS and (beat.status is None or not may_end):
                return (
                    f"{beat.name} {'died' if beat.status is None else 'ended'} while {beat.phase}"
                )
        if joining and len(joining) == len(ranks):
            last = max(joining, key=lambda each: each.entered_at)
            unheard = [str(rank) for rank in range(last.beat.size or 0) if rank not in ranks]
            if unheard and now - last.entered_at > (limit := last.beat.limit(seconds)):
                return f"rank {some(unheard)} did not start within {limit:.0f} s of the others"
        return None


_has_ended = threading.Event()


@atexit.register  # now, so that it comes after MPI's end
def _stop_monitoring() -> None:
    """Or the others would take the end of rank 0's threads for its silence."""
    _has_ended.set()
    for thread in (each for each in threading.enumerate() if each.name == "hpcdl-monitor"):
        thread.join()


@cache
def monitor_here() -> str:
    """For rank 0 of a job with no supervisor. Gives the address."""
    monitor = Monitor(answers=True)

    def watch() -> None:
        while not _has_ended.wait(4 * POLL_SECONDS):
            monitor.poll()
            if fault := monitor.fault():
                heartbeat.end_job(fault)
        monitor.close()

    threading.Thread(target=watch, name="hpcdl-monitor", daemon=True).start()
    return monitor.address
