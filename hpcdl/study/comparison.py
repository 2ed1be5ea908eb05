"""How several results differ: in their settings, and by a paired t-test against the first."""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from hpcdl.config import flat_settings, load_config
from hpcdl.monitor.records import CONFIG, History, is_run, read_summary
from hpcdl.native.backends.base import HostArray
from hpcdl.study.results import Result

LEVEL = 0.05


class Paired(NamedTuple):
    """A paired t-test of one metric: a result's score minus the first result's."""

    by: str
    pairs: int
    difference: float  # the mean over the pairs
    interval: list[float]
    p: float


def differing_settings(results: Sequence[Result]) -> dict[str, list[Any]]:
    """Returns each result's value for each key that differs.

    If a layer's type differs, its other keys are left out.
    """
    tables = [*map(_settings, results)]
    values = {key: [each.get(key) for each in tables] for table in tables for key in table}
    differing = {key: own for key, own in values.items() if own[1:] != own[:-1]}
    unlike = tuple(key.removesuffix("type") for key in differing if key.endswith(".type"))
    return {k: v for k, v in differing.items() if k.endswith(".type") or not k.startswith(unlike)}


def _settings(result: Result) -> dict[str, Any]:
    if not result.runs or not is_run(run := result.runs[0]):
        return {}
    settings = flat_settings(load_config(run / CONFIG, {}))
    for index, layer in enumerate(settings.pop("layers")):
        settings |= {f"layers.{index}.{key}": value for key, value in layer.items()}
    starts = History(run).events("start")
    data = {"--data": starts[-1]["datasets"].get("train")} if starts else {}
    return data | {"workers": (read_summary(run) or {}).get("workers")} | settings


def paired_tests(first: Result, other: Result) -> dict[str, Paired]:
    """Returns a test for each metric, or none unless both results have the same test data."""
    ours, theirs, tests = other.parts, first.parts, {}
    if not ours or not theirs or (ours.unit, ours.key) != (theirs.unit, theirs.key):
        return {}
    if ours.metrics.keys() != theirs.metrics.keys():
        return {}
    pairs = [(own, theirs.metrics[name]) for name, own in ours.metrics.items()]
    if any(a["samples"] != b["samples"] for a, b in pairs):
        return {}
    for rate in other.rates:
        differences = np.array([a[rate] - b[rate] for a, b in pairs if rate in a and rate in b])
        if len(differences) > 1:
            tests[rate] = t_test(differences, ours.unit)
    return tests


def t_test(differences: HostArray, by: str) -> Paired:
    """Tests whether the mean difference is 0.

    Folds share most of their training data, so their variance gets Nadeau and Bengio's correction.
    """
    special = import_module("scipy.special")  # slow to import, and only comparisons need it

    count, mean = len(differences), float(differences.mean())
    overlap = 1 / (count - 1) if by == "folds" else 0
    error = math.sqrt(differences.var(ddof=1) * (1 / count + overlap))
    if not error:  # every pair differs by the same amount
        return Paired(by, count, mean, [mean, mean], 0.0 if mean else 1.0)
    p = 2 * float(special.stdtr(count - 1, -abs(mean) / error))
    margin = error * float(special.stdtrit(count - 1, 1 - LEVEL / 2))
    return Paired(by, count, mean, [mean - margin, mean + margin], p)
