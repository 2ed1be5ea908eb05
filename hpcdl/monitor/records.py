"""Reads what a run's folder says of the run. docs/formats.md describes its files."""

from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from hpcdl.errors import UserError
from hpcdl.files import check_seal, explained

VERSION = 1  # of summary.json and events.jsonl
CONFIG, LOG, EVENTS, SUMMARY = "config.toml", "train.log", "events.jsonl", "summary.json"


def is_run(path: Path) -> bool:
    return (path / CONFIG).is_file() and (path / EVENTS).is_file()


def read_summary(run: Path) -> dict[str, Any] | None:
    """None while the run has not ended."""
    if not (run / SUMMARY).exists():
        return None
    with explained("read", run / SUMMARY):
        try:
            summary = msgspec.json.decode(text := (run / SUMMARY).read_bytes(), type=dict[str, Any])
            check_seal(text)
            return summary
        except (msgspec.DecodeError, ValueError) as error:
            raise UserError(f"{run / SUMMARY} is damaged ({error}).") from error


def read_events(run: Path) -> list[dict[str, Any]]:
    events = []
    with explained("read", run / EVENTS), (run / EVENTS).open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError):  # a killed job can leave half a line
                events.append(msgspec.json.decode(line, type=dict[str, Any]))
    return events


Event: TypeAlias = dict[str, Any]


class History:
    """A run's events."""

    def __init__(self, run: Path) -> None:
        self.name, self._events = run.name, read_events(run)

    def events(self, kind: str, **wanted: str) -> list[Event]:
        fields = {"event": kind, **wanted}.items()
        return [event for event in self._events if fields <= event.items()]

    def course(self, kind: str, clock: str, **wanted: str) -> list[Event]:
        """Without the stretches that were lost, and trained again after a resume."""
        kept: list[Event] = []
        for event in self.events(kind, **wanted):
            while kept and kept[-1][clock] > event[clock]:
                kept.pop()
            kept.append(event)
        return kept
