"""What a run's events.jsonl tells of its course."""

from pathlib import Path
from typing import Any, TypeAlias

from hpcdl.monitor.records import read_events

Event: TypeAlias = dict[str, Any]


class History:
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
