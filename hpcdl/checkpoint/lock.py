"""Keeps two jobs out of one folder, on any shared file system.

`flock` is instant, but may be absent or local to a node. So each job also creates the next of a row
of numbered files, which only one can do, and rewrites it while it lives. Others open and read that
file, as a client may cache its size and time.
"""

import fcntl
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from hpcdl.errors import HpcdlError, UserError
from hpcdl.files import explained
from hpcdl.mpi.heartbeat import heartbeat

LOCK, OWNERS = ".lock", ".owners"
RENEW_SECONDS = 2.0
STALE_SECONDS = 60.0  # after which an owner on another host is taken for dead
CLAIM_SECONDS = 1.0  # `hpcdl status`, or a job that is just dying, may hold the flock a moment
RECORD_BYTES = 512  # always as many, so that a full disk can take it too


class _Owner(Struct, frozen=True):
    host: str = ""
    slurm_job: str = ""
    requeues: int = 0
    time: float = 0.0
    has_left: bool = False

    @classmethod
    def here(cls) -> Self:
        job, requeues = os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_RESTART_COUNT", 0)
        return cls(socket.gethostname(), job, int(requeues), time.time())

    def has_ended(self, has_flock: bool) -> bool:
        """Where that is certain at once."""
        here = self.here()
        is_requeued = self.slurm_job == here.slurm_job and self.requeues < here.requeues
        return self.has_left or is_requeued or (has_flock and self.host == here.host)


class FolderLock:
    """Holds until it is closed or the job dies."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._closed = folder, threading.Event()
        with explained("write", folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._flock = (folder / LOCK).open("a")
            try:
                self._claim()
            except BaseException:
                self._flock.close()
                raise
        self._renewer = threading.Thread(target=self._renew, name="hpcdl-lock", daemon=True)
        self._renewer.start()

    def close(self) -> None:
        self._closed.set()
        self._renewer.join()
        if self._number > 1:  # an earlier owner may be frozen, and must find it on waking
            self._write(has_left=True)
        os.close(self._descriptor)
        if self._number == 1:
            with suppress(OSError):
                self._path(0).unlink()
                self._path(0).parent.rmdir()
        self._flock.close()

    def _claim(self) -> None:
        has_flock = self._take_flock()
        (self._folder / OWNERS).mkdir(exist_ok=True)
        for number in count(max(_last_number(self._folder), 1)):
            self._number = number
            try:
                self._descriptor = os.open(
                    self._path(0), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666
                )
            except FileExistsError:
                if _lives(self._path(0), has_flock):
                    raise self._in_use() from None
            else:
                return self._write()

    def _take_flock(self) -> bool:
        """False if the file system has none."""
        for _ in range(10):
            try:
                fcntl.flock(self._flock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                time.sleep(CLAIM_SECONDS / 10)
            except OSError:
                return False
        raise self._in_use()

    def _in_use(self) -> UserError:
        cure = "Wait for it, or choose another --out."
        return UserError(f"{self._folder} is in use by another job. {cure}")

    def _path(self, later: int) -> Path:
        return self._folder / OWNERS / str(self._number + later)

    def _write(self, has_left: bool = False) -> None:
        record = json.encode(replace(_Owner.here(), has_left=has_left))
        with suppress(OSError):
            os.pwrite(self._descriptor, record.ljust(RECORD_BYTES), 0)
            os.fsync(self._descriptor)

    def _renew(self) -> None:
        while not self._closed.wait(RENEW_SECONDS):
            self._write()
            if os.path.lexists(self._path(1)):  # this job was frozen, and must write no more
                print(f"Error: another job has taken over {self._folder}.", file=sys.stderr)
                heartbeat.leave(HpcdlError.exit_status)
                os._exit(HpcdlError.exit_status)


def is_alive(folder: Path) -> bool:
    """Answers at once, and so goes by the clocks where the owner is on another host."""
    try:
        with (folder / LOCK).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        has_flock = True
    except BlockingIOError:
        return True
    except OSError:
        has_flock = False
    owner = _read(folder / OWNERS / str(_last_number(folder)))
    return not owner.has_ended(has_flock) and time.time() - owner.time < STALE_SECONDS


def _last_number(folder: Path) -> int:
    return max((int(each.name) for each in (folder / OWNERS).glob("[0-9]*")), default=0)


def _read(path: Path) -> _Owner:
    with suppress(OSError, DecodeError):  # it may be half written
        return json.decode(path.read_bytes(), type=_Owner)
    return _Owner()


def _lives(path: Path, has_flock: bool) -> bool:
    """Watches it for a change. The clocks only shorten that, as they may disagree."""
    first, began = _read(path), time.monotonic()
    seconds = min(max(first.time + STALE_SECONDS - time.time(), 3 * RENEW_SECONDS), STALE_SECONDS)
    while not (owner := _read(path)).has_ended(has_flock) and time.monotonic() - began < seconds:
        if owner != first:
            return True
        time.sleep(RENEW_SECONDS / 10)
    return False
