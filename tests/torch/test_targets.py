"""Each kind of target and loss, with hpcdl's layers and with a module, against plain PyTorch."""

import csv

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import hpcdl
from hpcdl import UserError
from hpcdl.checkpoint.model import read_group
from hpcdl.export.formats import export
from hpcdl.study.predictions import write_predictions
from hpcdl.training.request import Request
from hpcdl.training.setup import prepare, starting_point
from tests.support import assert_close, blobs, extra, summary, write_dataset
from tests.support import hpcdl as command

COUNT, RATE = 33, 0.3
ONE_STEP = {
    "train.epochs": 1,
    "train.device": "cpu",
    "data.normalise": "none",
    "optimizer.lr": RATE,
}
ONE_STEP |= {"schedule.kind": "constant", "schedule.warmup": 0}
# The task, the shape of a sample's labels, and settings.
CASES = {
    "classes": ("classify", (), {"loss.class_weights": {"1": 3}}),
    "two classes": ("classify", (), {"loss.name": "binary"}),
    "mse": ("regress", (3,), {}),
    "mae": ("regress", (3,), {"loss.name": "mae"}),
    "huber": ("regress", (3,), {"loss.name": "huber", "loss.options": {"delta": 0.5}}),
    "labels": ("multilabel", (3,), {"loss.class_weights": {"1": 3}}),
    "targets as labels": ("regress", (3,), {"loss.name": "binary"}),
    "field": ("regress", (4, 5, 3), {}),
    "mask": ("segment", (4, 5), {"loss.class_weights": {"1": 3}}),
}


@hpcdl.register_model("plain")
def plain(schema):
    if schema.output_shape[1:]:
        return nn.Conv2d(schema.shape[0], schema.output_shape[0], 1)
    return nn.Linear(schema.shape[0], schema.outputs)


def made(case, folder, random):
    """Its inputs, labels with gaps, and weights."""
    task, shape, settings = CASES[case]
    x, y = (
        random.normal(size=(COUNT, *shape[:2] * (len(shape) > 1), 2)),
        random.normal(size=(COUNT, *shape)),
    )
    if task in ("classify", "segment"):
        y = random.integers(2 if "two" in case else 3, size=y.shape).astype(float)
    elif "labels" in case:
        y = (y > 0).astype(float)
    y[random.random(y.shape) < 0.2], weights = np.nan, random.integers(4, size=COUNT)
    with hpcdl.ShardWriter(folder / "data", task=task, allow_missing=True) as writer:
        writer.append(x, y, weight=weights)
    return x, y, weights, ONE_STEP | settings


def config_of(case, is_module):
    if is_module:
        return {"model": {"name": "plain"}}
    if CASES[case][1][1:]:
        return {"layers": [{"type": "conv2d", "filters": 3, "size": 1}, {"type": "flatten"}]}
    return {"layers": [{"type": "connected"}]}


def expected_loss(case, outputs, y, weights, scaling):
    counts = ~y.isnan() * weights.reshape(-1, *[1] * (y.ndim - 1))
    y, three = y.nan_to_num(), torch.tensor([1, 3.0, 1], dtype=torch.float64)
    if CASES[case][0] in ("classify", "segment"):
        each = functional.cross_entropy(outputs.movedim(-1, 1), y.long(), reduction="none")
        counts = counts * (1 if "two" in case else three[y.long()])
    elif "labels" in case:
        own = three if case == "labels" else None
        each = functional.binary_cross_entropy_with_logits(
            outputs, y, None, reduction="none", pos_weight=own
        )
    else:
        error = outputs - torch.tensor(scaling.apply(y.flatten(1).numpy())).reshape(y.shape)
        huber = functional.huber_loss(error, 0 * error.detach(), "none", 0.5)
        each = {"mae": error.abs(), "huber": huber}.get(case, error**2)
    return (each * counts).sum() / counts.sum()


