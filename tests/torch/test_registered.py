"""Registered modules in hpcdl's loop, and every command that takes them."""

import json
import os
import runpy
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import hpcdl
from hpcdl.data.batchers import Batcher
from hpcdl.export.formats import export
from hpcdl.native.stored import load_model
from hpcdl.training.definitions import MODELS
from tests import support
from tests.support import ROOT, assert_close, blobs, extra, refusal, write_dataset
from tests.torch import models

V2 = ROOT / "tests/fixtures/v2"


def train(name, data, out, settings=(), **options):
    config = {"model": {"name": name}, "optimizer": {"name": "adamw", "lr": 0.02}}
    usual = {"train.device": "cpu", "train.threads": 1, "batch.size": 16, "train.epochs": 2}
    usual["data.allow_leaks"] = data in (options.get("valid"), options.get("test"))
    return hpcdl.train(config, data, out, overrides=usual | dict(settings), quiet=True, **options)


def onnx_outputs(run, x):
    onnxruntime = extra("onnxruntime", "onnx", "onnxscript")
    (path,) = export(run, "onnx", run / "model.onnx")
    return onnxruntime.InferenceSession(path).run(None, {"x": x.astype(np.float32)})[0]


@pytest.fixture
def nights(tmp_path, random):
    """Each step's class is the sign of the step before, which a window alone cannot always see."""
    with hpcdl.ShardWriter(tmp_path / "nights") as writer:
        for length in 150, 201, 77:
            x = random.normal(size=(length, 2))
            writer.append_recording(x, np.append(-1, x[:-1, 0] > 0))
    return tmp_path / "nights"


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_table_is_learnt_and_the_module_comes_back(data, tmp_path, device, precision):
    settings = {"train.precision": precision, "train.device": device.type}
    settings |= {"loss.class_weights": "balanced", "optimizer.clip_norm": 1.0}
    result = train("mlp", data / "train", tmp_path, settings, test=data / "test")
    assert result["test"]["accuracy"] > 0.9 and result["precision"] == precision
    model, (x, _) = hpcdl.load(tmp_path), blobs(9)
    assert model.evaluate(data / "test")["loss"] == pytest.approx(result["test"]["loss"], rel=1e-4)
    assert_close(model.outputs(x), model.module(torch.tensor(model.spec.input_scaling.apply(x))))
    assert model.module[2].num_batches_tracked == 2 * 63
    export(tmp_path, "safetensors", tmp_path / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), model.module.state_dict())


def test_muon_and_label_smoothing_reach_a_module(data, tmp_path):
    settings = {"optimizer.name": "muon", "loss.label_smoothing": 0.6}
    result = train("mlp", data / "train", tmp_path, settings, test=data / "test")["test"]
    assert result["accuracy"] > 0.9
    assert result["loss"] == pytest.approx(-np.log(0.6), abs=0.1)  # of the smoothed label


def test_images_arrive_channels_first_and_export(tmp_path, random):
    y = np.arange(120) % 3
    x = random.integers(99, size=(120, 5, 6, 3), dtype=np.uint8)
    x[np.arange(120), :, :, y] += 150
    images = write_dataset(tmp_path / "images", x, y)
    result = train("cnn", images, tmp_path / "run", {"augment.flip": True}, test=images)
    assert result["test"]["accuracy"] == 1
    assert_close(onnx_outputs(tmp_path / "run", x), hpcdl.load(tmp_path / "run").outputs(x))
    with pytest.raises(hpcdl.UserError, match="darknet is for hpcdl's own layers"):
        export(tmp_path / "run", "darknet", tmp_path / "net")


@pytest.mark.parametrize("batcher", ["recordings", "stream"])
def test_state_is_carried_across_windows(nights, tmp_path, device, batcher):
    settings = {"batch.batcher": batcher, "batch.size": 4, "batch.length": 2, "batch.segment": 30}
    settings |= {"train.device": device.type, "optimizer.lr": 0.05, "train.epochs": 3}
    result = train("recurrent", nights, tmp_path / "run", settings, test=nights)
    assert (result["samples"], result["test"]["samples"]) == (3 * 428, 425)
    assert result["test"]["accuracy"] > 0.9  # 0.75 is the most without the state


