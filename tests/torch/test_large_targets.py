"""A target that float32 would flatten, such as a Unix time, keeps its digits from end to end."""

import csv

import numpy as np
import onnxruntime
import pytest
import torch

import hpcdl
from hpcdl.export.formats import export
from tests.support import write_dataset

NOON = 1_700_000_000_000


@hpcdl.register_model("line")
def line(schema):
    return torch.nn.Linear(schema.shape[0], schema.outputs)


@pytest.mark.parametrize(
    "model", [{"layers": [{"type": "connected"}]}, {"model": {"name": "line"}}]
)
def test_it_is_learnt_scored_predicted_and_exported(model, tmp_path, monkeypatch, random):
    monkeypatch.chdir(tmp_path)
    x = random.normal(size=(300, 2)).astype(np.float32)
    y = NOON + 1000 * x[:, 0].astype(float)
    write_dataset("a", x[:200], y[:200]), write_dataset("b", x[200:], y[200:])
    config = model | {"train": {"epochs": 10, "precision": "float32"}, "batch": {"size": 10}}
    test = hpcdl.train(config, "a", "run", test="b", quiet=True)["test"]
    predicted = hpcdl.load("run").predict(x[200:])
    assert np.abs(predicted - y[200:]).mean() == pytest.approx(test["mae"], abs=0.01)
    assert test["mae"] < 20
    export("run", "onnx", "m.onnx")
    (targets,) = onnxruntime.InferenceSession("m.onnx").run(None, {"x": x[200:]})
    assert targets[:, 0] - NOON == pytest.approx(predicted - NOON, abs=0.01)

    pooled = hpcdl.crossval(config, "a", "study", folds=2, quiet=True)["test"]
    with (tmp_path / "study/predictions.csv").open() as file:
        errors = [float(e["truth"]) - float(e["prediction"]) for e in csv.DictReader(file)]
    assert 0 < np.abs(errors).mean() == pytest.approx(pooled["mae"], abs=0.01)
    assert pooled["r2"] > 0.99
