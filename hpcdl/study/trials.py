"""A sweep's folder. docs/formats.md describes its files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from hpcdl.study.records import Record, read_record, write_record
from hpcdl.study.space import Space

SWEEP, WINNER, BEST_CONFIG = "sweep.json", "winner.json", "best.toml"
ADVICE = "Restore it, or start a new sweep."

State = Literal["unfinished", "finished", "pruned", "diverged", "refused", "failed", "stuck"]


class Sweep(Record, frozen=True, kw_only=True, tag="hpcdl-sweep"):
    space: Space
    trials: int
    is_grid: bool  # otherwise its trials are sampled
    prunes: bool
    metric: str
    mode: str
    seed: int
    identity: dict[str, Any]  # what all of its trials must share
    warnings: list[str]

    def ranked(self, trials: Iterable["Trial"]) -> list["Trial"]:
        """Sorts finished trials first, best first. In a tie, the earlier trial wins."""
        sign = -1 if self.mode == "max" else 1
        return sorted(
            trials,
            key=lambda e: (e.state != "finished", e.value is None, sign * (e.value or 0), e.number),
        )


class Trial(Record, frozen=True, kw_only=True, tag="hpcdl-trial"):
    number: int
    settings: dict[str, Any]
    state: State = "unfinished"
    value: float | None = None  # its best validation score
    curve: dict[int, float] = {}  # noqa: RUF012
    is_hopeless: bool = False
    error: str = ""

    @property
    def has_ended(self) -> bool:
        """A refused or failed trial is retried, since the cause may lie in one node or in code."""
        return self.state not in ("unfinished", "refused", "failed")

    def describe(self) -> str:
        return ", ".join(f"{key} {shown(value)}" for key, value in self.settings.items())


class Winner(Record, frozen=True, kw_only=True, tag="hpcdl-winner"):
    number: int
    test: dict[str, Any] | None
    test_data: str | None  # its fingerprint
    tested: list[int]  # every trial that was ever scored on test data


def shown(value: Any) -> str:
    """A setting, as it would be typed."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_sweep(folder: Path) -> bool:
    return (folder / SWEEP).is_file()


def read_sweep(folder: Path) -> Sweep:
    return read_record(Sweep, folder / SWEEP, ADVICE)


def read_winner(folder: Path) -> Winner | None:
    return read_record(Winner, folder / WINNER, ADVICE) if (folder / WINNER).exists() else None


def trial_folder(folder: Path, number: int) -> Path:
    return folder / f"trial-{number:03}"


class Trials:
    """The records of a sweep's trials. A trial that has ended is read only once."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._ended = folder, dict[Path, Trial]()

    def get(self, number: int) -> Trial | None:
        return self._read(path) if (path := self._path(number)).exists() else None

    def all(self) -> list[Trial]:
        found = map(self._read, self._folder.glob("trial-*[0-9].json"))
        return sorted(found, key=lambda each: each.number)

    def write(self, trial: Trial) -> None:
        write_record(trial, self._path(trial.number))

    def _path(self, number: int) -> Path:
        return trial_folder(self._folder, number).with_suffix(".json")

    def _read(self, path: Path) -> Trial:
        trial = self._ended.get(path) or read_record(Trial, path, "Remove it and its run's folder.")
        if trial.has_ended:
            self._ended[path] = trial
        return trial
