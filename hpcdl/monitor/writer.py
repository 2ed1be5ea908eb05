"""Writes files on a thread, and tries again, so that a full or stalled disk holds up no rank."""

import errno
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from hpcdl.errors import WriteError
from hpcdl.mpi.waiting import Stopwatch, nap, wait_until

RETRY_SECONDS, STALL_SECONDS = 1.0, 0.5


@dataclass(frozen=True)
class Patience:
    """How the server waits for a write."""

    seconds: float  # for one that keeps failing. One that is only slow has no limit
    meanwhile: Callable[[], None]  # shows the other ranks that it lives

    def wait(self, is_done: Callable[[], bool]) -> None:
        def pause(waited: float) -> None:
            self.meanwhile()
            nap(waited)

        wait_until(is_done, pause)


class Writer:
    """Its writes are made in order. One that fails must leave nothing that a retry would repeat."""

    def __init__(self, say: Callable[[str], None], patience: Patience) -> None:
        self._say, self._patience = say, patience
        self._writes: dict[object, Callable[[], None]] = {}
        self._lock, self._is_running, self._is_stalled = threading.Lock(), False, False
        self._error: Exception | None = None

    def submit(self, write: Callable[[], None], key: object = None) -> None:
        """It takes the place of any with the same `key` that is yet to be made."""
        with self._lock:
            self._writes[key or object()] = write
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="hpcdl-write", daemon=True).start()

    def catch_up(self) -> None:
        """Waits for a healthy disk. For one that stalls, it waits a moment, and only once."""
        waited = Stopwatch()
        wait_until(
            lambda: (
                self._is_stalled
                or not self._is_running
                or self._error
                or waited.total() > STALL_SECONDS
            )
        )
        with self._lock:
            self._is_stalled = self._is_running

    def finish(self) -> None:
        """Waits for all its writes, or gives them up and raises what keeps them back."""
        waited = Stopwatch()

        def is_hopeless() -> bool:
            error = self._error
            return bool(error and (not _may_pass(error) or waited.total() > self._patience.seconds))

        self._patience.wait(lambda: not self._is_running or is_hopeless())
        with self._lock:
            error = self._error if self._writes else None
            self._writes.clear()
        self._patience.wait(lambda: not self._is_running)
        self._error = None
        if error:
            raise error

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._writes:
                    self._is_running = self._is_stalled = False
                    return
                key, write = next(iter(self._writes.items()))
            try:
                write()
            except Exception as error:
                if not self._error and _may_pass(error):
                    self._say(f"Warning: {error}. It will be tried again.")
                self._error = error
                time.sleep(RETRY_SECONDS)
                continue
            with self._lock:
                self._error = None
                if self._writes.get(key) is write:
                    del self._writes[key]


def _may_pass(error: Exception) -> bool:
    """A limit on a file's size does not."""
    return isinstance(error, WriteError) and getattr(error.__cause__, "errno", 0) != errno.EFBIG
