"""The centre's optimiser, the integer wires and the recipes that use them, as users run them."""

import shutil

import h5py
import numpy as np
import pytest

import hpcdl as api
from hpcdl.easgd.elastic import Elastic
from hpcdl.easgd.outer import Outer
from hpcdl.native.stored import load_model
from hpcdl.recipes import recipe_path
from hpcdl.training.builder import check_server_memory
from hpcdl.training.request import Request
from hpcdl.training.setup import prepare
from tests.checkpoint.test_resume import at_commit, finished, interrupted
from tests.launch.test_launch import HIERARCHICAL, NO_MAILBOXES, SYNC
from tests.support import ROOT, events, hpcdl, succeeded, summary, train, write_dataset

V3 = ROOT / "tests/fixtures/v3"


def prepared(data, tmp_path, overrides, ranks=3):
    return prepare(
        Request(recipe_path("mlp-muon"), data / "train", tmp_path, None, None, overrides), ranks
    )


@pytest.mark.mpi
@pytest.mark.any_mpi
def test_a_run_goes_through_every_mode_and_wire_with_its_velocity_and_bytes(data, tmp_path):
    usual = "optimizer.name=muon", "optimizer.lr=0.02", "easgd.outer_momentum=0.5", "easgd.tau=2"
    options, sent = {"resume": True, "splits": ["test"], "ranks": 5}, [0]
    for settings in [SYNC, "easgd.base=2", "easgd.wire=int4"], [HIERARCHICAL, "easgd.wire=int8"]:
        result = train(data, tmp_path, *usual, *settings, before=at_commit(8), **options)
        sent.append(interrupted(result, tmp_path)["exchanged_bytes"])
        with h5py.File(max(tmp_path.glob("checkpoints/*"))) as file:
            assert np.abs(file["velocity/0.weight"]).max(axis=1).min() > 0  # of every unit
    before = summary(tmp_path)["exchanges"]
    result = train(data, tmp_path, *usual, "easgd.wire=int4", before=NO_MAILBOXES, **options)
    assert "outer rate 1 and momentum 0.5, in int4" in finished(result, tmp_path)
    assert summary(tmp_path)["test"]["accuracy"] > 0.9

    layout = load_model(tmp_path / "final.h5").layout
    payload = layout.parameter_size // 2 + 4 * (2 + layout.size - layout.parameter_size)
    broadcasts = 2 * 4 * (4 * layout.size)  # the first weights and the last, to four children
    pushes = summary(tmp_path)["exchanges"] - before
    assert summary(tmp_path)["exchanged_bytes"] == sent[-1] + broadcasts + 2 * pushes * payload
    assert sent[0] < sent[1] < sent[2]


@pytest.mark.mpi
@pytest.mark.any_mpi
def test_rounds_in_8_bits_down_a_deep_tree_end_near_those_in_float32(data, tmp_path):
    for wire in "float32", "int8":
        settings = SYNC, "easgd.base=2", f"easgd.wire={wire}", "easgd.tau=1"
        succeeded(train(data, tmp_path / wire, *settings, ranks=5))
    exact, narrow = (load_model(tmp_path / f"{w}/final.h5") for w in ("float32", "int8"))
    assert 0 < np.abs(narrow.state - exact.state)[: exact.layout.parameter_size].max() < 2e-3


@pytest.mark.mpi
def test_a_stored_checkpoint_of_version_3_resumes_to_its_stored_weights(tmp_path):
    run = shutil.copytree(V3 / "stopped-run", tmp_path / "run")
    (run / ".lock").touch()
    config, images = shutil.copy(run / "config.toml", tmp_path), ROOT / "tests/fixtures/v1/images"
    succeeded(hpcdl("train", config, "--data", images, "--out", run, "--resume", ranks=3))
    ours, stored = load_model(run / "final.h5"), load_model(V3 / "resumed.h5")
    np.testing.assert_allclose(ours.state, stored.state, atol=1e-3)


def test_resnet_learns_with_cutout_and_smoothed_labels(tmp_path, random):
    y = np.arange(96) % 2
    x = random.integers(99, size=(96, 8, 8, 3), dtype=np.uint8)
    x[np.arange(96), :, :, y] += 150
    images = write_dataset(tmp_path / "images", x, y)
    keys = {"train.device": "cpu", "train.epochs": 5, "batch.size": 24, "augment.cutout": 3}
    keys |= {"loss.label_smoothing": 0.4, "train.threads": 1, "data.allow_leaks": True}
    result = api.train("resnet", images, tmp_path / "run", test=images, overrides=keys, quiet=True)
    assert result["test"]["accuracy"] == 1
    entropy = -0.8 * np.log(0.8) - 0.2 * np.log(0.2)
    assert entropy <= events(tmp_path / "run", "progress")[-1]["loss"] < entropy + 0.1


def test_alpha_for_one_run_brings_the_elastic_back(data, tmp_path):
    config = {"layers": [{"type": "connected"}], "easgd": {"mode": "async", "outer_lr": 1}}
    plain, job = (
        prepare(Request(config, data / "train", tmp_path, None, None, keys), 3)
        for keys in ({}, {"easgd.alpha": 0.3})
    )
    assert isinstance(plain.scaled_settings().strategy, Outer)
    assert job.scaled_settings().strategy == Elastic(alpha=0.3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"easgd.alpha": 0.3, "easgd.outer_lr": 1}, "Remove one or the other"),
        ({"augment.cutout": 2}, "augment.cutout is for images"),
        ({"loss.label_smoothing": 0.1, "loss.name": "mse"}, "only for the loss"),
    ],
)
def test_settings_that_cannot_work_are_refused(data, tmp_path, overrides, message):
    with pytest.raises(api.UserError, match=message):
        prepared(data, tmp_path, overrides)


def test_a_server_with_no_room_for_its_copies_is_refused(data, tmp_path, monkeypatch):
    job = prepared(data, tmp_path, {"easgd.mode": "async", "easgd.wire": "int4"}, ranks=9)
    monkeypatch.setattr("hpcdl.training.builder.host_memory", lambda: 4 * 7 * job.layout.size)
    with pytest.raises(api.UserError, match="parameters of 8 ranks"):
        check_server_memory(job)
    check_server_memory(prepared(data, tmp_path, {"easgd.mode": "rounds", "easgd.wire": "int4"}, 9))


def test_submit_says_that_a_run_is_too_short_before_it_is_queued(data, tmp_path):
    arguments = "--data", data / "train", "--out=run", "--time=5", "--workers-per-node=4"
    before = "from hpcdl.cluster import submission\nsubmission.submit = lambda job: exit(9)"
    result = hpcdl(
        "submit",
        "mlp",
        *arguments,
        "--set=train.epochs=25",
        "--set=easgd.mode=async",
        cwd=tmp_path,
        before=before,
    )
    assert result.returncode == 9
    assert (
        "too short for 4 workers: each gets only about 50 steps. With more than 2," in result.stderr
    )
