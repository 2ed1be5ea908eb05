"""No score counts a row or a subject that the model was trained on."""

import json

import numpy as np
import pytest

import hpcdl
from hpcdl import ShardWriter, UserError
from hpcdl.data.dataset import Dataset
from hpcdl.data.splitting import hold_out
from hpcdl.study.splits import Units, deal, read_splits
from tests.support import write_dataset

LINEAR = {"train": {"epochs": 1}, "batch": {"size": 16}, "layers": [{"type": "connected"}]}
X = np.random.default_rng(0).normal(size=(300, 12)).astype(np.float32)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, x, group=None):
    return Dataset(write_dataset(name, x, np.arange(len(x)) % 2, group))


def train(out="run", **options):
    return hpcdl.train(LINEAR, "a", out, quiet=True, **options)


def rows(dataset):
    return {each.tobytes() for each in dataset.inputs(np.arange(dataset.rows))}


def splits_of(dataset):
    """The sides of every kind of split that hpcdl makes."""
    for seed in range(3):
        yield hold_out(dataset, 0.3, seed)
    splits = deal(Units(dataset), 3, 0).with_validation(0.25, 0)
    for fold in map(splits.fold, range(3)):
        yield [*map(dataset.select, (fold.train, *fold.scored.values()))]


def test_copies_of_training_rows_are_not_scored_by_runs_reports_or_sweeps():
    write("a", X[:160]), write("b", X[130:200]), write("c", X[190:]), write("new", X[200:])
    summary = train(valid="b", test="c")
    assert (summary["valid"]["samples"], summary["test"]["samples"]) == (40, 100)
    assert summary["test"]["loss"] == pytest.approx(hpcdl.load("run").evaluate("new")["loss"])
    assert "30 of the 70 samples of b are copies" in summary["warnings"][0]
    assert json.loads(hpcdl.report("run", format="json"))["intervals"]
    result = hpcdl.sweep(LINEAR, "a", "sweep", {"optimizer.lr": [0.1]}, test="b", quiet=True)
    assert result["test"]["samples"] == 40


def test_data_of_only_copies_is_refused_unless_that_is_allowed_and_recorded():
    write("a", X), write("b", X[30:130])
    with pytest.raises(UserError, match="b holds only copies"):
        train(test="b")
    summary = train(test="b", overrides={"data.allow_leaks": True})
    assert summary["test"]["samples"] == 100 and "allow_leaks" in summary["warnings"][0]


@pytest.mark.parametrize("spelling", ["p77", "P-077", "\uff50\uff17\uff17"])
def test_a_subject_on_both_sides_is_refused(spelling):
    write("a", X[:60], ["p01", "p77"] * 30), write("b", X[60:100], [spelling, "p99"] * 20)
    with pytest.raises(UserError, match=f"share 1 group.*{spelling}"):
        train(test="b")
    train()
    with pytest.raises(UserError, match=f"{spelling}.*--allow-leaks"):
        hpcdl.load("run").evaluate("b")


@pytest.mark.parametrize("columns", [np.arange(12) < 3, np.arange(12) < 9], ids=["8", "512"])
def test_rows_that_repeat_by_chance_count_and_are_split_as_any_others(columns):
    x = (X > 0)[:, columns].astype(np.float32)
    data, _ = write("a", x[:200]), write("b", x[200:])
    assert train(test="b")["test"]["samples"] == 100
    assert len(hold_out(data, 0.25, 0)[1]) == 50


def test_equal_rows_stay_on_one_side():
    data = write("a", np.concatenate([X[:100], X[:100], X[50:150]]))
    for sides in splits_of(data):
        assert sum(map(len, sides)) == 300 and sum(len(rows(each)) for each in sides) == 150


def test_a_subject_stays_on_one_side_under_other_spellings_and_names():
    names = [*(f"s{at}" for at in range(9)), "S1", "s02", "copy of s3"]
    x = np.concatenate([X[:110], X[30:40]])
    x[::10] = X[299]  # a row that all share, which must not tie them together
    data = write("a", x, np.repeat(names, 10))
    for sides in splits_of(data):
        groups = [{*each.group_names()} for each in sides]
        for pair in {"s1", "S1"}, {"s2", "s02"}, {"s3", "copy of s3"}:
            assert any(pair <= each for each in groups)
        assert not any(rows(sides[0]) & rows(each) for each in sides[1:])


def test_a_recording_that_is_there_twice_stays_on_one_side():
    with ShardWriter("a") as writer:
        for start in [*range(0, 90, 10)] * 2:
            writer.append_recording(X[start : start + 10], np.arange(10) % 2)
    for sides in splits_of(Dataset("a")):
        assert sum(len(rows(each)) for each in sides) == 90


def test_own_splits_may_not_divide_a_subject(tmp_path):
    data = write("a", X[:30], np.repeat(["ann", "Ann", "bob"], 10))
    (tmp_path / "own.json").write_text('{"folds": [{"test": ["ann"]}]}')
    with pytest.raises(UserError, match="are one subject"):
        read_splits(tmp_path / "own.json", Units(data))


def test_an_overlap_is_estimated_from_the_few_rows_that_a_model_remembers():
    x = np.random.default_rng(1).normal(size=(41_000, 12)).astype(np.float32)
    write("a", x[:40_000])
    hpcdl.train(LINEAR | {"batch": {"size": 4000}}, "a", "run", quiet=True)
    write("half", np.concatenate([x[:40_000:79], x[40_000:40_500]]))
    with pytest.raises(UserError, match=r"trained on about [456]\d\d of the 1,007 rows"):
        hpcdl.load("run").evaluate("half")
    write("one", np.concatenate([x[:1], x[40_000:]]))
    with pytest.warns(hpcdl.DataWarning, match="trained on at least 1 of the 1,001 rows"):
        hpcdl.load("run").evaluate("one")


def test_fine_tuning_is_not_scored_on_what_the_first_model_learnt():
    write("a", X)
    train("first")
    with pytest.raises(UserError, match="--init-from was trained on at least 60"):
        train(init_from="first", overrides={"validation.fraction": 0.2})