def test_a_recording_exports_as_it_is_scored(nights, tmp_path, random):
    settings = {"model.options.stride": 1, "batch.length": 7, "data.normalise": "recording"}
    train("strided", nights, tmp_path / "run", settings)
    x = random.normal(3, 2, size=(1, 31, 2))
    assert_close(onnx_outputs(tmp_path / "run", x)[0], hpcdl.load(tmp_path / "run").outputs(x[0]))


def test_speech_is_learnt_and_what_is_too_short_is_named(tmp_path, random):
    def write(name, texts, frames):
        with hpcdl.ShardWriter(tmp_path / name) as writer:
            for text in texts:
                codes = [code for letter in text for code in (" ab".index(letter), 0)]
                writer.append_utterance(np.eye(3)[np.repeat(codes, frames)], text, source=text)
        return tmp_path / name

    texts = ["".join(random.choice(list("ab"), random.integers(1, 5))) for _ in range(60)]
    speech, settings = write("speech", texts, 4), {"train.epochs": 8, "optimizer.lr": 0.2}
    result = train("strided", speech, tmp_path / "run", settings | {"batch.size": 7}, test=speech)
    assert (result["samples"], result["test"]["cer"]) == (480, 0)
    with pytest.raises(hpcdl.UserError, match=r"aa \(needs 3, has 2\)"):
        train("strided", write("short", ["ab", "aa"], 1), tmp_path / "short-run")


def test_it_resumes_bit_for_bit(nights, tmp_path, monkeypatch):
    settings = {"batch.size": 4, "batch.length": 3, "easgd.tau": 3}
    train("recurrent", nights, tmp_path / "whole", settings)

    def batch(self, epoch, index, plain=Batcher.batch):
        if (epoch, index) == (0, 10):
            os.kill(os.getpid(), signal.SIGUSR1)
        return plain(self, epoch, index)

    monkeypatch.setattr(Batcher, "batch", batch)
    with pytest.raises(hpcdl.Interrupted):
        train("recurrent", nights, tmp_path / "parts", settings)
    train("recurrent", nights, tmp_path / "parts", settings, resume=True)
    assert np.array_equal(
        *(load_model(tmp_path / n / "final.h5").state for n in ("whole", "parts"))
    )


def test_a_loss_and_metrics_of_ones_own(tmp_path, random):
    calls = []

    @hpcdl.register_loss("pinball")
    def pinball(schema, share):
        calls.append(schema.targets)
        return lambda outputs, y: torch.maximum(share * (y - outputs), (share - 1) * (y - outputs))

    hpcdl.register_metric("below")(lambda outputs, y: (y < outputs)[:, 0])
    hpcdl.register_metric("median")(lambda outputs, y: (y - outputs).abs().quantile(0.5))
    x = random.normal(size=(2500, 3))
    y = 500 + 100 * x[:, 0] + 30 * random.normal(size=2500)
    table = write_dataset(tmp_path / "table", x, y)
    settings = {"loss.name": "pinball", "loss.options.share": 0.9, "validation.metric": "median"}
    settings["batch.size"] = 64
    result = train("mlp", table, tmp_path / "run", settings, valid=table)
    guesses = hpcdl.load(tmp_path / "run").predict(x)
    assert result["valid"]["below"] == pytest.approx((y < guesses).mean(), abs=1e-3)
    assert result["valid"]["median"] == pytest.approx(np.median(abs(y - guesses)), rel=1e-4)
    assert 0.8 < result["valid"]["below"] < 0.97 and calls[0] == ("y0",)
    scores = support.events(tmp_path / "run", "evaluation")
    assert result["valid"]["median"] == min(each["metrics"]["median"] for each in scores)


def test_cross_validation_reports_a_metric_of_ones_own(data, tmp_path):
    hpcdl.register_metric("right")(lambda scores, y: scores.argmax(1) == y)
    settings = {"model.name": "mlp", "train.device": "cpu", "train.epochs": 1}
    result = hpcdl.crossval(
        "mlp", data / "train", tmp_path, folds=3, overrides=settings, quiet=True
    )
    assert result["test"]["right"] == pytest.approx(result["test"]["accuracy"])
    assert "right" in hpcdl.report(tmp_path).splitlines()[0]


