"""Waiting without spinning, and timing a wait."""

import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from hpcdl.errors import HpcdlError

SHORTEST_NAP, LONGEST_NAP = 20e-6, 4e-3  # seconds
NAP_SHARE = 1 / 32  # of the time waited so far, which bounds how much a nap can add to it
LONGEST_LAP = 1.0

T = TypeVar("T")


class Unreachable(HpcdlError):
    """A rank stopped answering at a point where the others cannot continue without it."""


class Stopwatch:
    """Counts only the time that this process was watching.

    A job that Slurm or Ctrl-Z suspended for an hour must not find every rank silent on waking.
    """

    def __init__(self) -> None:
        self._read_at, self._total = time.monotonic(), 0.0

    def lap(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        return min(self._read_at - before, LONGEST_LAP)

    def total(self) -> float:
        self._total += self.lap()
        return self._total


def nap(waited: float) -> None:
    time.sleep(min(max(NAP_SHARE * waited, SHORTEST_NAP), LONGEST_NAP))


def sleep_until_killed() -> NoReturn:
    while True:
        time.sleep(3600)


def wait_until(ready: Callable[[], T | None], pause: Callable[[float], None] = nap) -> T:
    """`pause` is told the seconds waited so far."""
    stopwatch = Stopwatch()
    while not (result := ready()):
        pause(stopwatch.total())
    return result
