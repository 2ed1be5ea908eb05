"""What earlier releases stored must keep opening. Never change these files."""

import json
import shutil

import pytest

import hpcdl
from hpcdl.data.dataset import Dataset
from tests.support import ROOT

# The folders are named for their checkpoint's version. Those of PyTorch models (v2) and of the
# centre's optimiser (v3) are tested with these.
FOLDERS = [ROOT / "tests/fixtures" / name for name in ("v1", "v4")]
each_version = pytest.mark.parametrize("folder", FOLDERS, ids=lambda p: p.name)


@pytest.mark.filterwarnings("ignore:the model was trained on groups")
@pytest.mark.parametrize("name", ["images", "table", "recordings", "utterances"])
@each_version
def test_a_stored_model_gives_its_stored_score_on_a_stored_dataset(folder, name):
    Dataset(folder / name).store.check(checksums=True)
    expected = json.loads((folder / "metrics.json").read_text())[name]
    metrics = hpcdl.load(folder / f"{name}.h5").evaluate(folder / name)
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@each_version
def test_a_stored_run_resumes_from_its_checkpoint_to_its_stored_score(folder, tmp_path):
    run, images = shutil.copytree(folder / "stopped-run", tmp_path / "run"), folder / "images"
    config = shutil.copy(run / "config.toml", tmp_path)
    summary = hpcdl.train(config, images, run, valid=images, resume=True, quiet=True)
    expected = json.loads((folder / "resumed.json").read_text())
    assert summary["samples"] == expected["samples"] > summary["worker_samples"]["1"]
    assert summary["valid"]["loss"] == pytest.approx(expected["loss"], rel=1e-3)


@pytest.mark.parametrize("name", ["masks", "labels", "fields"])
def test_stored_models_of_other_targets_give_their_stored_scores(name):
    folder = ROOT / "tests/fixtures/v4/targets"
    expected = json.loads((folder / "metrics.json").read_text())[name]
    metrics = hpcdl.load(folder / f"{name}.h5").evaluate(folder / name)
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_a_stored_table_with_gaps_and_offsets_gives_its_stored_score():
    folder = ROOT / "tests/fixtures/v6"
    expected, model = (
        json.loads((folder / "metrics.json").read_text()),
        hpcdl.load(folder / "table.h5"),
    )
    assert model.schema.offsets[0] > 1e12 and model.schema.gaps == ("b",)
    metrics = model.evaluate(folder / "table")
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "scores-v1/classes",
        "scores-v1/targets",
        *(f"scores-v{n}/{kind}" for n in (2, 3) for kind in ("study", "sweep")),
    ],
)
def test_a_stored_study_or_sweep_gives_its_stored_report(name):
    folder = ROOT / "tests/fixtures" / name
    expected = json.loads((folder / "report.json").read_text())
    report = json.loads(hpcdl.report(folder, format="json"))
    for key, interval in expected["intervals"].items():
        assert report["test"][key] == pytest.approx(expected["test"][key])
        assert report["intervals"][key] == pytest.approx(interval)
    assert expected["intervals"] and report.get("trials") == expected.get("trials")


def test_a_stored_study_goes_on_and_pools_old_runs_with_new(tmp_path):
    stored = ROOT / "tests/fixtures/scores-v1"
    study = shutil.copytree(stored / "targets", tmp_path / "study")
    shutil.rmtree(study / "fold-1-seed-0")
    (study / "fold-0-seed-0/predictions.csv").write_text("source\n")
    config = {"train": {"epochs": 2, "device": "cpu"}, "layers": [{"type": "connected"}]}
    result = hpcdl.crossval(config, stored / "targets-data", study, folds=2, quiet=True)
    expected = json.loads((study / "report.json").read_text())["test"]
    assert {key: result["test"][key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert "mae" not in result["test"]
