"""A flipped bit in a stored file gives the same result, or one message that names the file."""

import numpy as np
import pytest

import hpcdl
from hpcdl.data.manifest import read_manifest
from hpcdl.monitor.records import read_summary
from hpcdl.native.stored import load_model
from hpcdl.study.folder import read_study
from hpcdl.study.scores import read_scores
from hpcdl.study.trials import Trials, read_sweep, read_winner
from tests.support import blobs, write_dataset

LINEAR = {"train": {"epochs": 1}, "layers": [{"type": "connected"}]}


def model_facts(folder):
    model = load_model(folder / "best.h5")
    return repr(model.spec), model.state.tobytes(), model.samples


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    data, test = (write_dataset(folder / e, *blobs(60, seed)) for seed, e in enumerate("ab"))
    hpcdl.crossval(LINEAR, data, folder / "study", folds=2, quiet=True)
    hpcdl.sweep(LINEAR, data, folder / "sweep", {"optimizer.lr": [0.1]}, test=test, quiet=True)
    return folder


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("a/manifest.json", read_manifest),
        ("sweep/best.h5", model_facts),
        ("sweep/sweep.json", read_sweep),
        ("sweep/winner.json", read_winner),
        ("sweep/trial-000.json", lambda folder: Trials(folder).all()),
        ("sweep/scores.json", read_scores),
        ("study/study.json", read_study),
        ("study/fold-0-seed-0/summary.json", lambda run: read_summary(run)["test"]),
    ],
)
def test_a_thousand_flipped_bits(stored, name, read):
    path, refusals = stored / name, 0
    whole, expected = path.read_bytes(), read(path.parent)
    for bit in np.random.default_rng(0).choice(8 * len(whole), 1000, replace=False).tolist():
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            assert read(path.parent) == expected, bit
        except hpcdl.UserError as error:
            assert path.name in str(error)
            refusals += 1
    path.write_bytes(whole)
    assert refusals > 500
