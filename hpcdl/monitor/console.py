"""What a person watching sees: lines of text and, on a terminal, a progress bar."""

import os
import sys
from collections.abc import Sequence
from typing import Self

from rich.console import Console as RichConsole
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from hpcdl.mpi.launcher import terminal_width
from hpcdl.tasks import Metrics
from hpcdl.tasks.base import as_detail
from hpcdl.text import aligned, printable

MOST_CLASSES_SHOWN = 20


class Console:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        width = None if quiet or os.environ.get("TERM") == "dumb" else terminal_width()
        self.has_bar = width is not None
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None),
            TaskProgressColumn(),
            TextColumn("{task.fields[details]}", markup=False),
            console=RichConsole(stderr=True, force_terminal=self.has_bar, width=width),
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self.has_bar,
        )
        self._task = self._progress.add_task("", total=1, details="", visible=False)

    def __enter__(self) -> Self:
        self._progress.start()
        self._progress.console.show_cursor()  # a killed job could not bring it back
        return self

    def __exit__(self, *_: object) -> None:
        if self.has_bar:
            self._progress.stop()

    def line(self, text: str) -> None:
        if self.has_bar:
            self._progress.console.print(text, markup=False, highlight=False, emoji=False)
        elif not self._quiet:
            try:
                print(text, flush=True)
            except BrokenPipeError:  # `| head` must not end a run, and the log has every line
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            except OSError:  # nor must a full disk, and the next line takes this one along
                pass

    def bar(self, share: float, title: str, details: str = "") -> None:
        self._progress.update(
            self._task, completed=share, description=title, details=details, visible=True
        )


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def flop_rate(per_second: float) -> str:
    unit, size = ("T", 1e12) if per_second >= 999.5e9 else ("G", 1e9)
    return f"{per_second / size:.3g} {unit}FLOP/s"


def figure(value: float) -> str:
    """Four places, unless those would hide a small error."""
    return f"{value:.3g}" if 0 < abs(value) < 0.01 else f"{value:.4f}"


def metrics_line(metrics: Metrics, criterion: str | None = None) -> str:
    """Of single classes and targets, it has only the `criterion`."""
    scores = [
        f"{name} {figure(value)}"
        for name, value in metrics.items()
        if isinstance(value, float) and (name == criterion or not as_detail(name))
    ]
    samples = (
        [f"({metrics['samples']:,} samples)"] if isinstance(metrics.get("samples"), int) else []
    )
    return printable("  ".join(scores + samples))


def detail_lines(metrics: Metrics) -> list[str]:
    """The confusion matrix, and the scores of each class or target, where those are few."""
    rows = detail_rows(metrics)
    table = aligned(rows, left=1) if 1 < len(rows) <= 1 + MOST_CLASSES_SHOWN else []
    return [*table, *_confusion_lines(metrics)]


def detail_rows(metrics: Metrics) -> list[list[str]]:
    """With a header."""
    cells = {pair: figure(value) for key, value in metrics.items() if (pair := as_detail(key))}
    kinds, names = (dict.fromkeys(pair[side] for pair in cells) for side in (0, 1))
    rows = ([printable(name), *(cells.get((kind, name), "") for kind in kinds)] for name in names)
    return [["", *kinds], *rows]


def _confusion_lines(metrics: Metrics) -> list[str]:
    classes: Sequence[str] = metrics.get("classes", ())
    if not 0 < len(classes) <= MOST_CLASSES_SHOWN:
        return []
    names = [printable(name)[:12] for name in classes]
    rows = [["true \\ predicted", *names]]
    rows += [[name, *map(str, row)] for name, row in zip(names, metrics["confusion"], strict=True)]
    return aligned(rows)
