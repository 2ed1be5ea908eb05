"""The rate, warm-up and tau, as workers are added."""

import pytest

from hpcdl.config import load_config
from hpcdl.easgd.elastic import Elastic
from hpcdl.easgd.outer import Outer
from hpcdl.easgd.scaling_rules import scale_settings, shortage
from hpcdl.recipes import recipe_path, recipes
from hpcdl.training.request import Request
from hpcdl.training.setup import prepare
from tests.support import events, succeeded, summary, train, write_dataset

MLP, ASYNC = recipe_path("mlp"), {"easgd.mode": "async"}


@pytest.mark.parametrize(
    ("workers", "batches", "settings", "expected"),
    [
        (1, 3, {}, (0.05, 0.05, 4)),
        (2, 3, {}, (0.05, 0.05, 4)),
        (8, 469, {}, (0.1, 0.2, 1)),
        (8, 4000, {}, (0.1, 0.2, 2)),
        (16, 469, {}, (0.05 * 8**0.5, 0.4, 1)),
        (1024, 469, {}, (0.05 * 8**0.5, 0.4, 1)),
        (8, 10**5, {}, (0.1, 0.2, 4)),
        (8, 469, {"easgd.tau": 10, "schedule.tuned_for": 0}, (0.05, 0.05, 10)),
        (8, 469, {"schedule.tuned_for": 16}, (0.05, 0.05, 1)),
        (8, 469, {"schedule.warmup": 0.15}, (0.1, 0.4, 1)),
        (8, 469, {"schedule.warmup": 0.7}, (0.1, 0.7, 1)),
    ],
)
def test_rate_warmup_and_tau_follow_the_workers(workers, batches, settings, expected):
    assert scale_settings(load_config(MLP, ASYNC | settings), workers, batches)[
        :3
    ] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, (0.1, 0.2)),
        ({"optimizer.lr": 0.3}, (0.6, 0.2)),
        ({"schedule.warmup": 0.1}, (0.1, 0.4)),
        ({"optimizer.lr": 0.3, "schedule.tuned_for": 0}, (0.3, 0.05)),
    ],
)
def test_what_is_set_for_one_run_is_scaled_too(data, tmp_path, overrides, expected):
    job = prepare(Request(MLP, data / "train", tmp_path, None, None, overrides), ranks=9)
    assert job.scaled_settings()[:2] == pytest.approx(expected)


def test_a_rate_from_set_scales_exactly_as_one_in_the_file(data, tmp_path):
    def scaled(config, overrides):
        request = Request(config, data / "train", tmp_path / "run", None, None, overrides)
        return prepare(request, ranks=9).scaled_settings()

    edited = tmp_path / "edited.toml"
    edited.write_text(MLP.read_text().replace("\nlr = 0.05", "\nlr = 0.3"))
    assert scaled(MLP, {"optimizer.lr": 0.3}) == scaled(edited, {}) != scaled(MLP, {})


@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 3 * 0.003), ("adamw", 0.1)])
def test_sgd_on_a_squared_error_is_held_to_its_rate_for_each_target(
    tmp_path, random, optimizer, lr
):
    rows = write_dataset(tmp_path / "rows", *random.normal(size=(2, 9, 3)), task="regress")
    request = Request(MLP, rows, tmp_path / "run", None, None, {"optimizer.name": optimizer})
    assert prepare(request, ranks=9).scaled_settings()[:2] == pytest.approx((lr, 0.2))


@pytest.mark.parametrize(
    ("workers", "settings", "longest_tau", "overlap"),
    [
        (2, {}, 11, None),
        (2, {"train.epochs": 99}, 32, None),
        (1, {"easgd.overlap": True}, 4, False),
        (8, {}, 2, False),
        (8, {"easgd.overlap": True}, 2, True),
        (2, {"easgd.tau": 5}, 5, None),
        (2, {"easgd.alpha": 0.9}, 11, False),
        (2, {"train.repeatable": True}, 4, False),
        (2, {"easgd.mode": "sync", "easgd.overlap": True}, 4, False),
    ],
)
def test_tau_and_overlap_adapt_only_where_they_may(workers, settings, longest_tau, overlap):
    scaled = scale_settings(load_config(MLP, ASYNC | settings), workers, 469)
    assert (scaled.longest_tau, scaled.overlap) == (longest_tau, overlap)


def test_too_few_exchanges_are_told_with_a_cure_that_is_left():
    def told(workers, **settings):
        return shortage(scale_settings(load_config(MLP, ASYNC | settings), workers, 469), workers)

    assert told(16) is None
    assert told(1, **{"easgd.tau": 1000}) is None
    assert "about 14 exchanges" in told(16, **{"easgd.tau": 10})
    assert "easgd.tau" in told(16, **{"easgd.tau": 10})
    assert "easgd.tau" not in told(64)
    assert "too short for 64 workers: each gets only about 36 steps. With more than 23," in told(64)


@pytest.mark.parametrize(
    ("workers", "settings", "tau", "longest_tau", "outer"),
    [
        (1, {}, 4, 4, None),
        (4, {}, 4, 36, (1, 0.5)),
        (16, {}, 4, 9, (1, 0.75)),
        (64, {}, 1, 2, (1, 1 - 16 / 36)),
        (64, {"train.epochs": 999}, 4, 128, (1, 0.8)),
        (16, {"easgd.tau": 73}, 73, 73, (1, 0)),
        (16, {"easgd.outer_lr": 0.7, "easgd.outer_momentum": 0}, 4, 9, (0.7, 0)),
    ],
)
def test_the_centres_momentum_follows_the_workers_and_the_runs_length(
    workers, settings, tau, longest_tau, outer
):
    config = load_config(recipe_path("mlp-muon"), ASYNC | {"easgd.outer_lr": 1} | settings)
    scaled = scale_settings(config, workers, 469)
    expected = Outer(lr=outer[0], momentum=pytest.approx(outer[1])) if outer else Elastic(alpha=0.5)
    assert (scaled.tau, scaled.longest_tau, scaled.strategy) == (tau, longest_tau, expected)


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_follows_the_rule(recipe):
    config = load_config(recipe_path(recipe), ASYNC)
    few, many = (scale_settings(config, workers, 9) for workers in (2, 8))
    assert (few.lr, many.lr) == (config.optimizer.lr, 2 * config.optimizer.lr)
    assert many.tau < few.tau


def test_tau_is_automatic_by_default_and_starts_low_but_may_grow():
    auto, unset = (
        scale_settings(load_config({"train": {"epochs": 5}}, k), 8, 1600)
        for k in ({"easgd.tau": "auto"}, {})
    )
    assert (auto.tau, unset.tau, auto.longest_tau, unset.longest_tau) == (1, 1, 10, 10)


def test_the_run_says_what_is_in_force_and_trains_by_it(data, tmp_path):
    output = succeeded(train(data, tmp_path, "schedule.tuned_for=1", ranks=4))
    assert "3 workers, async EASGD, tau 1, alpha 0.5\nrate 0.0866, warm-up 0.15 of" in output
    assert "Note: This run is too short for 3 workers: each gets only about 32 steps" in output
    assert summary(tmp_path)["exchanges"] == 3 * 32
    # The first push is of one of the first steps, each taken half-way through its batch.
    rates = [0.05 * 3**0.5 * (step + 0.5) / 96 / 0.15 for step in range(3)]
    assert events(tmp_path, "progress")[0]["lr"] in map(pytest.approx, rates)
