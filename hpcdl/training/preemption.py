"""Notes the signals that ask a run to stop. Every rank listens, but only the server acts."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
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
