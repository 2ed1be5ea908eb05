"""The report page's charts. Each function draws on the axes that it is given."""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from hpcdl.monitor.records import History
from hpcdl.study.scores import Examples
from hpcdl.text import printable

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#c4c9d0"  # safe for colour blindness
PALETTE = BLUE, ORANGE, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#6f4e9c", "#555555"
STYLE: dict[Any, Any] = {
    "axes.edgecolor": "#8a919c",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 8.5,
    "grid.color": "#eceef1",
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "svg.fonttype": "none",  # the browser has glyphs for any script
    "svg.hashsalt": "hpcdl",  # the same runs give the same page
    "text.parse_math": False,  # a $ in a user's name stays one
}
MOST_BARS = 32
ACTIVITIES = {"compute": "computing", "data": "waiting for data", "score": "scoring"}


def svg(draw: Callable[[Axes], None], width: float, height: float) -> bytes:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, image = Figure((width, height), layout="constrained"), io.BytesIO()
        draw(figure.add_subplot())
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()


def training_loss(histories: Sequence[History], folds: int, axes: Axes) -> None:
    courses = (each.course("progress", "epochs") for each in histories)
    _by_fold(axes, [[(e["epochs"], e["loss"]) for e in each] for each in courses], folds)


def validation(histories: Sequence[History], folds: int, metric: str, axes: Axes) -> None:
    courses = (each.course("evaluation", "epochs", split="valid") for each in histories)
    _by_fold(
        axes, [[(e["epochs"], e["metrics"].get(metric)) for e in each] for each in courses], folds
    )


def night(examples: Examples, classes: Sequence[str], axes: Axes) -> None:
    """Two hypnograms, one over the other, with the mistakes marked on the predicted one."""
    truths, guesses = np.array(examples.truths), np.array(examples.predictions)
    shown = np.union1d(truths[truths >= 0], guesses)
    true, guessed = (np.searchsorted(shown, each).astype(float) for each in (truths, guesses))
    true[truths < 0] = np.nan
    guessed += len(shown) + 1
    wrong = np.flatnonzero((truths != guesses) & (truths >= 0))
    axes.stairs(true, baseline=None, color="#333333", linewidth=1, label="true")
    axes.stairs(guessed, baseline=None, color=BLUE, linewidth=1, label="predicted")
    axes.plot(wrong + 0.5, guessed[wrong], ".", color=ORANGE, markersize=3.5, label="wrong")
    names = [printable(classes[each])[:20] for each in shown]
    axes.set_yticks([*range(len(shown)), *range(len(shown) + 1, 2 * len(shown) + 1)], names * 2)
    axes.set(xlabel="step", xlim=(0, len(truths)), ylim=(2 * len(shown) + 0.5, -0.5))
    _legend(axes)


def targets(examples: Examples, axes: Axes) -> None:
    axes.plot(examples.truths, examples.predictions, ".", color=BLUE, alpha=0.5, markersize=4)
    axes.axline((examples.truths[0],) * 2, slope=1, color="#8a919c", linewidth=0.8)
    axes.set(xlabel="true", ylabel="predicted")


def worker_rates(histories: Sequence[History], axes: Axes) -> None:
    _by_worker(
        axes, histories, lambda load, worker: worker["samples"] / (load["interval"] or np.nan)
    )
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))


def worker_distances(histories: Sequence[History], axes: Axes) -> None:
    _by_worker(axes, histories, lambda load, worker: worker["distance"])


def time_shares(histories: Sequence[History], axes: Axes) -> None:
    """Work that was lost and done again took time too, so every event counts."""
    seconds: dict[int, Any] = defaultdict(int)
    for load in (event for each in histories for event in each.events("load")):
        for worker in load["workers"]:
            busy = [worker[f"{activity}_seconds"] for activity in ACTIVITIES]
            seconds[worker["rank"]] += np.array([*busy, max(load["interval"] - sum(busy), 0)])
    ranks = sorted(seconds)
    shares = np.array([seconds[rank] / (seconds[rank].sum() or 1) for rank in ranks])
    starts, labels = shares.cumsum(axis=1) - shares, [*ACTIVITIES.values(), "exchanging or waiting"]
    for index, colour in enumerate((BLUE, ORANGE, GREEN, GREY)):
        axes.barh(ranks, shares[:, index], left=starts[:, index], color=colour, label=labels[index])
    named = ranks[:: 1 + len(ranks) // MOST_BARS]
    axes.set_yticks(named, [f"rank {rank}" for rank in named])
    axes.set(xlim=(0, 1), ylim=(ranks[-1] + 0.5, ranks[0] - 0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(False)
    _legend(axes)


def _by_fold(axes: Axes, courses: list[list[tuple[float, float]]], folds: int) -> None:
    for index, points in enumerate(courses):
        label = f"fold {index}" if index < folds else None
        colour = PALETTE[index % folds % len(PALETTE)]
        marker = "." if len(points) < 4 else ""
        axes.plot(*np.array(points, float).reshape(-1, 2).T, marker + "-", c=colour, label=label)
    axes.set(xlabel="epoch", xlim=0)
    if 1 < folds <= len(PALETTE):
        _legend(axes)


def _by_worker(
    axes: Axes, histories: Sequence[History], value: Callable[[Any, Any], float | None]
) -> None:
    """A study's runs lie end to end. Each value is level over the interval that it covers."""
    points: dict[int, list[tuple[float, float | None]]] = defaultdict(list)
    start = 0.0
    for loads in filter(None, (each.course("load", "seconds") for each in histories)):
        if start:
            axes.axvline(start, color=GREY, linewidth=0.8, linestyle=":")
        times = [start, *(start + load["seconds"] for load in loads)]
        for load, span in zip(loads, pairwise(times), strict=True):
            for worker in load["workers"]:
                points[worker["rank"]] += [(time, value(load, worker)) for time in span]
        start = times[-1]
        for line in points.values():
            line.append((start, None))
    for index, rank in enumerate(sorted(points)):
        colour = PALETTE[index % len(PALETTE)]
        axes.plot(*np.array(points[rank], float).T, color=colour, label=f"rank {rank}")
    axes.set(xlabel="seconds of training" + ", run after run" * (len(histories) > 1), xlim=0)
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    if len(points) <= len(PALETTE):
        _legend(axes)


def _legend(axes: Axes) -> None:
    axes.figure.legend(loc="outside upper right", ncols=5, handlelength=1.2, columnspacing=1.2)
