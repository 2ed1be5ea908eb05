"""Reads sleep stages from EDF annotations, from a table, or from a list with one on each line."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.import_report import ImportReport
from hpcdl.data.importers.numbers import decimal_mark, has_thousands_points, parse_number
from hpcdl.data.importers.table import DELIMITERS, Table
from hpcdl.errors import UserError, some
from hpcdl.files import open_text
from hpcdl.text import tidy

UNSCORED, UNMARKED = "", -2
# Rechtschaffen and Kales' stages, with 3 and 4 merged, and the AASM's.
STAGES = {"w": "W", "wake": "W", "awake": "W", "r": "REM", "rem": "REM"}
STAGES |= {
    f"{kind}{n}": f"N{min(n, 3)}" for kind in ("", "n", "nrem", "nrem ") for n in range(1, 5)
}
STAGES |= {"?": UNSCORED, "movement time": UNSCORED, "movement": UNSCORED, "unscored": UNSCORED}
ORDER = ("W", "N1", "N2", "N3", "N4", "REM")  # others come last, since weights may go by index
_PREFIX = re.compile(r"^(sleep[ _-])?stage[ _-]*")
_CODE = re.compile(r"( sleep)?\|\d$")  # as in the National Sleep Research Resource's "REM sleep|5"
_LIKE_A_STAGE = re.compile(r"^\d$|^[ns]\d$|\bn?rem\b|wake|sws|(light|deep|slow.wave) sleep")

Annotation: TypeAlias = tuple[float, float | None, str]  # onset and duration in seconds, and text
_HEADER = re.compile(r"(sleep[ _-]?)?(stages?|hypnogram|scores?|labels?|annotations?)", re.I)
_WHOLE = re.compile(r"-?\d(\.0*(e\+0+)?)", re.I)  # as numpy.savetxt and spreadsheets write 2


def _key(annotation: str) -> str:
    return _CODE.sub("", _PREFIX.sub("", annotation.strip().lower()))


class LabelMap:
    """Maps annotations to classes. `changes` overrides the standard stages in STAGES."""

    def __init__(self, changes: Mapping[str, str]) -> None:
        self._names = STAGES | {_key(text): name for text, name in changes.items()}
        names = dict.fromkeys(filter(None, self._names.values()))
        self.classes = (*(n for n in ORDER if n in names), *(n for n in names if n not in ORDER))
        self._given = set(map(_key, changes))
        awake = {"W", *(name for key, name in self._names.items() if STAGES.get(key) == "W")}
        awake |= {name for name in names if STAGES.get(name.lower()) == "W"}
        self.asleep = [place for place, name in enumerate(self.classes) if name not in awake]

    def knows(self, annotation: str) -> bool:
        return _key(annotation) in self._names

    def labels(
        self,
        path: Path,
        annotations: Sequence[Annotation],
        centres: HostArray,
        window: float,
        report: ImportReport,
    ) -> HostArray:
        """Return the class at each window's centre, or -1. Times are on the annotations' clock."""
        self._check_codes(path, {text for *_, text in annotations})
        labels, events = np.full(len(centres), UNMARKED), []
        report.count("annotations", len(annotations))
        for onset, duration, text in annotations:
            windows = labels[
                slice(*np.searchsorted(centres, [onset, onset + (duration or window)]))
            ]
            if (name := self._names.get(_key(text))) is None:
                events.append((text, duration, windows))
                continue
            label, place = self.classes.index(name) if name else -1, f"{path} at {onset:g} s"
            if clashes := ((windows != UNMARKED) & (windows != label)).sum():
                what = "windows with two stages, of which the later is taken"
                report.warn(what, place, count=clashes, cure="Correct the hypnogram.")
            if name and not len(windows):
                report.left_out("stages that cover no window's centre", place)
            if name and len(windows) and _key(text)[-1:] == "4" and name == "N3":
                report.changed("windows of stage 4, merged into N3", count=len(windows))
            windows[...] = label
        _count_unmarked(path, labels, events, window, report)
        labels = labels.clip(-1)
        if labels.max() < 0:
            texts = some(sorted({text for _, _, text in annotations})) or "none"
            raise UserError(
                f"{path} gives no stage for any window of the signal. Its annotations: {texts}. "
                "Give --hypnogram, --map or --no-labels."
            )
        return labels

    def _check_codes(self, path: Path, texts: set[str]) -> None:
        codes = {text for text in texts if text.strip().isdecimal()}
        has_names = any(self._names.get(_key(text)) for text in texts - codes)
        stages = {text for text in texts if _PREFIX.match(text.strip().lower())}
        stages |= codes if any(map(self.knows, codes)) and not has_names else set()
        unknown = sorted(text for text in stages if not self.knows(text))
        # With 0 for wake and no 5, many sites mean REM by 4.
        if "0" in stages and "4" in stages and not {"4", "5"} & (self._given | stages - {"4"}):
            unknown.append("4")
        if unknown:
            maps = " ".join(f"--map '{text}=CLASS'" for text in unknown[:8])
            raise UserError(
                f"{path} has the unknown stage {some(map(repr, unknown))}. Give {maps}."
            )


def _count_unmarked(
    path: Path,
    labels: HostArray,
    events: Sequence[tuple[str, float | None, HostArray]],
    window: float,
    report: ImportReport,
) -> None:
    """Report annotations that are not stages, and windows that no stage covers.

    Each of the `events` is an annotation's text, its duration and its slice of `labels`.
    """
    for text, count in Counter(text for text, *_ in events).items():
        report.left_out("annotations that are no stage", repr(text), count=count)
    suspects = {
        text
        for text, duration, windows in events
        if (windows == UNMARKED).any()
        and ((duration or 0) >= window or _LIKE_A_STAGE.search(_key(text)))
    }
    report.warn(
        "annotations that are no known stage, on windows that have none",
        *(f"{text!r} in {path}" for text in sorted(suspects)),
        cure="Give --map 'ANNOTATION=CLASS', or 'ANNOTATION=' if it is not to be scored.",
    )
    marked = np.flatnonzero(labels != UNMARKED)
    if not suspects and len(marked) and (gaps := int(np.ptp(marked)) + 1 - len(marked)):
        cure = "They would not be scored. Does each stage have its duration?"
        report.warn("windows in gaps of the hypnogram", path, count=gaps, cure=cure)


def is_hypnogram(path: Path) -> bool:
    return re.search(r"hypnogram|sleepscoring", path.name, re.IGNORECASE) is not None


def hypnogram_for(signals: Path, candidates: Sequence[Path]) -> Path | None:
    """Return the candidate that has the same name as the signal file, apart from its suffix.

    In Sleep-EDF, the last character before "-PSG" differs: SC4001E0-PSG goes with
    SC4001EC-Hypnogram, where C is the scorer. It may differ only if it is a letter, or else night1
    would be paired with night2.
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


