"""A run's folder. Only rank 0 writes to it. docs/formats.md describes its files."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from hpcdl.config import Config, to_toml
from hpcdl.errors import UserError
from hpcdl.files import explained, refuse_occupied, written_whole
from hpcdl.run.model import Model, save_model

VERSION = 1  # of summary.json and events.jsonl
CONFIG, LOG, EVENTS, SUMMARY = "config.toml", "train.log", "events.jsonl", "summary.json"


class RunFolder:
    def __init__(self, path: Path, config: Config) -> None:
        self.path = path
        refuse_occupied(path)
        with explained("write", path):
            path.mkdir(parents=True, exist_ok=True)
            # Exclusive, so that of two jobs given the same folder only one gets it.
            with (path / CONFIG).open("x", encoding="utf-8") as file:
                file.write(to_toml(config))
        self._saver = ThreadPoolExecutor(1, thread_name_prefix="hpcdl-save")
        self._saves: dict[str, Future[None]] = {}

    def log(self, line: str) -> None:
        self._append(LOG, f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {line}".encode(errors="replace"))

    def event(self, kind: str, **fields: Any) -> None:
        self._append(EVENTS, msgspec.json.encode({"event": kind, "time": time.time(), **fields}))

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


def is_run(path: Path) -> bool:
    return (path / CONFIG).is_file() and (path / EVENTS).is_file()


def read_summary(run: Path) -> dict[str, Any] | None:
    """None while the run has not ended."""
    if not (run / SUMMARY).exists():
        return None
    with explained("read", run / SUMMARY):
        try:
            return msgspec.json.decode((run / SUMMARY).read_bytes(), type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise UserError(f"{run / SUMMARY} is damaged ({error}).") from error
