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
    """Three places, except for an error in the user's units, which may be of any size."""
    if rate.partition(":")[0] in {*RATES, "f1"} - {"mse", "mae"}:
        return f"{value:.3f}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:#.4g}"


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


class Extra(NamedTuple):
    """A further table. Its cells are printable, but not yet escaped."""

    caption: str
    rows: list[list[str]]  # with a header, or else empty
    note: str = ""


def comparisons(results: Sequence[Result]) -> list[Extra]:
    if not results[1:]:
        return []
    names = [printable(each.name) for each in results]
    settings = [
        [printable(key), *("" if each is None else printable(shown(each)) for each in values)]
        for key, values in differing_settings(results).items()
    ]
    rows, unpaired, units = [], [], set()
    for name, result in zip(names[1:], results[1:], strict=True):
        tests = paired_tests(results[0], result)
        unpaired += [name] * (not tests and any(each.parts for each in results))
        for rate, test in tests.items():
            ends = [number(rate, each) for each in (test.difference, *test.interval)]
            p = f"{test.p:.3f}" if test.p >= 0.001 else "<0.001"
            rows.append(
                [name, title(rate), f"{test.pairs} {test.by}", "{} ({}, {})".format(*ends), p]
            )
            units.add(test.by)
    notes = [
        "The mean difference over the pairs, its 95% interval, and the p of a paired t-test, "
        "not corrected for the number of rows."
    ] * bool(rows)
    notes += ["Folds overlap, so it has Nadeau and Bengio's correction."] * ("folds" in units)
    notes += [f"Not tested on the same data: {', '.join(unpaired)}."] * bool(unpaired)
    header = ["name", "metric", "pairs", "difference", "p"]
    tables = [
        Extra(
            "Settings that differ",
            [["key", *names], *settings] * bool(settings),
            "None." * (not settings),
        ),
        Extra(f"Compared with {names[0]}", [header, *rows] * bool(rows), " ".join(notes)),
    ]
    return [each for each in tables if each.rows or each.note]


def trial_table(result: Result, most: int | None = None) -> list[Extra]:
    if not (sweep := result.sweep):
        return []
    rows = [["trial", "state", f"validation {title(sweep.metric)}", *map(printable, sweep.space)]]
    for each in result.trials[:most]:
        value = "" if each.value is None else number(sweep.metric, each.value)
        settings = (printable(shown(each.settings[key])) for key in sweep.space)
        rows.append([str(each.number), each.state, value, *settings])
    notes = [f"{len(result.trials) - len(rows) + 1} more are left out."] * (
        len(rows) <= len(result.trials)
    )
    for state in "diverged", "refused":
        notes += [f"Trial {e.number}: {e.error}" for e in result.trials if e.state == state][:1]
    return [
        Extra(
            printable(f"Trials of {result.name}, the best first"), rows, printable(" ".join(notes))
        )
    ]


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
        header, *rows = (f"| {line} |" for line in aligned(cells, 1, " | "))
        first, *widths = map(len, header[2:-2].split(" | "))
        rule = " | ".join(["-" * first, *("-" * (each - 1) + ":" for each in widths)])
        return "\n".join([header, f"| {rule} |", *rows])

    titles, *body = grid(results, "±")
    cells = [[*map(text, titles)], *([text(name), *rest] for name, *rest in body)]
    blocks = [table(cells), text(" ".join(legend(results, "±")))]
    for caption, rows, note in _extras(results):
        own = table([[*map(text, row)] for row in rows]) if rows else ""
        blocks += [f"{text(caption)}:", own, text(note)]
    return _lines("\n\n".join(filter(None, blocks)))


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
    settings = differing_settings(results) if results[1:] else {}
    for index, (own, result) in enumerate(zip(facts, results, strict=True) if results[1:] else ()):
        tests = paired_tests(results[0], result) if index else {}
        own["settings"] = {key: values[index] for key, values in settings.items()}
        own["paired"] = {rate: test._asdict() for rate, test in tests.items()}
    return _lines(
        msgspec.json.format(msgspec.json.encode(facts if facts[1:] else facts[0])).decode()
    )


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
        cell += " ({}, {})".format(*(number(rate, each) for each in result.intervals[rate]))
    return cell


def _lines(*lines: str) -> str:
    return "\n".join(lines).rstrip() + "\n"