def read_stage_list(
    path: Path,
    each_seconds: float,
    signal_seconds: float,
    label_map: LabelMap,
    report: ImportReport,
) -> list[Annotation]:
    """Read a file with one stage on each line, or return [] if it is not such a file.

    A stage's time follows from its position, so an empty line among the stages is refused.
    """
    with open_text(path) as file:
        cells = (tidy(text).strip(f'{DELIMITERS}"\x1a ') for text in file)
        lines = {number: cell for number, cell in enumerate(cells, 1) if cell}
    if not lines or any(
        re.search(f"[{DELIMITERS}]|onset", e, re.I) and not label_map.knows(e)
        for e in lines.values()
    ):
        return []
    if _HEADER.fullmatch(lines[first := min(lines)]):
        del lines[first]
    numbers = list(lines)
    spacing = 2 if numbers[2:] and all(each % 2 == numbers[0] % 2 for each in numbers) else 1
    stages: list[Annotation] = []
    for place, (line, text) in enumerate(lines.items()):
        if line != numbers[0] + place * spacing:
            raise UserError(
                f"{path}, line {line - 1} is empty, and may stand for a stage. Write ? for one "
                "that is not scored, or remove the line."
            )
        stage = text.removesuffix(whole[1]) if (whole := _WHOLE.fullmatch(text)) else text
        _check_known(path, line, stage, label_map)
        stages.append((place * each_seconds, each_seconds, stage))
    if abs(len(stages) - (fitting := math.floor(signal_seconds / each_seconds))) > 1:
        report.warn(
            "hypnograms that are not as long as their signal",
            f"{path} has {len(stages):,} stages for {fitting:,}",
            cure=f"Do both start together, and is a line {each_seconds:g} s? See --stage-seconds.",
        )
    return stages


def _check_known(path: Path, line: int, stage: str, label_map: LabelMap) -> None:
    if not label_map.knows(stage):
        raise UserError(
            f"{path}, line {line}: the stage {stage!r} is unknown. Give --map '{stage}=CLASS'."
        )


def read_stage_table(path: Path, label_map: LabelMap, report: ImportReport) -> list[Annotation]:
    """Read a table of onsets, durations and stages, timed from the start of the signal."""
    table = Table(path, names := ("onset", "duration", "stage"))
    columns = [table.column(name) for name in names]
    rows = {line: [tidy(cells[index]) for index in columns] for line, cells in table.rows(report)}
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
        _check_known(path, line, stage, label_map)
        annotations.append((onset, duration, stage))
    return annotations
