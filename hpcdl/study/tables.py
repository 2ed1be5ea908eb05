"""Results side by side, as text. In every format, users' names stay text."""

import csv
import io
import re
from collections.abc import Sequence

import msgspec

from hpcdl.study.predictions import as_text
from hpcdl.study.results import RATES, Result, rates_in
from hpcdl.text import aligned, printable

TITLES = {"macro_f1": "macro-F1", "mse": "MSE", "r2": "R2", "cer": "CER", "wer": "WER"}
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
    return TITLES.get(rate, printable(rate))


def number(rate: str, value: float) -> str:
    """Three places, except for an error in the user's units, which may be of any size."""
    if rate != "mse" and rate in RATES:
        return f"{value:.3f}"
    return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:#.4g}"


def grid(results: Sequence[Result], plus_or_minus: str = "+/-") -> list[list[str]]:
    """The header and a row for each result. Names are printable, but not yet escaped."""
    rates = _rates(results)
    rows = [["name", "samples", "folds", "seeds", *map(title, rates)]]
    for each in results:
        name = printable(each.name) + " (validation)" * bool(each.split == "valid" and each.metrics)
        samples = each.metrics.get("samples", None if each.metrics else 0)
        sizes = "" if samples is None else f"{samples:,}", str(each.folds), str(each.seeds)
        rows.append([name, *sizes, *(_cell(each, rate, plus_or_minus) for rate in rates)])
    return rows


def legend(results: Sequence[Result], plus_or_minus: str = "+/-") -> list[str]:
    """The sentences that a table needs under it."""
    lines = []
    if units := {unit: 0 for each in results if each.intervals for unit in each.resampled}:
        lines.append(f"In brackets: the 95% bootstrap interval over {' or '.join(units)}.")
    if any(each.seed_deviation for each in results):
        lines.append(f"After {plus_or_minus}: the standard deviation over seeds.")
    lines += (f"{each.name}: {each.note}" for each in results if each.note)
    lines += (f"Warning for {each.name}: {text}" for each in results for text in each.warnings)
    return [*map(printable, lines)]


def terminal(results: Sequence[Result]) -> str:
    return _lines(*aligned(grid(results), left=1), "", *legend(results))


def markdown(results: Sequence[Result]) -> str:
    def text(name: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|~&$#@]", r"\\\g<0>", name)

    titles, *body = grid(results, "±")
    cells = [[*map(text, titles)], *([text(name), *rest] for name, *rest in body)]
    header, *rows = (f"| {line} |" for line in aligned(cells, 1, " | "))
    first, *widths = map(len, header[2:-2].split(" | "))
    rule = " | ".join(["-" * first, *("-" * (each - 1) + ":" for each in widths)])
    table = header, f"| {rule} |", *rows
    return _lines(*table, "", text(" ".join(legend(results, "±"))))


def latex(results: Sequence[Result]) -> str:
    def text(name: str) -> str:
        """The braces keep a leading [ or * from the line before, and -- from becoming a dash."""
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
    """Every number in full, in a column of its own."""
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
    return _lines(
        msgspec.json.format(msgspec.json.encode(facts if facts[1:] else facts[0])).decode()
    )


def _rates(results: Sequence[Result]) -> list[str]:
    return rates_in(*(each.metrics for each in results))


def _cell(result: Result, rate: str, plus_or_minus: str) -> str:
    if result.metrics.get(rate) is None:
        return ""
    cell = number(rate, result.metrics[rate])
    if rate in result.seed_deviation:
        cell += f" {plus_or_minus} {number(rate, result.seed_deviation[rate])}"
    if rate in result.intervals:
        cell += " ({}, {})".format(*(number(rate, each) for each in result.intervals[rate]))
    return cell


def _lines(*lines: str) -> str:
    return "\n".join(lines).rstrip() + "\n"
