"""A score that is undefined gets through studies and every form of report."""

import numpy as np
import pytest

import hpcdl
from tests.support import write_dataset

LINEAR = {"train": {"epochs": 20}, "layers": [{"type": "connected"}]}


@pytest.mark.parametrize("form", ["html", "latex", "json"])
def test_a_class_that_is_neither_present_nor_predicted(tmp_path, random, monkeypatch, form):
    monkeypatch.setattr("hpcdl.study.pooling.RESAMPLES", 20)
    y = np.arange(60) % 2
    x, names = 9 * y[:, None] + random.normal(size=(60, 3)), np.array(["a", "b", "never"])
    data = write_dataset(tmp_path / "data", x, names[y], classes=[*names])
    study = hpcdl.crossval(LINEAR, data, tmp_path / "study", folds=2, seeds=2, quiet=True)
    assert study["test"]["f1"] == [1, 1, None] and study["test"]["macro_f1"] == 1
    only_a = write_dataset(tmp_path / "test", x[::2] + 0.1, names[y[::2]])
    assert "kappa" not in hpcdl.train(LINEAR, data, tmp_path / "run", test=only_a)["test"]
    text = hpcdl.report(tmp_path / "study", tmp_path / "run", format=form)
    assert {"html": "<td>undefined</td>", "latex": "1.000", "json": "null"}[form] in text
