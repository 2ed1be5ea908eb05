"""Training under a real mpiexec."""

import os
import re
import time

import numpy as np
import pytest

import hpcdl as api
from hpcdl.data.dataset import Dataset
from hpcdl.launch.cores import thread_count
from hpcdl.mpi.launcher import srun_plugin
from hpcdl.native.stored import architecture_of, load_model
from tests.cli.in_process import in_process
from tests.support import (
    ROOT,
    events,
    hpcdl,
    python,
    refusal,
    run,
    succeeded,
    summary,
    train,
    user_environment,
    write_dataset,
)

pytestmark = pytest.mark.mpi
SYNC, HIERARCHICAL = "easgd.mode=sync", "easgd.mode=hierarchical"
# Makes MPI carry the pushes, as it does between hosts.
NO_MAILBOXES = """
        import os
        del os.memfd_create
"""


def on_batch(body):
    """Code that runs `body` on each rank after it gets a `batch`, its `count`-th."""
    return f"""
        import itertools, os, time
        import numpy as np
        from hpcdl.data.batchers import SampleBatcher
        plain, counter = SampleBatcher.batch, itertools.count(1)
        def scripted(self, epoch, index):
            batch, count = plain(self, epoch, index), next(counter)
            {body}
            return batch
        SampleBatcher.batch = scripted
    """


@pytest.mark.parametrize(
    ("ranks", "settings", "workers"),
    [
        (2, [], 1),
        (6, [SYNC, "easgd.base=2", "easgd.tau=1"], 5),
        (4, ["validation.tester=true", "validation.every=5"], 2),
        (4, ["validation.tester=true", SYNC], 2),
        (5, ["validation.tester=true", HIERARCHICAL], 2),
    ],
)
@pytest.mark.any_mpi
def test_every_mode_learns_and_saves_the_model_that_it_scored(
    data, tmp_path, ranks, settings, workers
):
    printed = succeeded(train(data, tmp_path, *settings, ranks=ranks, splits=["valid", "test"]))
    check_learnt_and_saved(data, tmp_path, printed, workers)


def check_learnt_and_saved(data, out, printed, workers):
    result = summary(out)
    assert (result["status"], result["device"]) == ("finished", "cpu")
    assert (result["workers"], result["samples"]) == (workers, 3003)
    assert result["test"]["accuracy"] > 0.9
    assert printed.count("0 connected, size 17, batchnorm, relu") == 1
    assert len(events(out, "evaluation")) > 2

    # 2311 divides by nothing here, and the saved centre is what was scored.
    assert result["valid"]["samples"] == np.sum(result["valid"]["confusion"]) == 2311
    for split in "valid", "test":
        assert api.load(out).evaluate(data / split) == result[split]


@pytest.mark.slow
def test_synchronous_rounds_do_not_depend_on_the_trees_shape(data, tmp_path):
    for base, nodes in (2, 2), (8, 1):
        env = {"MPIR_CVAR_NUM_CLIQUES": str(nodes)}
        succeeded(train(data, tmp_path / f"{base}", SYNC, f"easgd.base={base}", ranks=5, env=env))
    deep, flat = (load_model(tmp_path / f"{base}/final.h5").state for base in (2, 8))
    np.testing.assert_allclose(deep, flat, atol=1e-4)


def test_n_starts_mpiexec(data, tmp_path):
    splits = "--data", data / "train", "--valid", data / "valid", "--test", data / "test"
    printed = succeeded(hpcdl("train", data / "small.toml", *splits, "--out", tmp_path, "-n3"))
    check_learnt_and_saved(data, tmp_path, printed, workers=2)


def test_the_job_script_for_mpirun_trains(data, tmp_path):
    (tmp_path / "hosts").write_text("localhost\n")
    arguments = tmp_path / "my $run", data / "small.toml", "--data", data / "train"
    succeeded(
        run(
            ["bash", ROOT / "jobs/mpirun.sh", tmp_path / "hosts", 2, *arguments],
            env=user_environment(),
        )
    )
    assert summary(tmp_path / "my $run")["workers"] == 2


