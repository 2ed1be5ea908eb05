"""Rounds and averaged gradients of a config's model, under a real mpiexec."""

import h5py
import numpy as np
import pytest

import hpcdl as api
from hpcdl.native.stored import load_model
from tests.checkpoint.test_resume import at_commit, finished, interrupted
from tests.support import events, succeeded, summary, train

GRADIENTS, ROUNDS = "easgd.mode=gradients", "easgd.mode=rounds"


def final(run):
    return load_model(run / "final.h5").state


@pytest.mark.mpi
@pytest.mark.any_mpi
def test_a_total_batch_gives_one_result_on_any_workers_and_across_resumes(data, tmp_path):
    settings = "easgd.mode=auto", "batch.total=120", "easgd.tau=2", "schedule.tuned_for=1"
    succeeded(train(data, tmp_path / "alone", *settings))
    run, options = tmp_path / "run", {"resume": True}
    interrupted(train(data, run, *settings, ranks=4, before=at_commit(2), **options), run)
    printed = finished(train(data, run, *settings, ranks=3, **options), run)
    assert "2 workers, gradients averaged at every step, since batch.total is set" in printed
    np.testing.assert_allclose(final(run), final(tmp_path / "alone"), atol=1e-5)
    with h5py.File(max(run.glob("checkpoints/*"))) as file:
        assert (file.attrs["mode"], file.attrs["wire"]) == ("gradients", "float32")


@pytest.mark.mpi
@pytest.mark.any_mpi
def test_three_workers_train_as_one_with_three_times_the_batch(data, tmp_path):
    # 1,001 samples leave two batches for each epoch's last step, one of them short.
    same = "layers.0.batchnorm=false", "schedule.kind=constant", "schedule.warmup=0"
    succeeded(train(data, tmp_path / "one", *same, "batch.size=96", splits=["valid"]))
    succeeded(train(data, tmp_path / "three", *same, GRADIENTS, ranks=4, splits=["valid"]))
    np.testing.assert_allclose(final(tmp_path / "three"), final(tmp_path / "one"), atol=1e-5)
    one, three = (events(tmp_path / name, "evaluation") for name in ("one", "three"))
    for ours, expected in zip(three, one, strict=True):
        assert ours["metrics"]["loss"] == pytest.approx(expected["metrics"]["loss"], rel=1e-4)


@pytest.mark.mpi
def test_rounds_across_nodes_repeat_and_count_the_bytes_of_every_link(data, tmp_path):
    helpers = "from hpcdl.engine.protocol import rounds\nrounds.LEAST_SHARED_FLOPS = 1"
    settings = ROUNDS, "easgd.wire=int4", "easgd.tau=2", "easgd.base=2", "train.repeatable=true"
    for name, before in ("server", ""), ("helpers", helpers):
        options = {"ranks": 5, "before": before, "env": {"MPIR_CVAR_NUM_CLIQUES": "2"}}
        succeeded(train(data, tmp_path / name, *settings, splits=["valid"], **options))
    np.testing.assert_array_equal(final(tmp_path / "server"), final(tmp_path / "helpers"))
    result, layout = summary(tmp_path / "helpers"), load_model(tmp_path / "server/final.h5").layout
    assert (result["mode"], result["samples"]) == ("rounds", 3003)
    assert result["valid"]["accuracy"] > 0.9
    payload = layout.parameter_size // 2 + 4 * (2 + layout.size - layout.parameter_size)
    first_weights = result["exchanged_bytes"] - result["exchanges"] * 4 * 2 * payload
    assert first_weights / (4 * layout.size) in (2, 3)  # for each of the server's children


@pytest.mark.mpi
@pytest.mark.any_mpi
def test_each_worker_follows_its_own_recordings_while_gradients_are_averaged(tmp_path, random):
    with api.ShardWriter(tmp_path / "nights") as writer:
        for _ in range(6):
            x = random.normal(size=(150, 2)).astype(np.float32)
            writer.append_recording(x, (np.roll(x[:, 0], 1) > 0).astype(int))
    config = {
        "layers": [{"type": "lstm", "size": 16}, {"type": "connected"}],
        "batch": {"size": 2, "length": 2},  # so that half the labels need a carried state
        "optimizer": {"name": "adam", "lr": 0.03},
        "train": {"epochs": 3, "device": "cpu"},
        "easgd": {"mode": "gradients"},
        "data": {"allow_leaks": True},
    }
    nights = tmp_path / "nights"
    result = api.train(config, nights, tmp_path / "run", test=nights, ranks=3, quiet=True)
    assert result["samples"] == 3 * 900 and result["test"]["accuracy"] > 0.9
    with pytest.raises(api.UserError, match=r"batch.total is not for recordings"):
        api.train(config, nights, tmp_path / "other", overrides={"batch.total": 4})


def test_a_total_with_no_divisor_near_the_batch_size_is_refused(data, tmp_path):
    keys = {"batch.total": 101, "easgd.mode": "auto"}
    with pytest.raises(api.UserError, match="Make it a multiple of 32"):
        api.train(data / "small.toml", data / "train", tmp_path, overrides=keys)
