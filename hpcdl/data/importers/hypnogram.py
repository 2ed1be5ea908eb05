"""Sleep stages from EDF+ annotations, or from a table."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.importers.numbers import decimal_mark, has_thousands_points, parse_number
from hpcdl.data.importers.table import Table, tidy
from hpcdl.errors import UserError, some

UNSCORED = ""
# Rechtschaffen and Kales' stages, with 3 and 4 merged, and the AASM's.
STAGES = {"w": "W", "wake": "W", "1": "N1", "n1": "N1", "2": "N2", "n2": "N2"}
STAGES |= {"3": "N3", "4": "N3", "n3": "N3", "n4": "N3", "r": "REM", "rem": "REM"}
STAGES |= {"?": UNSCORED, "movement time": UNSCORED}
_PREFIX = re.compile(r"^(sleep[ _-])?stage[ _-]*")

Annotation: TypeAlias = tuple[float, float | None, str]  # onset and duration in seconds, and text


def _key(annotation: str) -> str:
    return _PREFIX.sub("", annotation.strip().lower())


class LabelMap:
    """`changes` maps annotations to classes, or to UNSCORED, over the usual stages."""

    def __init__(self, changes: Mapping[str, str]) -> None:
        self._names = STAGES | {_key(text): name for text, name in changes.items()}
        self.classes = tuple(name for name in dict.fromkeys(self._names.values()) if name)

    def knows(self, annotation: str) -> bool:
        return _key(annotation) in self._names

    def labels(
        self, path: Path, annotations: Sequence[Annotation], centres: HostArray, window: float
    ) -> HostArray:
        """The class at each window's centre, in seconds on the annotations' clock, or else -1."""
        labels = np.full(len(centres), -1)
        for onset, duration, text in annotations:
            name = self._names.get(_key(text))
            if name is None and _PREFIX.match(text.strip().lower()):
                raise UserError(
                    f"{path} has the unknown stage {text!r}. Give --map '{text}=CLASS'."
                )
            if name is not None:  # the others are events, such as "Lights off"
                first, stop = np.searchsorted(centres, [onset, onset + (duration or window)])
                labels[first:stop] = self.classes.index(name) if name else -1
        if labels.max() < 0:
            texts = some(sorted({text for _, _, text in annotations})) or "none"
            raise UserError(
                f"{path} gives no stage for any window of the signal. Its annotations: {texts}. "
                "Give --hypnogram, --map or --no-labels."
            )
        return labels


def read_stage_table(path: Path, label_map: LabelMap) -> list[Annotation]:
    """Its onsets count from the start of the signal."""
    table = Table(path, names := ("onset", "duration", "stage"))
    columns = [table.column(name) for name in names]
    rows = {line: [tidy(cells[index]) for index in columns] for line, cells in table.rows()}
    mark = decimal_mark(cell for cells in rows.values() for cell in cells[:2])
    annotations: list[Annotation] = []
    for line, (*times, stage) in rows.items():
        onset, duration = (parse_number(cell, mark) for cell in times)
        is_unclear = not mark and table.delimiter == ";" and any(map(has_thousands_points, times))
        if onset is None or duration is None or duration < 0 or is_unclear:
            raise UserError(
                f"{path}, line {line}: the onset and duration must be numbers of seconds with no "
                f"thousands mark, not {times[0]!r:.40} and {times[1]!r:.40}."
            )
        if not label_map.knows(stage):
            raise UserError(
                f"{path}, line {line}: the stage {stage!r} is unknown. Give --map '{stage}=CLASS'."
            )
        annotations.append((onset, duration, stage))
    return annotations


def is_hypnogram(path: Path) -> bool:
    return re.search(r"hypnogram|sleepscoring", path.name, re.IGNORECASE) is not None


def hypnogram_for(signals: Path, candidates: Sequence[Path]) -> Path | None:
    """The one named as `signals` is, up to the last character before any "-PSG".

    In Sleep-EDF that character is the scorer's: SC4001E0-PSG goes with SC4001EC-Hypnogram. It may
    differ only if it is a letter, or night1 would be paired with night2.
    """
    stem = re.sub(r"[-_ .]*psg$", "", signals.stem.lower())
    exact, near = [], []
    for path in candidates:
        other = re.sub(r"[-_ .]*(hypnogram|sleepscoring).*", "", path.stem.lower())
        if other == stem:
            exact.append(path)
        elif stem == f"{other[:-1]}0" and other[-1:].isalpha():
            near.append(path)
    if len(found := exact or near) > 1:
        raise UserError(f"{signals} matches {some(map(str, found))}. Choose with --hypnogram.")
    return found[0] if found else None