@pytest.fixture(scope="module")
def two_runs(data, tmp_path_factory):
    """One job's runs of a model that starts with batchnorm, in two modes, and what it printed."""
    code = """
        import sys, hpcdl
        data, out = sys.argv[1:]
        for mode in "async", "sync":
            config = {
                "layers": [{"type": "batchnorm"}, {"type": "connected"}],
                "data": {"normalise": "none"},
                "train": {"epochs": 30, "device": "cpu"},
                "easgd": {"mode": mode},
            }
            if result := hpcdl.train(config, f"{data}/train", f"{out}/{mode}", quiet=True):
                print(result["workers"])
    """
    folder = tmp_path_factory.mktemp("two_runs")
    return folder, succeeded(python(code, data, folder, ranks=3))


def test_python_can_train_twice_under_one_mpiexec(two_runs):
    assert two_runs[1] == "2\n2\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "words", "ranks"),
    [
        ("--set=train.epoch=2", "Did you mean train.epochs?", 2),
        ("--test=nowhere", "nowhere does not exist", 2),
        ("--set=oops", "KEY=VALUE", 4),
        ("--out=/proc/run", "cannot write /proc/run", 3),
    ],
)
def test_bad_input_gets_one_message_on_any_number_of_ranks(data, tmp_path, argument, words, ranks):
    usual = data / "small.toml", "--data", data / "train"
    usual += () if argument.startswith("--out") else ("--out", tmp_path / "run")
    assert words in refusal(in_process("train", *usual, argument))
    assert words in refusal(hpcdl("train", *usual, argument, ranks=ranks))
    assert not (tmp_path / "run").exists()


def test_data_that_one_node_cannot_see_is_refused_before_the_start(data, tmp_path):
    before = """
        from hpcdl.data import manifest
        if rank == 2: manifest.MANIFEST = "elsewhere.json"
    """
    assert "rank 2 on " in refusal(train(data, tmp_path / "run", ranks=3, before=before))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("mode", ["async", pytest.param("sync", marks=pytest.mark.slow)])
def test_an_exception_ends_the_job_though_a_prefetch_thread_lives(data, tmp_path, mode):
    fault = "self._reader.submit(time.sleep, 600); open(os.environ['MARK'], 'w'); 1 / 0"
    before = on_batch(f"if rank == 2 and count == 3: {fault}")
    settings, mark = ["train.epochs=100000", f"easgd.mode={mode}"], tmp_path / "mark"
    result = train(
        data, tmp_path / "run", *settings, ranks=3, before=before, env={"MARK": str(mark)}
    )
    assert time.time() - mark.stat().st_mtime < 10
    assert result.returncode == 1
    assert f"rank 2 on {os.uname().nodename} crashed.\nTraceback" in result.stderr
    assert "ZeroDivisionError" in summary(tmp_path / "run")["error"]


@pytest.mark.slow
def test_an_exception_in_the_server_ends_the_job(data, tmp_path):
    before = "from hpcdl.engine.protocol.ledger import Ledger; Ledger.commit = None"
    result = train(data, tmp_path, ranks=2, before=before)
    assert (result.returncode, summary(tmp_path)["status"]) == (1, "failed")
    assert re.search(r"rank 0 on \S+ crashed.\nTraceback", result.stderr)


def test_every_sample_counts_once_with_uneven_shards_and_a_slow_worker(data, tmp_path):
    x = np.arange(1001, dtype=np.float32)[:, None]
    write_dataset(tmp_path / "train", x, np.arange(1001) % 2, shard_bytes=8 * 490)
    (tmp_path / "small.toml").write_text((data / "small.toml").read_text())
    # Rank 2 sits on its first lease until rank 1 has trained on everything else.
    watch = f"""
        def record(epoch, batch):
            with open(f"{tmp_path}/seen{{rank}}", "a") as file:
                file.writelines(f"{{epoch}} {{value}}\\n" for value in batch.x.gathered()[:, 0])
            while rank == 2 and len(open("{tmp_path}/seen1").readlines()) < 3003 - 4 * 32:
                time.sleep(0.01)
    """
    (tmp_path / "seen1").touch()
    before = on_batch("record(epoch, batch)") + watch
    succeeded(train(tmp_path, tmp_path / "run", "data.normalise=none", ranks=3, before=before))

    seen = [(tmp_path / f"seen{rank}").read_text().splitlines() for rank in (1, 2)]
    assert sorted(seen[0] + seen[1]) == sorted(f"{e} {v}.0" for e in range(3) for v in range(1001))
    assert summary(tmp_path / "run")["worker_samples"] == {"1": 3003 - 128, "2": 128}


