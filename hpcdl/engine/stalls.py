"""Ends a one-process run that is stuck, so that the runs after it in a queue get their turn."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hpcdl.mpi.heartbeat import MIN_SILENT_SECONDS, heartbeat

TICK_SECONDS = 1.0  # counted, and not timed, so that a suspended job does not seem stuck


class Stuck(Exception):
    """Its traceback shows where the run was."""


class StallWatch:
    """Interrupts the main thread if one `working` block takes too long."""

    def __init__(self, seconds: float) -> None:
        self._seconds = max(seconds, MIN_SILENT_SECONDS)
        self._fault = f"its work took over {self._seconds:g} s, the limit of faults.silent_seconds"
        self._work: object = None
        self._has_ended = threading.Event()

    @contextmanager
    def watching(self) -> Iterator[None]:
        earlier = signal.signal(signal.SIGALRM, self._interrupt)
        (thread := threading.Thread(target=self._watch, name="hpcdl-stalls", daemon=True)).start()
        try:
            yield
        finally:
            self._has_ended.set()
            thread.join()
            signal.signal(signal.SIGALRM, earlier)

    @contextmanager
    def working(self) -> Iterator[None]:
        self._work = object()
        try:
            yield
        finally:
            self._work = None

    def _interrupt(self, *_: object) -> None:
        if self._work:
            self._work = None
            raise Stuck(f"{self._fault}.")

    def _watch(self) -> None:
        work, waited = None, 0.0
        while not self._has_ended.wait(TICK_SECONDS):
            waited = waited + TICK_SECONDS if work and work is self._work else 0.0
            work = self._work
            if waited > 2 * self._seconds:  # Python cannot interrupt a call into a library
                heartbeat.end_job(f"a run on {heartbeat.beat.name} is stuck: {self._fault}")
            if waited >= self._seconds:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)