@pytest.mark.parametrize("kind", ["layers", "module", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("case", CASES)
def test_a_step_with_weights_and_missing_labels_is_pytorchs(case, kind, tmp_path, random, request):
    x, y, weights, settings = made(case, tmp_path, random)
    if kind == "cuda":
        request.getfixturevalue("cuda_environment")
        settings["train.device"] = "cuda"
    config, data, out = config_of(case, kind == "module"), tmp_path / "data", tmp_path / "run"
    asked = Request(config, data, out, None, None, settings)
    job, start = starting_point(asked, prepare(asked, 1))
    first = [
        torch.tensor(job.layout.view(start.state, k), dtype=torch.float64, requires_grad=True)
        for k in job.layout.tensors
    ]
    outputs = torch.tensor(x) @ first[0].reshape(-1, 2).T + first[1]
    pair = torch.tensor(y), torch.tensor(weights)
    expected_loss(case, outputs, *pair, job.spec.target_scaling).backward()
    hpcdl.train(config, data, out, overrides=settings, quiet=True)
    trained = dict(read_group(out / "final.h5", "state"))
    for name, before in zip(job.layout.tensors, first, strict=True):
        assert_close((before.detach().numpy() - trained[name]) / RATE, before.grad, 1e-4)


@pytest.mark.parametrize("is_module", [False, True])
@pytest.mark.parametrize("case", ["labels", "field", "mask"])
def test_predictions_scores_files_and_reports_agree(case, is_module, tmp_path, random, monkeypatch):
    oracle = extra("sklearn.metrics")
    onnxruntime = extra("onnxruntime", "onnx", "onnxscript", "jinja2", "matplotlib")
    monkeypatch.setattr("hpcdl.study.pooling.RESAMPLES", 100)
    x, y, _, settings = made(case, tmp_path, random)
    data, out, known = tmp_path / "data", tmp_path / "run", ~np.isnan(y)
    settings = {**settings, "data.allow_leaks": True}
    test = hpcdl.train(
        config_of(case, is_module), data, out, test=data, overrides=settings, quiet=True
    )["test"]
    model = hpcdl.load(out)
    guesses = model.predict(x).reshape(y.shape)
    if case == "field":
        assert test["mae:y1"] == pytest.approx(np.nanmean(np.abs(guesses - y)[..., 1]), 1e-5)
    else:
        average = "macro" if case == "mask" else "binary"
        assert test["dice"] == pytest.approx(
            oracle.f1_score(y[known], guesses[known], average=average)
        )
    assert model.evaluate(data) == test
    for name in "out.npz", "out.csv":
        assert write_predictions(model, [data], tmp_path / name) == COUNT
    assert (np.load(tmp_path / "out.npz")["prediction"] == guesses).all()
    header, *rows = csv.reader((tmp_path / "out.csv").open())
    assert {*map(len, rows)} == {len(header)} and "nan" not in str(rows)
    if not is_module or case == "mask":  # PyTorch's exporter is slow
        (path,) = export(out, "onnx", tmp_path / "model.onnx")
        last = onnxruntime.InferenceSession(path).run(None, {"x": x.astype(np.float32)})[-1]
        assert_close(last, model.predict(x) if case == "field" else model.probabilities(x), 1e-4)
    if not is_module:
        pooled = hpcdl.crossval(
            config_of(case, False),
            data,
            tmp_path / "study",
            folds=2,
            overrides=settings,
            quiet=True,
        )
        assert pooled["test"]["samples"] == test["samples"] and pooled["intervals"]
        page = hpcdl.report(tmp_path / "study", format="html")
        assert "Scores by" in page and ("A test sample" in page) == (case != "labels")


def test_a_loss_of_ones_own_gets_weights_only_if_it_gives_a_value_for_each(tmp_path, random):
    *_, settings = made("mse", tmp_path, random)
    hpcdl.register_loss("each")(lambda outputs, targets: (outputs - targets) ** 2)
    hpcdl.register_loss("all")(functional.mse_loss)

    def trained(name):
        overrides, out = settings | {"loss.name": name}, tmp_path / name
        hpcdl.train(config_of("mse", True), tmp_path / "data", out, overrides=overrides, quiet=True)
        return dict(read_group(out / "final.h5", "state"))["weight"]

    assert_close(trained("each"), trained("mse"))
    with pytest.raises(UserError, match="must give a value for each sample"):
        trained("all")
    assert not (tmp_path / "all").exists()


@pytest.mark.parametrize(
    ("case", "settings", "words"),
    [
        ("classes", {"loss.name": "binary"}, "is not a loss for this dataset"),
        ("mse", {"loss.name": "binary"}, "needs 0 or 1"),
        ("mse", {"loss.name": "huber", "loss.options": {"delta": 0}}, "a delta above 0"),
        ("mse", {"loss.options": {"delta": 1}}, "takes none"),
        ("mse", {"validation.metric": "mae:price"}, "this dataset has: mse, mae"),
        ("classes", {"validation.metric": "auroc", "validation.fraction": 0.01}, "cannot give"),
    ],
)
@pytest.mark.parametrize("is_module", [False, True])
def test_a_loss_or_metric_that_does_not_fit_is_refused_at_once(
    case, settings, words, is_module, tmp_path, random
):
    made(case, tmp_path, random)
    with pytest.raises(UserError, match=words):
        hpcdl.train(
            config_of(case, is_module), tmp_path / "data", tmp_path / "run", overrides=settings
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.mpi
@pytest.mark.any_mpi
def test_a_ranking_chooses_the_best_model_and_does_not_depend_on_the_ranks(data, tmp_path):
    x, y = blobs(2500)
    valid = write_dataset(tmp_path / "valid", x + np.random.default_rng(1).normal(0, 9, x.shape), y)
    options = "--data", data / "train", "--valid", valid, "--out", (run := tmp_path / "run")
    printed = command(
        "train",
        data / "small.toml",
        *options,
        "--set=validation.metric=average_precision:1",
        ranks=3,
    ).stdout
    scores, chances = summary(run)["valid"], hpcdl.load(run).probabilities(valid)
    assert scores == hpcdl.load(run).evaluate(valid)
    assert scores["auroc"] == pytest.approx(
        extra("sklearn.metrics").roc_auc_score(y, chances, multi_class="ovr"), abs=1e-6
    )
    shown = [
        float(line.split("average_precision:1 ")[1][:6])
        for line in printed.splitlines()
        if line.startswith("valid at")
    ]
    assert round(scores["average_precision:1"], 4) == max(shown)
