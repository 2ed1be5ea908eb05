"""A run's folder. Only rank 0 writes to it. docs/formats.md describes its files."""

import fcntl
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from hpcdl.checkpoint.model import Model, save_model
from hpcdl.config import Config, to_toml
from hpcdl.errors import UserError
from hpcdl.files import explained, refuse_occupied, written_whole
from hpcdl.monitor.records import (
    CONFIG,
    EVENTS,
    LOCK,
    LOG,
    SUMMARY,
    has_logged_lately,
    is_run,
    read_summary,
)
from hpcdl.monitor.tensorboard import TensorBoardLog

CLAIM_SECONDS = 1.0  # `hpcdl status`, or a job that is just dying, may hold the lock a moment


def check_folder(path: Path, resume: bool) -> None:
    """Refuses a folder that this job may not write to."""
    if not (path / LOCK).exists():
        refuse_occupied(path)
    elif (summary := read_summary(path)) and summary.get("status") == "finished":
        raise UserError(f"{path} already exists, and holds a finished run. Choose another --out.")
    elif not resume:
        raise UserError(f"{path} already exists. Go on with --resume, or choose another --out.")


def _claim(path: Path, resume: bool) -> IO[str]:
    """The open lock file, which is this job's until it is closed or the job dies."""
    with explained("write", path):
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / LOCK).open("a" if resume else "x")
    if _is_in_use(path, lock):
        lock.close()
        raise UserError(f"{path} is in use by another job. Wait for it, or choose another --out.")
    return lock


def _is_in_use(path: Path, lock: IO[str]) -> bool:
    for _ in range(10):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return False
        except BlockingIOError:
            time.sleep(CLAIM_SECONDS / 10)
        except OSError:  # the file system has no locks
            return _keeps_logging(path)
    return True


def _keeps_logging(path: Path) -> bool:
    sizes: set[int] = set()
    while has_logged_lately(path) and len(sizes) < 2:
        sizes.add((path / EVENTS).stat().st_size)
        time.sleep(CLAIM_SECONDS)
    return len(sizes) > 1


class RunFolder:
    def __init__(self, path: Path, config: Config, resume: bool) -> None:
        self.path = path
        self._board = TensorBoardLog(path) if config.train.tensorboard else None
        check_folder(path, resume)
        self._lock = _claim(path, resume)
        with explained("write", path):
            for leftover in path / SUMMARY, model_path(path, "last"), *path.rglob(".*.partial"):
                leftover.unlink(missing_ok=True)
        self._end_torn_line()
        with written_whole(path / CONFIG) as draft:
            draft.write_text(to_toml(config), encoding="utf-8")
        self._saver = ThreadPoolExecutor(1, thread_name_prefix="hpcdl-save")
        self._saves: dict[str, Future[None]] = {}

    def _end_torn_line(self) -> None:
        """Or it would spoil this start's first event."""
        with suppress(OSError), (self.path / EVENTS).open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":
                file.write(b"\n")

    def close(self) -> None:
        with self._lock:
            if self._board:
                self._board.close()

    def log(self, line: str) -> None:
        self._append(LOG, f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {line}".encode(errors="replace"))

    def event(self, kind: str, **fields: Any) -> None:
        self._append(EVENTS, msgspec.json.encode({"event": kind, "time": time.time(), **fields}))
        if self._board:
            self._board.event(kind, fields)

    def _append(self, name: str, line: bytes) -> None:
        with explained("write", self.path / name), (self.path / name).open("ab") as file:
            file.write(line + b"\n")

    def save_model(self, name: str, model: Model) -> None:
        """Returns at once, so that the server goes on serving. `wait_for_saves` reports errors."""
        if superseded := self._saves.get(name):
            superseded.cancel()
        self._saves[name] = self._saver.submit(save_model, model, model_path(self.path, name))

    def wait_for_saves(self) -> None:
        self._saver.shutdown()
        while self._saves:
            self._saves.popitem()[1].result()

    def write_summary(self, summary: dict[str, Any]) -> None:
        with written_whole(self.path / SUMMARY) as draft:
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(summary)) + b"\n")


def model_path(run: Path, name: str) -> Path:
    return run / f"{name}.h5"


def find_model(run: Path, which: str) -> Path:
    if run.is_file():
        return run
    path = model_path(run, which)
    if path.exists():
        return path
    if not is_run(run):
        state = "is not a run's folder" if run.exists() else "does not exist"
        raise UserError(f"{run} {state}. Give the folder that `hpcdl train --out` wrote.")
    summary = read_summary(run)
    state = f"its status is {summary.get('status')}" if summary else "it has not ended"
    saved = " or ".join(map(str, sorted(run.glob("*.h5"))))
    raise UserError(
        f"{run} has no {which} model: {state}." + (f" You can give {saved}." if saved else "")
    )