@pytest.mark.parametrize(
    ("size", "own_rank"),
    [("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"), ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")],
)
def test_a_launcher_that_does_not_match_the_library_is_refused(data, tmp_path, size, own_rank):
    # A real mpiexec, whose ranks lose their way back to it, as under another MPI's launcher.
    before = f"""
        import os
        for name in [name for name in os.environ if name.startswith(("PMI", "OMPI_COMM"))]:
            del os.environ[name]
        os.environ.update({size}="2", {own_rank}=str(rank))
    """
    message = refusal(train(data, tmp_path / "run", ranks=2, before=before))
    assert "started 2 processes" in message
    assert f"srun --mpi={srun_plugin()}" in message
    assert not (tmp_path / "run").exists()


def test_a_batch_script_without_srun_is_one_process(data, tmp_path):
    succeeded(train(data, tmp_path, env={"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}))
    assert summary(tmp_path)["workers"] == 1


@pytest.mark.parametrize("mode", ["async", pytest.param("sync", marks=pytest.mark.slow)])
def test_a_waiting_rank_hardly_uses_its_core(data, tmp_path, mode):
    # Rank 1 stalls, and meanwhile reads the clocks of the server, a worker and the tester.
    watch = f"""
        from pathlib import Path
        Path("{tmp_path}", f"pid{{rank}}").write_text(str(os.getpid()))
        def busy(other):
            pid = Path("{tmp_path}", f"pid{{other}}").read_text()
            fields = Path(f"/proc/{{pid}}/stat").read_text().rpartition(")")[2].split()
            return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        def watch():
            time.sleep(1.5)
            start = np.array([busy(other) for other in (0, 2, 3)])
            time.sleep(2)
            np.save("{tmp_path}/shares", ([busy(other) for other in (0, 2, 3)] - start) / 2)
    """
    before = on_batch("if rank == 1 and count == 1: watch()") + watch
    settings = "train.epochs=1", "validation.tester=true", f"easgd.mode={mode}"
    succeeded(train(data, tmp_path / "run", *settings, splits=["test"], ranks=4, before=before))
    assert np.load(tmp_path / "shares.npy").max() < 0.05


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_batchnorm_statistics_reach_the_centre(data, two_runs, mode):
    model = load_model(two_runs[0] / mode / "final.h5")
    with Dataset(data / "train") as dataset:
        x = dataset.inputs(np.arange(len(dataset)))
    for name, expected in ("mean", x.mean(axis=0)), ("var", x.var(axis=0)):
        actual = architecture_of(model.spec).layout.view(model.state, f"0.norm.running_{name}")
        np.testing.assert_allclose(actual, expected, rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "mode"), [(None, "async"), (3, "async"), (3, "sync")])
def test_nan_on_one_worker_is_named_and_kept_out_of_the_centre(data, tmp_path, ranks, mode):
    before = on_batch("if rank != 1 and count == 6: batch.x.mean[:] = np.nan")
    settings = "train.epochs=1000", f"easgd.mode={mode}"
    message = refusal(train(data, tmp_path, *settings, ranks=ranks, before=before), status=1)
    step = {"sync": "14", "async": r"\d+"}[mode] if ranks else "6"
    assert re.search(rf"loss became NaN .* rank {2 if ranks else 1} at step {step},", message)
    assert "lower optimizer.lr" in message
    assert summary(tmp_path)["status"] == "failed"
    assert np.isfinite(load_model(tmp_path / "last.h5").state).all()
    assert "no best model: its status is failed" in refusal(
        in_process("evaluate", tmp_path, data / "test")
    )


def test_threads_follow_the_cores_that_a_rank_has(monkeypatch):
    monkeypatch.setattr("hpcdl.launch.cores.cpu_quota", lambda: None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    node = list(range(12))
    assert thread_count(node, [node]) == 12
    assert thread_count(node, [node] * 3) == 4
    assert thread_count(node[:8], [node[:8], node[8:]]) == 8
    assert thread_count(node[:6], [node[:6], node[:6], node[6:]]) == 3
    assert thread_count(node[:2], [node[:2]] * 5) == 1
    monkeypatch.setattr("hpcdl.launch.cores.cpu_quota", lambda: 4.0)
    assert thread_count(node, [node] * 2) == 2
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert thread_count(node, [node]) == 1
