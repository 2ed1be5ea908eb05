"""Reports of several results, against SciPy's paired test."""

import csv
import json

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as oracle

import hpcdl
from hpcdl.study.comparison import t_test
from tests.support import blobs, write_dataset

CONFIG = {"train": {"epochs": 2, "device": "cpu"}, "layers": [{"type": "connected"}]}


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("hpcdl.study.pooling.RESAMPLES", 100)


def reported(*folders):
    return json.loads(hpcdl.report(*folders, format="json"))


@pytest.mark.parametrize("count", [2, 3, 10, 500])
@pytest.mark.parametrize("shift", [0, 0.7])
def test_the_t_test_is_scipys(random, count, shift):
    differences = random.normal(shift, 1, count)
    test, expected = t_test(differences, "groups"), stats.ttest_1samp(differences, 0)
    assert test.p == pytest.approx(expected.pvalue, rel=1e-9)
    assert test.interval == pytest.approx([*expected.confidence_interval()], rel=1e-9)
    corrected = expected.statistic * np.sqrt((1 / count) / (1 / count + 1 / (count - 1)))
    assert t_test(differences, "folds").p == pytest.approx(
        2 * stats.t.sf(abs(corrected), count - 1), rel=1e-9
    )


def test_equal_results_do_not_differ():
    assert t_test(np.zeros(5), "groups")[2:] == (0, [0, 0], pytest.approx(1))


def test_a_constant_difference_is_certain():
    assert t_test(np.full(5, 0.25), "groups")[2:] == (0.25, [0.25, 0.25], 0)


def test_studies_are_paired_by_subject_whatever_their_folds(tmp_path, random):
    x, y = blobs(600)
    data = write_dataset(
        tmp_path / "data", x + random.normal(0, 12, x.shape), y == 1, np.arange(600) % 6
    )
    for name, folds, rate in ("a", 2, 0.05), ("<b>", 3, 0.001):
        hpcdl.crossval(
            CONFIG, data, tmp_path / name, folds=folds, overrides={"optimizer.lr": rate}, quiet=True
        )
    folders = tmp_path / "a", tmp_path / "<b>"
    first, second = reported(*folders)
    assert (first["settings"], second["settings"]) == (
        {"optimizer.lr": 0.05},
        {"optimizer.lr": 0.001},
    )

    def auroc(folder, groups):
        rows = [
            e for e in csv.DictReader((folder / "predictions.csv").open()) if e["group"] in groups
        ]
        return oracle.roc_auc_score(
            [e["truth"] for e in rows], [float(e["probability_True"]) for e in rows]
        )

    by_subject = [[auroc(folder, group) for group in "012345"] for folder in folders[::-1]]
    expected, paired = stats.ttest_rel(*by_subject), second["paired"]["auroc"]
    assert (paired["by"], paired["pairs"], first["paired"]) == ("groups", 6, {})
    assert [paired["p"], *paired["interval"]] == pytest.approx(
        [expected.pvalue, *expected.confidence_interval()], abs=1e-3
    )
    low, high = first["intervals"]["auroc"]
    assert low < first["test"]["auroc"] < high
    assert first["test"]["auroc"] == pytest.approx(auroc(folders[0], "012345"), abs=1e-4)
    for form in "table", "markdown", "html":
        text = hpcdl.report(*folders, format=form)
        assert all(each in text for each in ("Settings that differ", "optimizer.lr", "6 groups"))
    assert "<b>" not in text


def test_only_the_same_test_data_is_paired(data, tmp_path):
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        hpcdl.crossval(CONFIG, data / "test", tmp_path / name, folds=3, split_seed=seed, quiet=True)
    for name, test in ("d", "test"), ("e", "test"), ("f", "train"):
        hpcdl.train(CONFIG, data / "valid", tmp_path / name, test=data / test, quiet=True)
    for names, unit in ("abc", "folds"), ("def", "tenths"):
        folders = [tmp_path / name for name in names]
        _, same, other = reported(*folders)
        assert (same["paired"]["accuracy"]["by"], other["paired"]) == (unit, {})
    assert "10 equal parts of the test set" in hpcdl.report(*folders[:2])
    assert f"Not tested on the same data: {folders[2]}" in hpcdl.report(*folders)
