"""Checkpoints, stopping and resuming, with real processes and signals."""

import fcntl
import re
import shutil
import sys
import time

import numpy as np
import pytest
import tomli_w

import hpcdl as api
from hpcdl.checkpoint.optimizers import read_optimizer
from hpcdl.mpi.launcher import mpi_vendor
from hpcdl.native.stored import architecture_of, load_model
from tests.launch.test_launch import on_batch
from tests.native.test_network import SIGNAL_LAYERS
from tests.support import (
    FULL_DISK,
    blobs,
    events,
    hpcdl,
    refusal,
    succeeded,
    summary,
    train,
    write_dataset,
)

pytestmark = pytest.mark.mpi
ALWAYS = "checkpoint.every_seconds=1e-9"


def signal_at(function, name="SIGUSR1", call=1):
    """Code by which rank 0 gets a signal just before its so-manyth call of a function."""
    module, _, attribute = function.partition(":")
    return f"""
        import itertools, os, signal, {module}
        def scripted(*arguments, plain={module}.{attribute}, calls=itertools.count(1)):
            if rank == 0 and next(calls) == {call}:
                os.kill(os.getpid(), signal.{name})
            return plain(*arguments)
        {module}.{attribute} = scripted
    """


def at_commit(call, name="SIGUSR1"):
    return signal_at("hpcdl.engine.protocol.ledger:Ledger.commit", name, call)


def interrupted(result, run):
    assert result.returncode == 75, result.stdout + result.stderr
    assert result.stderr.count("--resume") == 1
    assert summary(run)["status"] == "interrupted"
    return summary(run)


def finished(result, run, samples=3003):
    printed = succeeded(result)
    assert (summary(run)["status"], summary(run)["samples"]) == ("finished", samples)
    return printed


@pytest.mark.any_mpi
def test_through_4_2_and_7_workers_every_batch_counts_once(data, tmp_path):
    run, log = tmp_path / "run", tmp_path / "batches"
    record = on_batch(f"open('{log}', 'a').write(f'{{epoch}},{{index}} ')")
    options = {"splits": ["valid", "test"], "resume": True}
    for ranks, mode in (5, "async"), (3, "sync"):
        before = record + at_commit(5)
        interrupted(
            train(data, run, f"easgd.mode={mode}", ranks=ranks, before=before, **options), run
        )
    assert "Resuming from" in finished(train(data, run, ranks=8, before=record, **options), run)
    assert sorted(log.read_text().split()) == sorted(f"{e},{b}" for e, b in np.ndindex(3, 32))
    assert summary(run)["test"]["accuracy"] > 0.9
    assert len(list((run / "checkpoints").iterdir())) == 2


@pytest.mark.slow
@pytest.mark.parametrize("commit", [3, 8, 24], ids=["mid-epoch", "epoch's end", "run's end"])
def test_one_process_resumes_bit_for_bit(data, tmp_path, commit):
    settings, options = ["optimizer.name=adamw", "optimizer.lr=0.01"], {"splits": ["valid"]}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    succeeded(train(data, whole, *settings, **options))
    stopped = interrupted(train(data, parts, *settings, before=at_commit(commit), **options), parts)
    assert stopped["epochs"] >= commit / 8
    finished(train(data, parts, *settings, resume=True, **options), parts)
    for name in "final.h5", "best.h5":
        assert np.array_equal(load_model(whole / name).state, load_model(parts / name).state)
    scores = [[each["metrics"] for each in events(run, "evaluation")] for run in (whole, parts)]
    assert scores[0] == scores[1]


@pytest.mark.any_mpi
def test_workers_resume_their_optimisers_or_say_why_not(data, tmp_path):
    def steps():
        files = sorted(tmp_path.glob("optimizers/*"))
        return {each.name: read_optimizer(each)["counters"][0] for each in files}

    settings, options = ("optimizer.name=adamw", "easgd.mode=sync"), {"ranks": 3, "resume": True}
    interrupted(train(data, tmp_path, *settings, before=at_commit(4), **options), tmp_path)
    first = steps()
    (tmp_path / "optimizers/1-of-2.h5").write_bytes(b"damaged")
    result = train(data, tmp_path, *settings, before=at_commit(2), **options)
    assert re.search("rank 2 starts afresh: .*1-of-2.h5 is damaged", result.stdout)
    assert steps()["0-of-2.h5"] == first["0-of-2.h5"] + steps()["1-of-2.h5"] > 8


