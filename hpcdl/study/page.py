"""The report as an HTML page."""

import base64
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from rapidfuzz.distance import Levenshtein

from hpcdl import __version__
from hpcdl.monitor.console import duration
from hpcdl.monitor.records import read_summary
from hpcdl.monitor.utilization import server_busy
from hpcdl.study import figures
from hpcdl.study.history import History
from hpcdl.study.markup import document, table, tag
from hpcdl.study.results import RATES, Result
from hpcdl.study.tables import grid, legend, number, title
from hpcdl.tasks import Metrics
from hpcdl.text import printable

MOST_CLASSES, MOST_ROWS = 30, 12  # a longer table is folded away
HALF, WHOLE = 5.2, 10.7  # inches


def page(results: Sequence[Result]) -> str:
    return document(
        ", ".join(each.name for each in results),
        tag("h1", "Results"),
        table(grid(results, "±")),
        tag("p", " ".join(legend(results, "±"))),
        *map(_section, results),
        tag("footer", f"Made by hpcdl {__version__}."),
    )


def _section(result: Result) -> Element:
    histories = [History(run) for run in result.runs]
    summaries = [*filter(None, map(read_summary, result.runs))]
    teams = sorted({f"{each['workers']} worker(s), {each['device']}" for each in summaries})
    samples, seconds = (sum(s[k] for s in summaries) for k in ("samples", "train_seconds"))
    facts = f"{samples:,} samples trained in {duration(seconds)}, on {' or '.join(teams)}."
    panels = *_curves(result, histories), *_scores(result), *_examples(result), *_load(histories)
    return tag(
        "section", tag("h2", result.name), tag("p", facts), tag("div", *panels, Class="panels")
    )


def _curves(result: Result, histories: list[History]) -> Iterator[Element]:
    is_validated = any(each.events("evaluation", split="valid") for each in histories)
    loss = partial(figures.training_loss, histories, result.folds)
    yield _chart("Training loss", loss, HALF if is_validated else WHOLE)
    if is_validated:
        rate = next(each for each in RATES if each in result.metrics)
        curve = partial(figures.validation, histories, result.folds, rate)
        yield _chart(f"Validation {title(rate)}", curve)


def _scores(result: Result) -> Iterator[Element]:
    classes = result.metrics.get("classes", ())
    has_matrix = 0 < len(classes) <= MOST_CLASSES
    if has_matrix:
        caption = "Confusion matrix" + ", mean over seeds" * (result.seeds > 1)
        yield _panel(caption, _confusion(result.metrics), "wide" * (len(classes) > 6))
    if len(result.by_group) > 1:
        is_tall = has_matrix and len(classes) <= 6 and result.folds > 1  # beside both the others
        yield _panel("Scores by group", _parts("group", result.by_group), "tall" * is_tall)
    if result.folds > 1:
        folds = {str(index): each for index, each in enumerate(result.by_fold)}
        yield _panel("Scores by fold", _parts("fold", folds))


def _parts(unit: str, parts: dict[str, Metrics]) -> Element:
    rates = [rate for rate in RATES if rate in next(iter(parts.values()))]
    rows = [
        [name, f"{metrics['samples']:,}", *(number(rate, metrics[rate]) for rate in rates)]
        for name, metrics in parts.items()
    ]
    whole = table([[unit, "samples", *map(title, rates)], *rows])
    is_long = len(rows) > MOST_ROWS
    return tag("details", tag("summary", f"Show all {len(rows)}"), whole) if is_long else whole


def _confusion(metrics: Metrics) -> Element:
    """Shaded by each cell's share of its true class."""
    rows = []
    for name, counts, f1 in zip(*map(metrics.get, ("classes", "confusion", "f1")), strict=True):
        cells = []
        for count, share in zip(counts, np.divide(counts, sum(counts) or 1), strict=True):
            style = f"background: rgb(0 114 178 / {share:.2f})" + "; color: #fff" * int(share > 0.6)
            cells.append(tag("td", f"{count:,.0f}", style=style, title=f"{share:.1%}"))
        rows.append([name, *cells, f"{f1:.3f}"])
    return table([["true \\ predicted", *metrics["classes"], "F1"], *rows])


def _examples(result: Result) -> Iterator[Element]:
    if not (examples := result.examples):
        return
    if "cer" in result.metrics:
        rows = map(_compared, examples.truths, examples.predictions)
        yield _panel("Some test transcripts", table([["true", "decoded"], *rows]), "wide texts")
    elif "mse" in result.metrics:
        caption = f"True and predicted target of {len(examples.truths)} test samples"
        yield _chart(caption, partial(figures.targets, examples))
    else:
        draw = partial(figures.night, examples, result.metrics["classes"])
        yield _chart(f"A test recording: {PurePath(examples.source).name}", draw, WHOLE, 3)


def _compared(truth: str, guess: str) -> list[Element]:
    """The two texts, with their differences marked."""
    cells = tag("td"), tag("td")
    for edit in Levenshtein.opcodes(truth, guess):
        kinds = ("span", "span") if edit.tag == "equal" else ("del", "ins")
        cells[0].append(tag(kinds[0], truth[edit.src_start : edit.src_end]))
        cells[1].append(tag(kinds[1], guess[edit.dest_start : edit.dest_end]))
    return list(cells)


def _load(histories: list[History]) -> Iterator[Element]:
    loads = [event for each in histories for event in each.events("load")]
    if not (workers := [worker for load in loads for worker in load["workers"]]):
        yield tag("p", "The workers' load was not recorded.", Class="wide")
        return
    has_distances = any(worker["distance"] is not None for worker in workers)
    rates = partial(figures.worker_rates, histories)
    yield _chart("Each worker's samples a second", rates, HALF if has_distances else WHOLE)
    if has_distances:
        distances = partial(figures.worker_distances, histories)
        yield _chart("Each worker's distance from the centre", distances)
    bars = min(len({worker["rank"] for worker in workers}), figures.MOST_BARS)
    shares = partial(figures.time_shares, histories)
    panel = _chart("Where the time went", shares, WHOLE, 0.8 + 0.2 * bars)
    panel.append(tag("p", f"The server was busy for {server_busy(loads):.0%} of the time."))
    yield panel


def _chart(
    caption: str, draw: Callable[[Any], None], width: float = HALF, height: float = 2.6
) -> Element:
    image = base64.b64encode(figures.svg(draw, width, height)).decode()
    picture = tag("img", src=f"data:image/svg+xml;base64,{image}", alt=printable(caption))
    return _panel(caption, picture, "wide" * (width == WHOLE))


def _panel(caption: str, content: Element, style: str = "") -> Element:
    return tag("figure", tag("figcaption", caption), content, Class=style)
