"""Results side by side, as text. In every format, users' names stay text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from hpcdl.study.comparison import differing_settings, paired_tests
from hpcdl.study.predictions import as_text
from hpcdl.study.results import RATES, Result
from hpcdl.study.trials import shown
from hpcdl.text import aligned, printable

TITLES = {"macro_f1": "macro-F1", "mse": "MSE", "r2": "R2", "cer": "CER", "wer": "WER"}
TITLES |= {"mae": "MAE", "dice": "Dice", "iou": "IoU", "auroc": "AUROC", "average_precision": "AP"}
TRIALS_SHOWN = 20
LATEX = {each: f"\\{each}" for each in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}


def title(rate: str) -> str:
    metric, colon, name = rate.partition(":")
    return printable(f"{TITLES.get(metric, metric)}{colon}{name}")


def number(rate: str, value: float) -> str:
    """Formats a score to three decimals, or to four digits if it is in the user's units."""
    if rate.partition(":")[0] in {*RATES, "f1"} - {"mse", "mae"}:
        return f"{value:.3f}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:#.4g}"


def grid(results: Sequence[Result], plus_or_minus: str = "+/-") -> list[list[str]]:
    """Returns the header and a row for each result. Names are printable, but not yet escaped."""
    rates = _rates(results)
    rows = [["name", "samples", "folds", "seeds", *map(title, rates)]]
    for each in results:
        name = printable(each.name)
        if each.split == "valid" and each.metrics:
            name += " (validation)"
        samples = each.metrics.get("samples", None if each.metrics else 0)
        sizes = "" if samples is None else f"{samples:,}", str(each.folds), str(each.seeds)
        rows.append([name, *sizes, *(_cell(each, rate, plus_or_minus) for rate in rates)])
    return rows


def legend(results: Sequence[Result], plus_or_minus: str = "+/-") -> list[str]:
    """Returns the notes to print under the table."""
    lines = []
    if units := {unit: 0 for each in results if each.intervals for unit in each.resampled}:
        lines.append(f"In brackets: the 95% bootstrap interval over {' or '.join(units)}.")
    if any(each.seed_deviation for each in results):
        lines.append(f"After {plus_or_minus}: the standard deviation over seeds.")
    lines += (f"{each.name}: {each.note}" for each in results if each.note)
    lines += (f"Warning for {each.name}: {text}" for each in results for text in each.warnings)
    return [*map(printable, lines)]


class Extra(NamedTuple):
    """An additional table. Its cells are printable, but not yet escaped."""

    caption: str
    rows: list[list[str]]  # with a header, or else empty
    note: str = ""


def comparisons(results: Sequence[Result]) -> list[Extra]:
    """Returns the tables that compare the results, if there are several."""
    if len(results) < 2:
        return []
    tables = _settings_table(results), _tests_table(results)
    return [each for each in tables if each.rows or each.note]


def _settings_table(results: Sequence[Result]) -> Extra:
    rows = [
        [printable(key), *("" if each is None else printable(shown(each)) for each in values)]
        for key, values in differing_settings(results).items()
    ]
    if not rows:
        return Extra("Settings that differ", [], "None.")
    header = ["key", *(printable(each.name) for each in results)]
    return Extra("Settings that differ", [header, *rows])


def _tests_table(results: Sequence[Result]) -> Extra:
    first, *others = results
    rows, notes, unpaired, units = [], [], [], set()
    for result in others:
        name, tests = printable(result.name), paired_tests(first, result)
        if not tests and any(each.parts for each in results):
            unpaired.append(name)
        for rate, test in tests.items():
            unit = "equal parts of the test set" if test.by == "tenths" else test.by
            difference = f"{number(rate, test.difference)} {_interval(rate, test.interval)}"
            p = f"{test.p:.3f}" if test.p >= 0.001 else "<0.001"
            rows.append([name, title(rate), f"{test.pairs} {unit}", difference, p])
            units.add(test.by)
    if rows:
        rows.insert(0, ["name", "metric", "compared on", "difference", "p"])
        notes.append(
            "Each row has the mean difference, its 95% interval, and the p-value of a paired "
            "t-test, which is not corrected for multiple comparisons."
        )
    if "folds" in units:
        notes.append("Folds share training data, so the test uses Nadeau and Bengio's correction.")
    if unpaired:
        notes.append(f"Not tested on the same data: {', '.join(unpaired)}.")
    return Extra(f"Compared with {printable(first.name)}", rows, " ".join(notes))


def trial_table(result: Result, most: int | None = None) -> list[Extra]:
    if not (sweep := result.sweep):
        return []
    rows = [["trial", "state", f"validation {title(sweep.metric)}", *map(printable, sweep.space)]]
    for each in result.trials[:most]:
        value = "" if each.value is None else number(sweep.metric, each.value)
        settings = (printable(shown(each.settings[key])) for key in sweep.space)
        rows.append([str(each.number), each.state, value, *settings])
    hidden = len(result.trials) - len(result.trials[:most])
    notes = [f"{hidden} more are left out."] if hidden else []
    for state in "diverged", "refused", "failed", "stuck":
        notes += [f"Trial {e.number}: {e.error}" for e in result.trials if e.state == state][:1]
    caption = printable(f"Trials of {result.name}, the best first")
    return [Extra(caption, rows, printable(" ".join(notes)))]