def test_fine_tuning_keeps_what_fits_also_where_it_is_frozen(data, tmp_path):
    train("mlp", data / "train", tmp_path / "a")
    x, y = blobs(64)
    renamed = write_dataset(tmp_path / "renamed", x, y + 1)
    settings = {"model.options.frozen": True, "optimizer.lr": 1e-30, "train.seed": 4}
    with pytest.raises(hpcdl.Interrupted):
        stop = {"checkpoint.deadline_seconds": 1e-9}
        train("mlp", renamed, tmp_path / "b", settings | stop, init_from=tmp_path / "a")
    old = hpcdl.load(tmp_path / "a").module
    shutil.rmtree(tmp_path / "a")  # the checkpoint has the frozen weights
    train("mlp", renamed, tmp_path / "b", settings, resume=True)
    new = hpcdl.load(tmp_path / "b").module
    assert [torch.equal(old[i].weight, new[i].weight) for i in (1, 2, 5)] == [True, True, False]
    assert "except for layer(s) 5," in (tmp_path / "b/train.log").read_text()
    with pytest.raises(hpcdl.UserError, match="is a PyTorch model"):
        hpcdl.train(data / "small.toml", renamed, tmp_path / "c", init_from=tmp_path / "b")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model.name": "mpl"}, "not registered. Did you mean 'mlp'"),
        ({"model.options.widht": 3}, "model.options do not fit mlp: .*'widht'"),
        (
            {"model.name": "wide"},
            r"shape \[2, 9\] for a batch of 2, but the dataset needs \[2, 3\]",
        ),
        ({"loss.name": "huber"}, "not a loss for this dataset"),
        ({"optimizer.clip_delta": 1}, "clip_delta is for hpcdl's own layers"),
        ({"validation.metric": "dice"}, "this dataset has: accuracy"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(data, tmp_path, monkeypatch, settings, words):
    monkeypatch.setitem(MODELS, "wide", None)
    hpcdl.register_model("wide")(lambda schema: nn.Linear(7, 9))
    with pytest.raises(hpcdl.UserError, match=words):
        train("mlp", data / "train", tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_a_model_whose_code_has_changed_is_refused(monkeypatch):
    monkeypatch.setitem(MODELS, "mlp", None)
    hpcdl.register_model("mlp")(lambda schema, frozen: models.mlp(schema, width=5))
    with pytest.raises(hpcdl.UserError, match=r"no longer the one that was trained.*1\.bias"):
        hpcdl.load(V2 / "module.h5")


def test_without_pytorch_a_model_is_inspected_and_its_code_is_asked_for():
    before = "import sys; sys.modules.update(torch=None)"
    assert "1.weight (frozen)" in support.hpcdl("inspect", V2 / "module.h5", before=before).stdout
    result = support.hpcdl("evaluate", V2 / "module.h5", V2 / "table", before=before)
    assert "Give the --plugin" in refusal(result)


def test_version_2_files_keep_opening(tmp_path):
    """Never change them."""
    expected = json.loads((V2 / "metrics.json").read_text())
    loss = hpcdl.load(V2 / "module.h5").evaluate(V2 / "table")["loss"]
    assert loss == pytest.approx(expected["module"], rel=1e-4)
    run = shutil.copytree(V2 / "stopped-run", tmp_path / "run")
    config = shutil.copy(run / "config.toml", tmp_path)
    result = hpcdl.train(config, V2 / "table", run, valid=V2 / "table", resume=True, quiet=True)
    assert result["valid"]["loss"] == pytest.approx(expected["resumed"], rel=1e-3)
    assert "state of 2 worker(s) was saved" in (run / "train.log").read_text()


def test_the_unet_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulate = runpy.run_path(ROOT / "examples/unet.py")["simulate"]
    heat = write_dataset(Path("heat"), *simulate(150, 0))
    quick = {"train.epochs": 4, "train.device": "cpu", "train.precision": "float32"}
    result = hpcdl.train(ROOT / "examples/unet.toml", heat, "run", overrides=quick, quiet=True)
    first = support.events(Path("run"), "evaluation")[0]["metrics"]
    assert result["valid"]["relative_error"] < first["relative_error"] and result["valid"]["r2"] > 0


def test_the_transformer_example_runs(tmp_path, capsys):
    main = runpy.run_path(ROOT / "examples/train_gpt.py")["main"]
    main(ROOT / "README.md", tmp_path, "5")
    assert float(capsys.readouterr().out.split()[-1]) < np.log(256)
