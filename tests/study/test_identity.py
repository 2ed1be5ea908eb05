"""Data meets a model by name, and a score on what it was trained on says so."""

import csv
import json
import shutil
import tempfile
from pathlib import Path

import edfio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcdl
from hpcdl import DataWarning, UserError
from hpcdl.data.importers.edf import EdfOptions, import_edf
from tests import support
from tests.cli.in_process import in_process
from tests.data.test_importers import import_npz
from tests.data.test_media import stages
from tests.support import blobs, events, succeeded, summary, write_dataset

NAMES, TARGETS = np.array([*"abcdefg"]), np.array([*"uvw"])
LINEAR = {"layers": [{"type": "connected"}], "train": {"epochs": 2, "device": "cpu"}}
X, Y = blobs(200)


def trained(data, out, config=LINEAR, **options):
    hpcdl.train(config, data, out, quiet=True, **options)
    return hpcdl.load(out)


def table(path, columns=range(7), targets=range(3)):
    columns, targets = list(columns), list(targets)
    names = {"features": NAMES[columns].tolist(), "targets": TARGETS[targets].tolist()}
    return write_dataset(path, X[:, columns], (X[:, :3] * [1, -9, 99])[:, targets], **names)


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regression")
    return trained(table(folder / "set"), folder / "run"), folder


@settings(max_examples=12)
@given(st.permutations(range(7)), st.permutations(range(3)))
def test_the_order_of_columns_and_targets_changes_no_prediction(regression, columns, targets):
    model, folder = regression
    with tempfile.TemporaryDirectory() as scratch:
        other = table(Path(scratch, "set"), columns, targets)
        assert np.array_equal(model.predict(other), model.predict(X))
        assert model.evaluate(other) == model.evaluate(folder / "set")


