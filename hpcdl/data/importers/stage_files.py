"""Hypnograms in text files: a table of onsets and durations, or one stage on each line."""

import math
import re
from pathlib import Path

from hpcdl.data.account import Account
from hpcdl.data.importers.hypnogram import Annotation, LabelMap
from hpcdl.data.importers.numbers import decimal_mark, has_thousands_points, parse_number
from hpcdl.data.importers.table import DELIMITERS, Table
from hpcdl.errors import UserError
from hpcdl.files import open_text
from hpcdl.text import tidy

_HEADER = re.compile(r"(sleep[ _-]?)?(stages?|hypnogram|scores?|labels?|annotations?)", re.I)
_WHOLE = re.compile(r"-?\d(\.0*(e\+0+)?)", re.I)  # as numpy.savetxt and spreadsheets write 2


def read_stage_list(
    path: Path, each_seconds: float, signal_seconds: float, label_map: LabelMap, account: Account
) -> list[Annotation]:
    """Empty if the file is no such list. A line's place is its time, so none may be lost."""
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
        account.warn(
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


def read_stage_table(path: Path, label_map: LabelMap, account: Account) -> list[Annotation]:
    """Its onsets count from the start of the signal."""
    table = Table(path, names := ("onset", "duration", "stage"))
    columns = [table.column(name) for name in names]
    rows = {line: [tidy(cells[index]) for index in columns] for line, cells in table.rows(account)}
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
