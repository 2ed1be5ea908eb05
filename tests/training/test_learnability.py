"""Fine-tuning takes over the right things, and a setting that cannot learn is called out."""

import numpy as np
import pytest
from sklearn.datasets import load_diabetes

import hpcdl
from hpcdl import UserError
from hpcdl.recipes import recipe_path
from hpcdl.training.request import Request
from hpcdl.training.setup import prepare
from tests.support import ROOT, blobs, write_dataset

CPU = {"train.device": "cpu"}
WIDE = {"layers": [{"type": "connected", "size": 64, "activation": "relu"}, {"type": "connected"}]}


def train(config, data, out, settings=None, **options):
    return hpcdl.train(config, data, out, overrides=CPU | (settings or {}), quiet=True, **options)


def prepared(data, settings, ranks=1, recipe="mlp"):
    return prepare(
        Request(recipe_path(recipe), data, data.parent / "run", None, None, settings), ranks
    )


@pytest.mark.parametrize(("name", "least"), [("diabetes", 0.3), ("linear", 0.9)])
def test_the_stock_mlp_learns_a_regression_table(tmp_path, random, name, least):
    x = random.normal(size=(2000, 20))
    x, y = load_diabetes(return_X_y=True) if name == "diabetes" else (x, x @ random.normal(size=20))
    is_test = np.arange(len(x)) % 5 == 0
    data, test = (
        write_dataset(tmp_path / name, x[rows], y[rows], task="regress")
        for name, rows in (("train", ~is_test), ("test", is_test))
    )
    assert train("mlp", data, tmp_path / "run", test=test)["test"]["r2"] > least


def test_fine_tuning_takes_the_scale_of_the_new_targets(tmp_path, random):
    y = (x := random.normal(size=(600, 4))) @ [1, 2, 3, 4]
    train(WIDE, write_dataset(tmp_path / "old", x, 1e4 * y + 1e6), tmp_path / "first")
    new = write_dataset(tmp_path / "new", x + 1e-3, y / 100)
    result = train(
        WIDE,
        new,
        tmp_path / "second",
        {"data.allow_leaks": True},
        valid=new,
        init_from=tmp_path / "first",
    )
    assert result["valid"]["r2"] > 0.95


def test_validating_on_what_an_earlier_model_was_trained_on_is_called_out(tmp_path):
    data, source = write_dataset(tmp_path / "set", *blobs(300)), None

    def warnings(name, seed, allow_leaks=False):
        settings = {"validation.fraction": 0.2, "train.seed": seed, "train.epochs": 1}
        settings["data.allow_leaks"] = allow_leaks
        return train(WIDE, data, tmp_path / name, settings, init_from=source).get("warnings", [])

    assert not warnings("first", 0)
    source = tmp_path / "first"
    assert not warnings("same split", 0)
    with pytest.raises(hpcdl.UserError, match="was trained on at least"):
        warnings("other split", 1)
    assert "was trained on at least" in warnings("other split", 1, allow_leaks=True)[-1]
    source = tmp_path / "other split"  # whose own split is clean, but not its parent's
    with pytest.raises(hpcdl.UserError, match="was trained on at least"):
        warnings("third", 1)


def test_a_model_with_no_record_of_its_data_says_so(tmp_path):
    old, settings = ROOT / "tests/fixtures/v1", {"validation.fraction": 0.3}
    config = {"layers": list(hpcdl.load(old / "table.h5").spec.layers)}
    result = train(config, old / "table", tmp_path / "run", settings, init_from=old / "table.h5")
    assert "has no record of what it was trained on" in result["warnings"][0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"batch.size": 1}, "leaves the batchnorm of layers.* one value"),
        ({"optimizer.weight_decay": 20}, "wipes out the weights"),
        ({"loss.class_weights": {"0": 0, "1": 0, "2": 0}}, "0 for every class"),
    ],
)
def test_a_setting_that_cannot_learn_is_refused(data, settings, words):
    with pytest.raises(UserError, match=words):
        prepared(data / "train", settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"batch.size": 2}, "only 2 values"),
        ({"loss.class_weights": {"1": 0}}, "is 0 for 1, which the model will never predict"),
    ],
)
def test_a_setting_that_may_not_learn_is_warned_of(data, settings, words):
    assert words in prepared(data / "train", settings).warnings[0]
    assert not prepared(data / "train", {}).warnings


@pytest.mark.parametrize("settings", [{"augment.flip": True}, {"augment.shift": 1}])
def test_augmentation_that_would_leave_a_field_behind_is_refused(tmp_path, random, settings):
    x = random.normal(size=(9, 6, 6))
    with pytest.raises(UserError, match="not targets that are fields"):
        prepared(write_dataset(tmp_path / "set", x, x.reshape(9, -1)), settings)


def test_a_model_that_has_learnt_nothing_says_so(tmp_path, random):
    data = write_dataset(tmp_path / "set", np.ones((90, 3)), random.integers(3, size=90))
    warnings = train(WIDE, data, tmp_path / "run", {"validation.fraction": 0.3})["warnings"]
    assert "does no better than one answer for all" in warnings[-1]


def test_a_key_from_set_that_has_no_effect_says_so(data):
    assert not prepared(data / "train", {"optimizer.lr": 0.05}, ranks=9).notices
    notices = prepared(
        data / "train", {"optimizer.name": "adam", "optimizer.momentum": 0.5}
    ).notices
    assert notices == ["optimizer.momentum has no effect with adam."]
    for key, mode in ("easgd.alpha", "rounds"), ("easgd.outer_lr", "gradients"):
        notices = prepared(data / "train", {"easgd.mode": mode, key: 0.5}).notices
        assert notices == [f"{key} has no effect with {mode}."]


def test_numpy_scalars_serve_as_settings(data):
    settings = {"optimizer.lr": np.float32(0.5), "batch.size": np.int64(7)}
    config = prepared(data / "train", settings | {"optimizer.nesterov": np.False_}).config
    assert (config.optimizer.lr, config.batch.size, config.optimizer.nesterov) == (0.5, 7, False)
