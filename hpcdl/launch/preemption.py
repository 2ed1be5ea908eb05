"""Decides when a run stops: on a signal, at its deadline, or shortly before its Slurm job ends.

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
class _Received:
    """The stop signals that this process has received since it began to listen."""

    since: float = field(default_factory=time.time)
    signals: list[str] = field(default_factory=list)


received = _Received()


def _on_signal(number: int, frame: object) -> None:
    if number == signal.SIGINT and "SIGINT" in received.signals:
        raise KeyboardInterrupt  # a second Ctrl-C does not wait for the checkpoint
    received.signals.append(signal.Signals(number).name)


def listen() -> dict[signal.Signals, Any]:
    """Records stop signals from now on, instead of dying. Returns the handlers it replaced."""
    if signal.getsignal(signal.SIGUSR1) is _on_signal:
        return {}
    received.since, received.signals = time.time(), []
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, _on_signal) for number in STOP_SIGNALS}


@contextmanager
def listening() -> Iterator[None]:
    replaced = listen()
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler or signal.SIG_DFL)


def slurm_environment() -> dict[str, str]:
    """The environment for Slurm's commands, without the variables that filter squeue's output."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}


def slurm_end_time() -> float | None:
    """When this job ends. Slurm sets a variable since 23.02; for older ones, ask squeue."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    with suppress(OSError, ValueError, subprocess.SubprocessError):  # "Unknown" if it has no limit
        return float(
            os.environ.get("SLURM_JOB_END_TIME")
            or subprocess.check_output(
                ["squeue", "--noheader", "--format=%e", f"--jobs={os.environ['SLURM_JOB_ID']}"],
                env=slurm_environment() | {"SLURM_TIME_FORMAT": "%s"},
                stderr=subprocess.DEVNULL,
                timeout=10,
            )
        )
    return None


class Preemption:
    """Tells the server when to save a checkpoint and stop."""

    def __init__(self, deadline_seconds: float, margin_seconds: float) -> None:
        self._times: dict[str, float] = {}
        if deadline_seconds:
            self._times["its deadline"] = received.since + deadline_seconds
        if end := slurm_end_time():
            # A short job must still get some work done, or requeueing it would never end.
            margin = min(margin_seconds, (end - time.time()) / 4)
            self._times["the end of its Slurm job"] = end - margin

    def reason(self) -> str | None:
        """Why the run must stop now, or None if it may continue."""
        passed = (name for name, when in self._times.items() if time.time() >= when)
        return received.signals[0] if received.signals else next(passed, None)
