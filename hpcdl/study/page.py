"""The report as an HTML page: the figures and charts that the templates lay out."""

import base64
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import PurePath
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from rapidfuzz.distance import Levenshtein

from hpcdl.monitor.console import detail_rows, duration
from hpcdl.monitor.records import History, read_summary
from hpcdl.monitor.utilization import server_busy
from hpcdl.study import figures
from hpcdl.study.results import Result
from hpcdl.study.tables import comparisons, grid, legend, number, title, trial_table
from hpcdl.text import printable

HALF, WHOLE = 5.2, 10.7  # inches


class Chart(NamedTuple):
    caption: str
    draw: Callable[[Any], None]
    wide: bool = False
    height: float = 2.6
    note: str = ""


def page(results: Sequence[Result]) -> str:
    templates = Environment(
        loader=PackageLoader("hpcdl.study"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    table: dict[str, Any] = {"grid": grid(results, "±"), "legend": legend(results, "±")}
    table |= {"comparisons": comparisons(results), "curves": [*_shared_curves(results)]}
    return templates.get_template("report.html").render(
        table, results=results, version=version("hpcdl"), panels_of=_Panels, svg=_svg
    )


def _shared_curves(results: Sequence[Result]) -> Iterator[Chart]:
    """Yields charts with the learning curves of all results."""
    trained = [each for each in results if each.runs]
    if len(trained) < 2:
        return
    histories = [(each.name, [*map(History, each.runs)]) for each in trained]
    metric = next((each.criterion for each in results if each.criterion), None)
    validated = [
        each
        for each in histories
        if metric and any(y is not None for _, y in figures.curve(each[1][0], metric))
    ]
    yield Chart("Training loss", partial(figures.by_result, histories, None), not validated)
    if metric and validated:
        yield Chart(f"Validation {title(metric)}", partial(figures.by_result, histories, metric))


def _svg(draw: Callable[[Any], None], wide: bool, height: float) -> str:
    return base64.b64encode(figures.svg(draw, WHOLE if wide else HALF, height)).decode()


class _Panels:
    def __init__(self, result: Result) -> None:
        self._result, self._histories = result, [History(run) for run in result.runs]

    def facts(self) -> str:
        summaries = [*filter(None, map(read_summary, self._result.runs))]
        setups = sorted({f"{each['workers']} worker(s), {each['device']}" for each in summaries})
        samples, seconds = (sum(s[k] for s in summaries) for k in ("samples", "train_seconds"))
        return f"{samples:,} samples trained in {duration(seconds)}, on {' or '.join(setups)}."

    def curves(self) -> Iterator[Chart]:
        histories, folds = self._histories, self._result.folds
        is_validated = any(each.events("evaluation", split="valid") for each in histories)
        curves = partial(figures.by_fold, histories, folds)
        yield Chart("Training loss", partial(curves, None), not is_validated)
        rates, criterion = self._result.rates, self._result.criterion
        for rate in [criterion or rates[0]] if is_validated and rates else ():
            yield Chart(f"Validation {title(rate)}", partial(curves, rate))

    def trials(self) -> list[Any]:
        return trial_table(self._result)

    def settings(self) -> Iterator[Chart]:
        """Yields a chart of a sweep's score against each setting."""
        sweep, trials = self._result.sweep, self._result.trials
        for key in sweep.space if sweep and self._result.runs else ():
            assert sweep
            caption = f"Validation {title(sweep.metric)} against {key}"
            yield Chart(caption, partial(figures.by_setting, sweep, trials, key))

    def details(self) -> list[list[str]]:
        header, *rows = detail_rows(self._result.metrics)
        return [[*map(title, header)], *rows] if header[2:] else []

    def scores(self, unit: str) -> list[list[str]]:
        by_fold = {str(index): each for index, each in enumerate(self._result.by_fold)}
        parts = by_fold if unit == "fold" else self._result.by_group
        rates = [rate for rate in self._result.rates if any(rate in e for e in parts.values())]
        return [[unit, "samples", *map(title, rates)]] + [
            [
                name,
                f"{metrics['samples']:,}",
                *(number(r, metrics[r]) if r in metrics else "" for r in rates),
            ]
            for name, metrics in parts.items()
        ]

    def transcripts(self) -> Iterator[list[list[tuple[str, bool]]]]:
        """Yields each true and decoded text, split into parts that are marked if they differ."""
        examples = self._result.examples
        assert examples
        for truth, decoded in zip(examples.truths, examples.predictions, strict=True):
            edits = Levenshtein.opcodes(truth, decoded)
            yield [
                [(truth[each.src_start : each.src_end], each.tag != "equal") for each in edits],
                [(decoded[each.dest_start : each.dest_end], each.tag != "equal") for each in edits],
            ]

    def examples(self) -> Chart:
        examples, metrics = self._result.examples, self._result.metrics
        assert examples
        if isinstance(examples.truths[0], list):
            return Chart("A test sample", partial(figures.picture, examples))
        if "mse" in metrics:
            caption = f"True and predicted target of {len(examples.truths)} test samples"
            return Chart(caption, partial(figures.targets, examples))
        draw = partial(figures.hypnograms, examples, metrics["classes"])
        return Chart(f"A test recording: {PurePath(examples.source).name}", draw, True, 3)

    def load(self) -> Iterator[Chart]:
        histories = self._histories
        loads = [event for each in histories for event in each.events("load")]
        if not (workers := [worker for load in loads for worker in load["workers"]]):
            return
        has_distances = any(worker["distance"] is not None for worker in workers)
        rates = partial(figures.worker_rates, histories)
        yield Chart("Each worker's samples per second", rates, not has_distances)
        if has_distances:
            distances = partial(figures.worker_distances, histories)
            yield Chart("Each worker's distance from the centre", distances)
        bars = min(len({worker["rank"] for worker in workers}), figures.MOST_BARS)
        shares = partial(figures.time_shares, histories)
        note = f"The server was busy for {server_busy(loads):.0%} of the time."
        yield Chart("Where the time went", shares, True, 0.8 + 0.2 * bars, note)