def test_fine_tuning_keeps_each_weight_with_its_column_and_target(regression, tmp_path):
    model, folder = regression
    other = table(tmp_path / "set", [6, 0, 1, 2, 3, 4, 5], [1, 2, 0])
    options = {"init_from": folder / "run", "overrides": {"optimizer.lr": 1e-9}}
    tuned = trained(other, tmp_path / "run", **options)
    np.testing.assert_allclose(tuned.predict(other), model.predict(X), rtol=1e-5)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"features": [*"abcdefz"]}, "lacks columns that the model takes: g"),
        ({"targets": [*"uvz"]}, "lacks targets that the model takes: w"),
        ({"features": [*"abcdefgg"]}, "these columns have one name: g, g"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(regression, tmp_path, names, words):
    model, folder = regression
    x = np.ones((5, len(names.get("features", NAMES))))
    other = write_dataset(tmp_path / "set", x, x[:, :3], **names)
    with pytest.raises(UserError, match=words):
        model.evaluate(other)
    with pytest.raises(UserError, match=words):
        trained(folder / "set", tmp_path / "run", test=other)
    assert not (tmp_path / "run").exists()


def test_a_regression_has_no_probabilities(regression):
    with pytest.raises(UserError, match="no probabilities"):
        regression[0].probabilities(X)


def test_channels_are_matched_by_name_and_rates_and_units_compared(tmp_path, random):
    def night(name, channels, unit="degC", **options):
        signals = [
            edfio.EdfSignal(values, 2, label=label, physical_dimension=own)
            for label, values, own in zip(("C3", "O1", "Temp"), x, ("uV", "uV", unit), strict=True)
        ]
        edfio.Edf(signals, annotations=stages(*"W12R" * 3)).write(path := tmp_path / f"{name}.edf")
        import_edf([path], tmp_path / name, EdfOptions(channels, **{"rate": 2} | options))
        return tmp_path / name

    x = random.normal(size=(3, 12 * 60)) * [[1], [20], [3]]
    model = trained(first := night("first", ["C3", "O1", "Temp"]), tmp_path / "run")
    swapped = night("swapped", ["Temp", "C3", "O1"])
    assert model.evaluate(swapped) == model.evaluate(first)
    assert np.array_equal(model.probabilities(swapped), model.probabilities(f"{first}.edf"))
    for other, words in (
        (night("other", ["C3=C4", "O1", "Temp"]), "lacks channels that the model takes: C3"),
        (night("hot", ["C3", "O1", "Temp"], "degF"), "Temp in 'degF', but the training data had"),
        (night("fast", ["C3", "O1", "Temp"], rate=4, window_seconds=15), "is sampled at 4 Hz"),
    ):
        with pytest.raises(UserError, match=words):
            model.evaluate(other)


def test_a_whole_night_is_predicted_as_its_trimmed_part_is(tmp_path, random):
    y = np.r_[np.zeros(150, int), random.integers(1, 4, 100), np.zeros(150, int)]
    np.savez(
        night := tmp_path / "night.npz",
        x=random.normal(size=(400, 3)) + 9 * np.sign(y)[:, None],
        y=y,
    )
    import_npz([night], tmp_path / "set", sequence=True, trim_wake=5)
    model = trained(
        tmp_path / "set", tmp_path / "run", LINEAR | {"data": {"normalise": "recording"}}
    )
    whole, trimmed = model.probabilities(night), model.probabilities(tmp_path / "set")
    np.testing.assert_allclose(whole[145:255], trimmed, atol=1e-5)


@pytest.mark.parametrize("labels", [[10, 2, -3], [True, False, True], ["007", "7", "7.0"]])
def test_labels_come_back_in_their_own_type(tmp_path, labels):
    model = trained(write_dataset(tmp_path / "set", X, np.array(labels)[Y]), tmp_path / "run")
    predicted = model.predict(X).tolist()
    assert set(predicted) == set(labels)
    assert {type(each) for each in predicted} == {type(labels[0])}


def test_no_class_becomes_a_formula_in_the_predictions(tmp_path):
    names = np.array(["a;=1+1", " =1+1", "-5"])
    trained(write_dataset(tmp_path / "set", X, names[Y]), tmp_path / "run")
    succeeded(in_process("predict", "run", "set", "-o", "out.csv", cwd=tmp_path))
    text = (tmp_path / "out.csv").read_text().splitlines()
    for delimiter in ",;":
        cells = [cell for row in csv.reader(text, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.strip().startswith("=")]


def test_a_subject_on_both_sides_is_named_wherever_the_score_is(tmp_path):
    one = write_dataset(tmp_path / "one", X[:100], Y[:100], ["Ann", "007"] * 50)
    other = write_dataset(tmp_path / "other", X[100:], Y[100:], ["Bob", "7"] * 50)
    model = trained(one, run := tmp_path / "run", test=other, overrides={"data.allow_leaks": True})
    words = "the training and the test data share 1 group(s), so the score may be too good: 7."
    assert summary(run)["warnings"] == events(run, "start")[0]["warnings"] == [words]
    for text in (
        (run / "train.log").read_text(),
        hpcdl.report(run),
        hpcdl.report(run, format="html"),
    ):
        assert words in text
    with pytest.warns(DataWarning, match="trained on groups of .*: 7"):
        model.evaluate(other, allow_leaks=True)


def test_separate_subjects_give_no_warning(tmp_path):
    one = write_dataset(tmp_path / "one", X[:100], Y[:100], ["1", "10"] * 50)
    other = write_dataset(tmp_path / "other", X[100:], Y[100:], ["100"] * 100)
    trained(one, tmp_path / "run", test=other)
    assert not summary(tmp_path / "run").get("warnings")


def test_a_test_set_that_is_replaced_during_the_run_is_not_scored(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    other = write_dataset(tmp_path / "other", *blobs(157, 7), shard_bytes=9000)
    swap = f"""
        import shutil
        from hpcdl.engine.protocol.ledger import Ledger
        def commit(*arguments, plain=Ledger.commit):
            shutil.copytree({str(other)!r}, {str(copy / "test")!r}, dirs_exist_ok=True)
            return plain(*arguments)
        Ledger.commit = commit
    """
    result = support.train(copy, tmp_path / "run", "train.epochs=1", splits=["test"], before=swap)
    assert "replaced" in support.refusal(result)
    assert "test" not in summary(tmp_path / "run")
    assert list((tmp_path / "run").glob("*.h5")), "the model is kept"


def test_a_study_from_before_a_recipe_was_retuned_resumes(data, tmp_path):
    options = {"folds": 2, "quiet": True, "overrides": {"train.epochs": 1, "train.device": "cpu"}}
    hpcdl.crossval("teacher", data / "train", tmp_path, only=0, **options)
    study = json.loads((path := tmp_path / "study.json").read_text())
    study["identity"]["easgd.tau"] = 8
    del study["checksum"]  # which that release did not write
    path.write_text(json.dumps(study))
    with pytest.raises(UserError, match=r"holds a study with easgd\.tau = 8"):
        hpcdl.crossval("teacher", data / "train", tmp_path, **options)
    del study["identity"]["easgd.outer_lr"]
    path.write_text(json.dumps(study))
    assert hpcdl.crossval("teacher", data / "train", tmp_path, **options)["test"]["samples"] == 1001


@pytest.mark.parametrize("record", ["study.json", "sweep.json"])
def test_a_stored_null_tau_or_bfloat16_wire_still_resumes(data, tmp_path, record):
    def resume(**easgd):
        config = LINEAR | {"easgd": easgd}
        if record == "study.json":
            return hpcdl.crossval(config, data / "test", tmp_path, folds=2, quiet=True)
        return hpcdl.sweep(config, data / "test", tmp_path, {"train.seed": [1]}, quiet=True)

    first = resume(wire="int8")
    stored = json.loads((tmp_path / record).read_text())
    del stored["checksum"]  # which those releases did not write
    stored["identity"] |= {"easgd.tau": None, "easgd.wire": "bfloat16"}
    (tmp_path / record).write_text(json.dumps(stored))
    assert resume(wire="bfloat16") == resume(wire="int8", tau="auto") == first
    with pytest.raises(UserError, match=r'easgd\.wire = "int8", not "float32"'):
        resume(wire="float32")
    with pytest.raises(UserError, match=r'easgd\.tau = "auto", not 4'):
        resume(wire="int8", tau=4)
