"""A trial that fails ends alone, and a sweep keeps nothing of an earlier winner."""

import time

import pytest

import hpcdl
from hpcdl.engine import stalls
from hpcdl.mpi.launcher import hpcdl_command
from hpcdl.native.learner import NativeLearner
from hpcdl.study.trials import Trials
from tests import support
from tests.support import blobs, write_dataset

LINEAR = {
    "train": {"epochs": 2},
    "faults": {"silent_seconds": 1},
    "layers": [{"type": "connected"}],
}


@pytest.fixture
def sweep(tmp_path):
    data = write_dataset(tmp_path / "data", *blobs(200))
    tries = {"optimizer.lr": [1e-7, 0.1]}
    return lambda **options: hpcdl.sweep(
        LINEAR, data, tmp_path / "sweep", tries, prune=False, quiet=True, **options
    )


@pytest.mark.parametrize(
    ("fault", "error"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: time.sleep(30), "faults.silent_seconds")],
    ids=["raises", "sleeps"],
)
def test_a_trial_ends_alone_and_is_retried(sweep, tmp_path, monkeypatch, fault, error):
    faults, train = [fault], NativeLearner.train
    monkeypatch.setattr(stalls, "MIN_SILENT_SECONDS", 2)
    monkeypatch.setattr(
        NativeLearner, "train", lambda *given: faults.pop()() if faults else train(*given)
    )
    assert sweep()["best"]["number"] == 1
    first, second = Trials(tmp_path / "sweep").all()
    assert (first.state, second.state) == ("failed", "finished") and error in first.error
    sweep()
    assert Trials(tmp_path / "sweep").get(0).state == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "method"),
    [("gradients", "train"), ("rounds", "train"), ("async", "score"), ("async", "__init__")],
)
def test_a_trial_of_several_ranks_ends_alone_when_one_raises(data, tmp_path, mode, method):
    fault = f"""
        from hpcdl.native.learner import NativeLearner
        def faulty(*given, plain=NativeLearner.{method}, faults=[1]):
            return 1 / 0 if rank in faults and faults.pop() else plain(*given)
        NativeLearner.{method} = faulty
    """
    words = "sweep", data / "small.toml", "--data", data / "train", "--out", tmp_path / "sweep"
    options = "--try=train.seed=1,2", "--ranks-per-trial=3", f"--set=easgd.mode={mode}"
    support.succeeded(support.hpcdl(*words, *options, ranks=3, before=fault))
    assert [each.state for each in Trials(tmp_path / "sweep").all()] == ["failed", "finished"]


@pytest.mark.slow
def test_a_trial_of_several_ranks_that_always_sticks_is_left_out(data, tmp_path):
    (tmp_path / "plugin.py").write_text(
        """if True:
        import time
        from hpcdl.native.learner import NativeLearner
        def stick(self, job, *rest, plain=NativeLearner.__init__):
            plain(self, job, *rest)
            if job.config.train.seed == 1:
                self.train = lambda step: time.sleep(100)
        NativeLearner.__init__ = stick
        """
    )
    words = "sweep", data / "small.toml", "--data", data / "train", "--out", tmp_path / "sweep"
    options = "--try=train.seed=1,2", "--ranks-per-trial=2", "-n2", "--restarts=0"
    faults = "--plugin", tmp_path / "plugin.py", "--set=faults.silent_seconds=2"
    support.succeeded(support.run(hpcdl_command(*words, *options, *faults)))
    assert [each.state for each in Trials(tmp_path / "sweep").all()] == ["stuck", "finished"]


def test_a_new_winner_does_not_inherit_the_old_ones_predictions(sweep, tmp_path):
    derived = [tmp_path / "sweep" / name for name in ("predictions.csv", "scores.json")]
    sweep(trials=1, test=write_dataset(tmp_path / "test", *blobs(50, 1)))
    assert all(each.exists() for each in derived)
    assert sweep(trials=2)["best"]["number"] == 1
    assert not any(each.exists() for each in derived)