@pytest.mark.any_mpi
def test_recurrent_state_and_dropout_resume_bit_for_bit_after_a_kill(tmp_path, random):
    with api.ShardWriter(tmp_path / "train") as writer:
        for length in 150, 77:
            writer.append_recording(
                random.normal(size=(length, 7, 2)), random.integers(3, size=length)
            )
    (tmp_path / "small.toml").write_text(tomli_w.dumps({"layers": SIGNAL_LAYERS}))
    settings = "train.device=cpu", "batch.size=2", "batch.length=4", "easgd.tau=3", ALWAYS
    succeeded(train(tmp_path, tmp_path / "whole", *settings))
    before = """
        from hpcdl.checkpoint.saver import Saver
        Saver.is_due = lambda self: True  # each then waits for the one before
    """
    killed = train(tmp_path, tmp_path / "parts", *settings, before=before + at_commit(9, "SIGKILL"))
    assert killed.returncode == -9
    printed = finished(
        train(tmp_path, tmp_path / "parts", *settings, resume=True), tmp_path / "parts", 5 * 227
    )
    assert "Resuming from" in printed
    assert np.array_equal(
        *(load_model(tmp_path / n / "final.h5").state for n in ("whole", "parts"))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "before",
    [
        signal_at("hpcdl.training.setup:load_config"),
        signal_at("hpcdl.engine.protocol.scoring:Scoring.commit"),
        signal_at("hpcdl.checkpoint.saver:save_checkpoint"),
        at_commit(3, "SIGTERM"),
        at_commit(3, "SIGINT"),
    ],
    ids=["start-up", "evaluation", "checkpoint", "SIGTERM", "SIGINT"],
)
def test_a_signal_at_any_time_checkpoints_and_exits_75(data, tmp_path, before):
    options = {"splits": ["valid"], "ranks": 3, "resume": True}
    interrupted(
        train(data, tmp_path, "train.epochs=20", ALWAYS, before=before, **options), tmp_path
    )
    finished(train(data, tmp_path, "train.epochs=20", **options), tmp_path, 20_020)


def test_a_signal_to_the_launcher_reaches_the_server(data, tmp_path):
    launcher = "os.getppid()"
    if mpi_vendor() == "MPICH":  # which has a proxy in between
        launcher = "int(open(f'/proc/{os.getppid()}/stat').read().rpartition(')')[2].split()[1])"
    before = on_batch(f"if rank == 1 and count == 9: os.kill({launcher}, 10)")
    result = train(data, tmp_path, "train.epochs=1000000", ranks=3, before=before)
    assert "SIGUSR1" in interrupted(result, tmp_path)["error"]


@pytest.mark.parametrize(
    ("setting", "slurm", "words"),
    [("checkpoint.deadline_seconds=0.01", False, "deadline"), ("train.seed=0", True, "Slurm job")],
)
def test_a_deadline_stops_the_run(data, tmp_path, setting, slurm, words):
    env = {"SLURM_JOB_ID": "1", "SLURM_JOB_END_TIME": str(int(time.time()) + 2)} if slurm else {}
    result = train(data, tmp_path, "train.epochs=1000000", setting, env=env)
    assert words in interrupted(result, tmp_path)["error"]


def test_a_checkpoint_is_written_on_demand(data, tmp_path):
    ask = f"os.system('{sys.executable} -m hpcdl checkpoint {tmp_path}'); time.sleep(1)"
    printed = succeeded(train(data, tmp_path, before=on_batch(f"if count == 9: {ask}")))
    assert printed.count("checkpoint at epoch") - printed.count("checkpoint at epoch 3.00") == 1
    assert "not the folder of a run that is training" in refusal(hpcdl("checkpoint", tmp_path))


