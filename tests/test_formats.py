"""Datasets and models that earlier releases stored must keep opening. Never change these files."""

import json

import pytest

import hpcdl
from hpcdl.data.dataset import Dataset
from tests.support import ROOT


@pytest.mark.parametrize("name", ["images", "table", "recordings", "utterances"])
@pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests/fixtures").iterdir()), ids=lambda p: p.name
)
def test_a_stored_model_gives_its_stored_score_on_a_stored_dataset(folder, name):
    Dataset(folder / name).store.check(checksums=True)
    expected = json.loads((folder / "metrics.json").read_text())[name]
    metrics = hpcdl.load(folder / f"{name}.h5").evaluate(folder / name)
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-4)
