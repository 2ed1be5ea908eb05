"""How several results differ: in their settings, and by a paired t-test against the first."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcdl.config import flat_settings, load_config
from hpcdl.monitor.records import CONFIG, History, is_run, read_summary
from hpcdl.native.backends.base import HostArray
from hpcdl.study.results import Result

LEVEL = 0.05


class Paired(NamedTuple):
    """Of one metric: the result's, less the first one's."""

    by: str
    pairs: int
    difference: float  # the mean over the pairs
    interval: list[float]
    p: float


def differing_settings(results: Sequence[Result]) -> dict[str, list[Any]]:
    """Each result's value, by key. A layer whose type differs is given by that alone."""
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
    """By metric. It is empty unless both were tested on the same groups, folds or samples."""
    ours, theirs, tests = other.parts, first.parts, {}
    if not (
        ours and theirs and ours[:2] == theirs[:2] and ours.metrics.keys() == theirs.metrics.keys()
    ):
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
    """Folds share most of their training data, so their variance gets Nadeau and Bengio's term."""
    count, mean = len(differences), float(differences.mean())
    error = math.sqrt(differences.var(ddof=1) * (1 / count + (by == "folds") / (count - 1)))
    # With t = sqrt(freedom) tan(angle), the angle's density is a power of its cosine.
    freedom, edges = count - 1, np.linspace(0, math.pi / 2, 100_001)
    density = np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)
    tail = np.append(density[::-1].cumsum()[::-1], 0) / density.sum()
    p = np.interp(math.atan2(abs(mean), error * math.sqrt(freedom)), edges, tail)
    reach = error * math.sqrt(freedom) * math.tan(np.interp(-LEVEL, -tail, edges))
    return Paired(by, count, mean, [mean - reach, mean + reach], float(p))