def _extras(results: Sequence[Result]) -> list[Extra]:
    trials = (table for each in results for table in trial_table(each, TRIALS_SHOWN))
    return [*comparisons(results), *trials]


def terminal(results: Sequence[Result]) -> str:
    blocks = [aligned(grid(results), left=1), legend(results)]
    blocks += ([f"{e.caption}:", *aligned(e.rows, left=1), e.note] for e in _extras(results))
    return _lines("\n\n".join("\n".join(filter(None, each)) for each in blocks if each))


def markdown(results: Sequence[Result]) -> str:
    def text(name: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|~&$#@]", r"\\\g<0>", name)

    def table(cells: list[list[str]]) -> str:
        header, *rows = cells
        alignments = [":--"] + ["--:"] * (len(header) - 1)
        return "\n".join(f"| {line} |" for line in aligned([header, alignments, *rows], 1, " | "))

    titles, *body = grid(results, "±")
    cells = [[*map(text, titles)], *([text(name), *rest] for name, *rest in body)]
    blocks = [table(cells), text(" ".join(legend(results, "±")))]
    for caption, rows, note in _extras(results):
        own = table([[*map(text, row)] for row in rows]) if rows else ""
        blocks += [f"{text(caption)}:", own, text(note)]
    return _lines("\n\n".join(filter(None, blocks)))


def latex(results: Sequence[Result]) -> str:
    def text(name: str) -> str:
        """Escapes a name.

        The braces stop a leading [ or * from joining the previous line's break.
        """
        return "{" + re.sub("-(?=-)", "-{}", name.translate(str.maketrans(LATEX))) + "}"

    titles, *body = grid(results, r"$\pm$")
    cells = [[text(titles[0]), *(each.translate(str.maketrans(LATEX)) for each in titles[1:])]]
    cells += [
        [text(name), *(re.sub(r"(?<!\w)-(?=\d)", "$-$", each) for each in rest)]
        for name, *rest in body
    ]
    header, *rows = (line + r" \\" for line in aligned(cells, 1, " & "))
    return _lines(
        r"% Needs \usepackage{booktabs}.",
        *(f"% {line}" for line in legend(results)),
        r"\begin{tabular}{l" + "r" * (len(cells[0]) - 1) + "}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
    )


def as_csv(results: Sequence[Result]) -> str:
    """Writes every number at full precision, in a column of its own."""
    text, rates = io.StringIO(), [rate for rate in _rates(results) if rate != "loss"]
    writer = csv.writer(text, lineterminator="\n")
    columns = (
        as_text(printable(rate)) + end for rate in rates for end in ("", "_low", "_high", "_sd")
    )
    writer.writerow(["name", "split", "samples", "folds", "seeds", "loss", *columns])
    for each in results:
        get = each.metrics.get
        row = [as_text(printable(each.name)), each.split, get("samples"), each.folds, each.seeds]
        row.append(get("loss"))
        for rate in rates:
            row += get(rate), *each.intervals.get(rate, ("", "")), each.seed_deviation.get(rate)
        writer.writerow(row)
    return text.getvalue()


def as_json(results: Sequence[Result]) -> str:
    facts = [each.facts() for each in results]
    if len(results) > 1:
        settings = differing_settings(results)
        for index, (own, result) in enumerate(zip(facts, results, strict=True)):
            tests = paired_tests(results[0], result) if index else {}
            own["settings"] = {key: values[index] for key, values in settings.items()}
            own["paired"] = {rate: test._asdict() for rate, test in tests.items()}
    encoded = msgspec.json.encode(facts if len(facts) > 1 else facts[0])
    return _lines(msgspec.json.format(encoded).decode())


def _rates(results: Sequence[Result]) -> list[str]:
    names = dict.fromkeys(rate for each in results for rate in each.rates)
    return [rate for rate in RATES if rate in names] + [e for e in names if e not in RATES]


def _cell(result: Result, rate: str, plus_or_minus: str) -> str:
    if result.metrics.get(rate) is None:
        return ""
    cell = number(rate, result.metrics[rate])
    if rate in result.seed_deviation:
        cell += f" {plus_or_minus} {number(rate, result.seed_deviation[rate])}"
    if rate in result.intervals:
        cell += f" {_interval(rate, result.intervals[rate])}"
    return cell


def _interval(rate: str, ends: Sequence[float]) -> str:
    return f"({number(rate, ends[0])}, {number(rate, ends[1])})"


def _lines(*lines: str) -> str:
    return "\n".join(lines).rstrip() + "\n"
