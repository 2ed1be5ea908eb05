"""When a run must stop: on a signal, at its deadline, or shortly before its Slurm job ends.

Every rank listens for signals, but only the server acts.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)


@dataclass
class _Heard:
    began: float = field(default_factory=time.time)
    names: list[str] = field(default_factory=list)


heard = _Heard()


def _note(number: int, frame: object) -> None:
    if number == signal.SIGINT and "SIGINT" in heard.names:
        raise KeyboardInterrupt  # a second Ctrl-C does not wait for the drain
    heard.names.append(signal.Signals(number).name)


def listen() -> dict[signal.Signals, Any]:
    """Returns the handlers that it replaced."""
    if signal.getsignal(signal.SIGUSR1) is _note:
        return {}
    heard.began, heard.names = time.time(), []
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, _note) for number in STOP_SIGNALS}


@contextmanager
def listening() -> Iterator[None]:
    replaced = listen()
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler or signal.SIG_DFL)


def plain_environment() -> dict[str, str]:
    """For Slurm's commands. A user's SQUEUE_STATES or the like would hide this job."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}


def slurm_end_time() -> float | None:
    """Slurm gives it in the environment from 23.02 on. Before that, squeue must be asked."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    with suppress(OSError, ValueError, subprocess.SubprocessError):  # "Unknown" if it has no limit
        return float(
            os.environ.get("SLURM_JOB_END_TIME")
            or subprocess.check_output(
                ["squeue", "--noheader", "--format=%e", f"--jobs={os.environ['SLURM_JOB_ID']}"],
                env=plain_environment() | {"SLURM_TIME_FORMAT": "%s"},
                stderr=subprocess.DEVNULL,
                timeout=10,
            )
        )
    return None


class Preemption:
    def __init__(self, deadline_seconds: float, margin_seconds: float) -> None:
        self._times: dict[str, float] = {}
        if deadline_seconds:
            self._times["its deadline"] = heard.began + deadline_seconds
        if end := slurm_end_time():
            # A short job must still get some work done, or requeueing it would never end.
            margin = min(margin_seconds, (end - time.time()) / 4)
            self._times["the end of its Slurm job"] = end - margin

    def reason(self) -> str | None:
        passed = (name for name, when in self._times.items() if time.time() >= when)
        return heard.names[0] if heard.names else next(passed, None)
