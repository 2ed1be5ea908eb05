"""Configs, and what is said about bad ones."""

import numpy as np
import pytest

from hpcdl import UserError
from hpcdl.config import load_config, to_toml
from hpcdl.recipes import recipe_path
from hpcdl.training.request import Request
from hpcdl.training.setup import prepare
from tests.support import blobs

LAYER = '[[layers]]\ntype = "connected"\n'


def job(data, config=None, ranks=3, **overrides):
    request = Request(
        config or recipe_path("mlp"), data / "train", data / "x", None, None, overrides
    )
    return prepare(request, ranks)


def test_the_resolved_config_reads_back_the_same(data, tmp_path):
    resolved = job(
        data, **{"loss.class_weights.1": 2, "layers.0.size": 5, "optimizer.lr": 1}
    ).config
    (tmp_path / "resolved.toml").write_text(to_toml(resolved))
    assert job(data, tmp_path / "resolved.toml").config == resolved
    assert (resolved.layers[0]["size"], resolved.optimizer.lr) == (5, 1.0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = "# café\n" + recipe_path("mlp").read_text()
    (tmp_path / "a.toml").write_text(text, encoding=encoding, newline="\r\n")
    assert load_config(tmp_path / "a.toml", {}) == load_config(recipe_path("mlp"), {})


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("train.epoch", 1, "train.epoch is not a setting. Did you mean train.epochs"),
        ("optimiser.lr", 1, "Did you mean optimizer"),
        ("train.lr", 1, "Did you mean optimizer.lr"),
        ("train.batch_size", 1, "Did you mean batch.size"),
        ("train.epochs", 0, r"must be a whole number \(at least 1\), not 0"),
        ("train.epochs", True, "must be a whole number"),
        ("optimizer.lr", float("inf"), "must be a number"),
        ("optimizer.betas", [0.9], "must be a list of 2"),
        ("easgd.alpha", 2, r"\(above 0 and at most 1\)"),
        ("train.device", "gpu", 'one of "auto", "cpu", "cuda"'),
        ("train", 3, "must be a table"),
        ("train.epochs.x", 3, "is not a setting"),
        ("layers.0.activaton", "relu", "Did you mean layers.0.activation"),
        ("layers.0.type", "conected", "Did you mean 'connected'"),
        ("layers.9.size", 3, "position from 0 to 2"),
        ("layers.2.size", 7, r"gives \[7\] outputs, but the dataset needs 3"),
        ("layers.0.size", 10**12, "over the limit"),
        ("augment.flip", True, r"is for images, but the dataset holds samples of shape \[7\]"),
        ("batch.batcher", "stream", "Import it with --sequence"),
        ("data.normalise", "recording", "holds separate samples"),
        ("loss.class_weights", {"cat": 2}, "names 'cat', which is not a class"),
        ("validation.metric", "r2", "this dataset has: accuracy"),
        ("validation.tester", True, "nothing to score"),
    ],
)
def test_a_bad_setting_is_named(data, key, value, words):
    with pytest.raises(UserError, match=f"^--set: .*{words}"):
        job(data, **{key: value})


def test_a_setting_that_the_mode_cannot_honour_is_named(data):
    with pytest.raises(UserError, match=r"^--set: train\.repeatable"):
        job(data, **{"train.repeatable": True, "easgd.mode": "hierarchical"})


def test_the_retired_bfloat16_wire_is_read_as_int8(tmp_path):
    (tmp_path / "config.toml").write_text('[easgd]\nwire = "bfloat16"\nbase = 2\n')
    stored = load_config(tmp_path / "config.toml", {}).easgd
    assert (stored.wire, stored.base) == ("int8", 2)
    assert load_config({}, {"easgd.wire": "bfloat16"}).easgd.wire == "int8"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[train]\nepochs = \n", "a.toml is not valid TOML: .*line 2"),
        ("[train]\nepocs = 1\n", "a.toml: train.epocs is not a setting"),
        ("[train]\nseed = 1\n[Batch]\nsize = 1\n", "Did you mean batch. See line 3"),
        ("[optimizer]\nlr = 0,05\n", "line 2.* Write numbers with a decimal point"),
        ("[train]\ndevice = \u201ccpu\u201d\n", "line 2.* Write straight quotes"),
        (f"{LAYER}size = 1\n# size = 2\n{LAYER}size = 0\n{LAYER}size = 1", "See line 7"),
        (f"{LAYER}size = 1\n{LAYER}size = 2", "layers.1 gives .* See line 5"),
        ('layers = [\n{ type = "flatten" },\n{ type = "conv1d" },\n]', "missing. See line 3"),
        ("# \u201cno\u201d\n[train]\ntf32 = True\n", r"\)\. Write true and false .* \(line 3\)\.$"),
        ("", "a.toml: layers is missing"),
        ("[[layers]]\nsize = 1\n", "a.toml: layers.0.type is missing"),
        ("x = " + "[" * 5000, "not valid TOML"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named(data, tmp_path, text, words):
    (tmp_path / "a.toml").write_text(text, "utf-8")
    with pytest.raises(UserError, match=words):
        job(data, tmp_path / "a.toml")


def test_nothing_is_held_out_unless_asked(data):
    assert (job(data).train.samples, job(data).scored) == (1001, {})
    split = job(data, **{"validation.fraction": 0.1})
    assert (split.train.samples, split.scored["valid"].samples) == (901, 100)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (
            {"type": "lstm", "size": 3},
            "layers.0 is an LSTM, but the dataset holds separate samples",
        ),
        ({"type": "conv2d", "filters": 3}, r"needs an input of 2 axes.* \[7\]"),
        ({"type": "conv1d"}, "layers.0.filters is missing"),
        ({"type": "maxpool", "size": 8}, "window larger than its input"),
        ({"type": "maxpool", "size": 2, "along": "time"}, "slides along time"),
    ],
)
def test_a_layer_that_does_not_fit_is_named(data, layer, words):
    with pytest.raises(UserError, match=f"^the config: .*{words}"):
        job(data, {"layers": [layer, {"type": "connected"}]})


def test_class_weights_come_by_name_or_from_the_training_counts(data):
    assert job(data, **{"loss.class_weights": {"2": 1.5}}).spec.class_weights == (1, 1, 1.5)
    balanced = job(data, **{"loss.class_weights": "balanced"}).spec.class_weights
    assert balanced == pytest.approx(1001 / 3 / np.bincount(blobs(1001)[1]))