@pytest.fixture(scope="module")
def stopped_once(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("stopped") / "run"
    interrupted(train(data, run, before=at_commit(5)), run)
    return run


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A run that has two checkpoints."""
    return shutil.copytree(stopped_once, tmp_path / "run")


@pytest.mark.slow
def test_sigkill_during_a_checkpoint_leaves_the_one_before(data, stopped):
    before = signal_at("hpcdl.files:flush_to_disk", "SIGKILL", call=2)  # the first is the config
    assert (
        train(data, stopped, ALWAYS, "train.epochs=3", resume=True, before=before).returncode == -9
    )
    assert list(stopped.rglob("*.partial"))
    assert "000002.h5, at epoch" in finished(train(data, stopped, resume=True), stopped)
    assert not list(stopped.rglob("*.partial"))


@pytest.mark.slow
def test_a_full_disk_during_a_checkpoint_leaves_the_one_before(data, stopped):
    result = train(data, stopped, resume=True, before=FULL_DISK + at_commit(2))
    assert "The checkpoint before it still holds" in result.stdout
    # The third was tried as the signal came, and this one once the leases were in.
    assert re.search(r"cannot write .*000004\.h5: File too large", refusal(result, status=1))
    assert "000002.h5, at epoch" in finished(train(data, stopped, resume=True), stopped)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(data, stopped):
    older, newer = sorted((stopped / "checkpoints").iterdir())
    content, whole = bytearray(newer.read_bytes()), older.read_bytes()
    content[-99] ^= 1
    newer.write_bytes(content)
    older.write_bytes(whole[:-1])
    assert "every checkpoint is damaged" in refusal(train(data, stopped, resume=True))
    older.write_bytes(whole)
    assert "000002.h5 is damaged" in finished(train(data, stopped, resume=True), stopped)


@pytest.mark.any_mpi
def test_a_changed_model_or_dataset_is_refused_by_name(data, stopped, tmp_path):
    for setting, words in (
        ("layers.0.size=5", "layers.0.size is 5, but was 17"),
        ("batch.size=9", "batch.size is 9"),
    ):
        assert words in refusal(train(data, stopped, setting, resume=True))
    other = shutil.copytree(data, tmp_path / "moved")
    shutil.move(other / "train", other / "same")
    write_dataset(other / "train", *blobs(1001, seed=7))
    assert "--data is other data" in refusal(train(other, stopped, resume=True))
    shutil.rmtree(other / "train")
    shutil.move(other / "same", other / "train")
    finished(train(other, stopped, "optimizer.lr=0.01", "easgd.tau=7", resume=True), stopped)


@pytest.mark.slow
def test_a_folder_in_use_or_finished_is_refused(data, stopped):
    def contents():
        return {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}

    before = contents()
    assert "Continue it with --resume" in refusal(train(data, stopped))
    with (stopped / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "in use by another job" in refusal(train(data, stopped, resume=True, ranks=3))
    assert contents() == before
    finished(train(data, stopped, resume=True), stopped)
    before = contents()
    assert "holds a finished run" in refusal(train(data, stopped, resume=True))
    assert contents() == before


@pytest.mark.slow
def test_a_run_that_diverged_goes_on_at_a_lower_rate(data, tmp_path):
    refusal(
        train(data, tmp_path, before=on_batch("if count == 40: batch.x.mean[:] = np.nan")), status=1
    )
    assert "at epoch 1.12" in finished(
        train(data, tmp_path, "optimizer.lr=0.01", resume=True), tmp_path
    )


def test_fine_tuning_keeps_the_layers_that_fit(data, tmp_path):
    def tuned(name, dataset, **overrides):
        overrides |= {"optimizer.lr": 1e-30, "train.seed": 5}
        api.train(
            data / "small.toml",
            dataset,
            tmp_path / name,
            init_from=tmp_path / "a",
            overrides=overrides,
        )
        model = load_model(tmp_path / name / "final.h5")
        return [
            architecture_of(model.spec).layout.view(model.state, f"{i}.weight") for i in (0, 1)
        ], model

    api.train(data / "small.toml", data / "train", tmp_path / "a")
    source = load_model(tmp_path / "a/best.h5")
    weights = [
        architecture_of(source.spec).layout.view(source.state, f"{i}.weight") for i in (0, 1)
    ]
    same, model = tuned("b", data / "test")
    assert list(map(np.array_equal, same, weights)) == [True, True]
    assert np.array_equal(model.spec.input_scaling.mean, source.spec.input_scaling.mean)
    x, y = blobs(50)
    renamed = write_dataset(tmp_path / "renamed", x, y + 1)
    assert list(map(np.array_equal, tuned("c", renamed)[0], weights)) == [True, False]
    with pytest.raises(api.UserError, match="no layer that fits"):
        tuned("d", renamed, **{"layers.0.size": 4})


@pytest.mark.any_mpi
def test_a_run_with_no_gain_stops_early(data, tmp_path):
    settings = "train.epochs=500", "validation.patience=2"
    assert "stopped early" in succeeded(train(data, tmp_path, *settings, splits=["valid"], ranks=3))
    result = summary(tmp_path)
    assert (result["status"], result["stopped_early"]) == ("finished", True)
    assert result["epochs"] < 50
