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
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

from hpcdl.monitor.records import History
from hpcdl.study.scores import Examples
from hpcdl.study.trials import Sweep, Trial, shown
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
    "text.parse_math": False,  # a $ in a user's name is not mathematics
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


def curve(history: History, metric: str | None) -> list[tuple[float, float]]:
    """Returns the points of a validation metric, or of the training loss if `metric` is None."""
    if metric is None:
        return [(e["epochs"], e["loss"]) for e in history.course("progress", "epochs")]
    events = history.course("evaluation", "epochs", split="valid")
    return [(e["epochs"], e["metrics"].get(metric)) for e in events]


def by_fold(histories: Sequence[History], folds: int, metric: str | None, axes: Axes) -> None:
    for index, history in enumerate(histories):
        label = f"fold {index}" if index < folds else None
        _line(axes, curve(history, metric), index % folds, label)
    if 1 < folds <= len(PALETTE):
        _legend(axes)


def by_result(
    results: Sequence[tuple[str, Sequence[History]]], metric: str | None, axes: Axes
) -> None:
    """Draws a line for each run, in a colour for each result."""
    handles = []
    for index, (_, histories) in enumerate(results):
        alpha = 1 if len(histories) == 1 else 0.6
        handles += [_line(axes, curve(each, metric), index, None, alpha) for each in histories][:1]
    names = [printable(name)[-30:] for name, _ in results]
    axes.figure.legend(handles, names, loc="outside upper right", ncols=3, handlelength=1.2)


def by_setting(sweep: Sweep, trials: Sequence[Trial], key: str, axes: Axes) -> None:
    """Draws the scores of `trials`, sorted best first. Failed ones lie along the worse edge."""
    values = sweep.space[key]

    def places(chosen: Sequence[Trial]) -> list[float]:
        return [
            values.index(e.settings[key]) if isinstance(values, list) else e.settings[key]
            for e in chosen
        ]

    for state, colour in ("pruned", GREY), ("finished", BLUE):
        if own := [each for each in trials if each.state == state]:
            axes.plot(places(own), [e.value for e in own], "o", ms=4.5, c=colour, label=state)  # type: ignore[arg-type]
    best = [each.value or 0.0 for each in trials[:1]]
    axes.plot(places(trials[:1]), best, "o", ms=10, mfc="none", c=GREEN, label="winner")
    if failed := [each for each in trials if each.error]:
        edge = [0.02 if sweep.mode == "max" else 0.98] * len(failed)
        transform = axes.get_xaxis_transform()
        axes.plot(places(failed), edge, "x", c=ORANGE, transform=transform, label="no score")
    if isinstance(values, list):
        axes.set_xticks(range(len(values)), [printable(shown(each))[:20] for each in values])
        axes.set_xlim(-0.5, len(values) - 0.5)
    elif values.log:  # the default labels of a log axis need mathtext, which is off
        axes.set_xscale("log")
        few = values.high / values.low < 300
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if few else (1,)))
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(printable(key))
    _legend(axes)


def picture(examples: Examples, axes: Axes) -> None:
    """Draws the true image beside the predicted one, on one colour scale."""
    truth, predicted = (np.array(each, float) for each in (examples.truths, examples.predictions))
    gap = np.full((len(truth), max(truth.shape[1] // 16, 1)), np.nan)
    image = axes.imshow(np.hstack([truth, gap, predicted]), interpolation="nearest")
    middles = [(truth.shape[1] - 1) / 2 + each for each in (0, truth.shape[1] + gap.shape[1])]
    axes.set(xticks=middles, xticklabels=["true", "predicted"], yticks=[], frame_on=False)
    axes.grid(False)
    axes.figure.colorbar(image, shrink=0.8)


def hypnograms(examples: Examples, classes: Sequence[str], axes: Axes) -> None:
    """Draws the true classes above the predicted ones, and marks the mistakes."""
    truths, predictions = np.array(examples.truths), np.array(examples.predictions)
    seen = np.union1d(truths[truths >= 0], predictions)
    true, predicted = (np.searchsorted(seen, each).astype(float) for each in (truths, predictions))
    true[truths < 0] = np.nan
    predicted += len(seen) + 1
    wrong = np.flatnonzero((truths != predictions) & (truths >= 0))
    axes.stairs(true, baseline=None, color="#333333", linewidth=1, label="true")
    axes.stairs(predicted, baseline=None, color=BLUE, linewidth=1, label="predicted")
    axes.plot(wrong + 0.5, predicted[wrong], ".", color=ORANGE, markersize=3.5, label="wrong")
    names = [printable(classes[each])[:20] for each in seen]
    axes.set_yticks([*range(len(seen)), *range(len(seen) + 1, 2 * len(seen) + 1)], names * 2)
    axes.set(xlabel="step", xlim=(0, len(truths)), ylim=(2 * len(seen) + 0.5, -0.5))
    _legend(axes)


def targets(examples: Examples, axes: Axes) -> None:
    truths = np.array(examples.truths, float)  # a missing target is None
    axes.plot(truths, examples.predictions, ".", color=BLUE, alpha=0.5, markersize=4)
    axes.axline((examples.predictions[0],) * 2, slope=1, color="#8a919c", linewidth=0.8)
    axes.set(xlabel="true", ylabel="predicted")


def worker_rates(histories: Sequence[History], axes: Axes) -> None:
    _by_worker(
        axes, histories, lambda load, worker: worker["samples"] / (load["interval"] or np.nan)
    )
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))


def worker_distances(histories: Sequence[History], axes: Axes) -> None:
    _by_worker(axes, histories, lambda load, worker: worker["distance"])


def time_shares(histories: Sequence[History], axes: Axes) -> None:
    """Draws how each worker spent its time, including work that was lost and repeated."""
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


def _line(
    axes: Axes, points: list[tuple[float, float]], colour: int, label: str | None, alpha: float = 1
) -> Line2D:
    x, y = np.array(points, float).reshape(-1, 2).T
    style, own = ".-" if len(points) < 4 else "-", PALETTE[colour % len(PALETTE)]
    axes.set_xlabel("epoch")
    axes.update_datalim([(0, 0)], updatey=False)
    return axes.plot(x, y, style, color=own, label=label, alpha=alpha)[0]


def _by_worker(
    axes: Axes, histories: Sequence[History], value: Callable[[Any, Any], float | None]
) -> None:
    """Draws a study's runs one after another. Each value is constant over its interval."""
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
    axes.set(
        xlabel="seconds of training, run after run" if histories[1:] else "seconds of training",
        xlim=0,
    )
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    if len(points) <= len(PALETTE):
        _legend(axes)


def _legend(axes: Axes) -> None:
    axes.figure.legend(loc="outside upper right", ncols=5, handlelength=1.2, columnspacing=1.2)
