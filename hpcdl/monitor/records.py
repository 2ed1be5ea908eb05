"""Reads what a run's folder says of the run. docs/formats.md describes its files."""

import fcntl
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from hpcdl.errors import UserError
from hpcdl.files import explained

VERSION = 1  # of summary.json and events.jsonl
CONFIG, LOG, EVENTS, SUMMARY = "config.toml", "train.log", "events.jsonl", "summary.json"
LOCK = ".lock"
SILENT_SECONDS = 120  # with no locks, a run that logged nothing for so long is taken for dead


def is_run(path: Path) -> bool:
    return (path / CONFIG).is_file() and (path / EVENTS).is_file()


def is_alive(run: Path) -> bool:
    try:
        with (run / LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # the file system has no locks
        return has_logged_lately(run)
    return False


def has_logged_lately(run: Path) -> bool:
    is_open = (run / EVENTS).exists() and not (run / SUMMARY).exists()
    return is_open and time.time() - (run / EVENTS).stat().st_mtime < SILENT_SECONDS


def read_summary(run: Path) -> dict[str, Any] | None:
    """None while the run has not ended."""
    if not (run / SUMMARY).exists():
        return None
    with explained("read", run / SUMMARY):
        try:
            return msgspec.json.decode((run / SUMMARY).read_bytes(), type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise UserError(f"{run / SUMMARY} is damaged ({error}).") from error


def read_events(run: Path) -> list[dict[str, Any]]:
    events = []
    with explained("read", run / EVENTS), (run / EVENTS).open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError):  # a killed job can leave half a line
                events.append(msgspec.json.decode(line, type=dict[str, Any]))
    return events
