"""`elastic` under a real mpiexec, and `hpcdl run`."""

import json
import os
import re
import sys
import textwrap
from collections import Counter

import numpy as np
import pytest

import hpcdl as api
from hpcdl.mpi.launcher import mpiexec_command
from hpcdl.native.stored import load_model
from tests.support import ROOT, events, hpcdl, refusal, run, succeeded, summary
from tests.torch.models import HUGE

ROUTES = "async", "overlapped", "sync", "hierarchical", "outer", "rounds", "gradients", "tester"
PATH = {"PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def ranks(request, data, tmp_path_factory):
    """Gives what each rank saw of one of the runs in ranks.py."""
    if request.param == "cuda":
        request.getfixturevalue("real_gpu")
    folder = tmp_path_factory.mktemp("ranks")
    program = sys.executable, "-m", "tests.torch.ranks", folder, data, request.param
    succeeded(run([*mpiexec_command(4), *program], cwd=ROOT, timeout=200))

    def seen(name):
        return [json.loads((folder / f"{name}.{rank}.json").read_text()) for rank in range(4)]

    seen.folder = folder
    return seen


def samples(facts):
    return [index for each in facts for index in each["seen"]]


@pytest.mark.parametrize("route", ROUTES)
def test_each_sample_counts_once_and_every_rank_ends_with_the_centre(ranks, route):
    server, *others = facts = ranks(route)
    assert Counter(samples(facts)) == dict.fromkeys(range(203), 6)
    assert (server["seen"], server["summary"]["samples"]) == ([], 6 * 203)
    main = next(rank for rank, each in enumerate(facts) if each["seen"])
    assert [each["is_main"] for each in facts] == [rank == main for rank in range(4)]
    for each in others:
        assert (each["state"], each["summary"]) == (server["state"], server["summary"])
    assert all(each["is_frozen"] for each in facts) and server["accuracy"] > 0.8
    last = events(ranks.folder / route, "evaluation")[-1]
    assert last["metrics"]["accuracy"] == pytest.approx(server["accuracy"], abs=0.01)
    calls, has_run, mask = server["buffers"]
    assert 0 < calls[0] - HUGE == calls[1] + 3 <= 126 and has_run and mask == "[0.0, -inf]"


def test_workers_draw_their_own_noise(ranks):
    assert len({each["noise"] for each in ranks("sync")[1:]}) == 3


@pytest.mark.parametrize("route", ROUTES)
def test_break_on_one_rank_ends_the_run_for_all(ranks, route):
    facts = ranks(f"break-{route}")
    result = facts[0]["summary"]
    assert (result["status"], result["stopped_early"], result["left_by"]) == ("finished", True, 2)
    assert result["samples"] == len(samples(facts)) < 99 * 203
    assert len({each["state"] for each in facts}) == 1


def test_a_finished_run_is_handed_to_every_rank(ranks):
    assert samples(ranks("again")) == []
    assert {each["state"] for each in ranks("again")} == {ranks("async")[0]["state"]}


def test_continue_commits_only_what_was_trained(ranks):
    result = ranks("continue")[0]["summary"]
    assert result["samples"] == len(samples(ranks("continue"))) == 609 - result["skipped_samples"]
    assert result["worker_samples"]["1"] == 0


@pytest.mark.parametrize(("route", "where"), [("async", "2"), ("rounds", "2"), ("gradients", "")])
def test_nan_is_named_on_every_rank_and_kept_out(ranks, route, where):
    errors = [each["error"] for each in ranks(f"nan-{route}")]
    assert all(f"1 a weight became NaN or infinite on rank {where}" in each for each in errors)
    assert np.isfinite(load_model(ranks.folder / f"nan-{route}/last.h5").state).all()


def test_an_error_on_one_worker_frees_the_others_from_their_average(ranks):
    assert {each["error"] for each in ranks("refusal")} == {"2 rank 3: the loop gives up"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("other-data", "rank 3 .*dataset.0..0. has other values"),
        ("other-length", "rank 2 .*length is 204, against 203"),
        ("other-model", r"rank 1 .*model's new is \[2\], against missing"),
        ("other-frozen", "rank 2 .*frozen frozen.weight has other values"),
    ],
)
def test_ranks_that_built_something_else_are_refused(ranks, name, words):
    assert all(re.match(f"2 {words}", each["error"]) for each in ranks(name))
    assert not (ranks.folder / name).exists()


def test_optimisers_resume_and_the_run_says_how(ranks):
    assert all(each["error"].startswith("75 ") for each in ranks("stopped") + ranks("same"))
    first, second, third = (
        [each.get("adam_steps") for each in ranks(name)[1:]]
        for name in ("stopped", "same", "fewer")
    )
    assert first == [0, 0, 0] and min(second) > 0
    assert third[0] > second[0] and third[1] > second[1] and third[2] is None
    log = (ranks.folder / "large/train.log").read_text()
    assert "Each worker's optimiser state is restored" in log
    assert "state of 3 worker(s) was saved, and there are now 2" in log
    assert len({each["state"] for each in ranks("fewer")}) == 1


def test_a_registered_model_scores_as_it_did_on_the_ranks(ranks, data):
    result = summary(ranks.folder / "registered")
    assert result["samples"] == 8 * 1001 and result["test"]["accuracy"] > 0.9
    loss = api.load(ranks.folder / "registered").evaluate(data / "test")["loss"]
    assert loss == pytest.approx(result["test"]["loss"], rel=1e-3)


def script(folder, body):
    head = """
        import os, pathlib, sys, time
        from hpcdl.mpi.launcher import current_launch
        from tests.torch.models import fit, small
        rank = current_launch().rank
    """
    (folder / "train.py").write_text(textwrap.dedent(head) + textwrap.dedent(body))


@pytest.mark.slow
def test_run_restarts_a_killed_job_and_gives_the_scripts_own_status(tmp_path):
    body = """
        def before(count):
            time.sleep(0.01)
            has_saved = count > 20 and [*pathlib.Path("out").glob("optimizers/*.h5")]
            if has_saved and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(int(pathlib.Path("server").read_text()), 9)
        if rank == 0:
            pathlib.Path("server").write_text(str(os.getpid()))
        run, _ = fit(*small(), "out", before=before, num_workers=1)
        if run.is_main:
            print("got", sys.argv[1:], run.summary["samples"])
            raise ValueError("after the run")
    """
    script(tmp_path, body)
    flags = "-n2", "--set=checkpoint.every_seconds=0.05", "--set=easgd.tau=2"
    result = hpcdl("run", *flags, "train.py", "-n", "--set", cwd=tmp_path, env=PATH)
    assert "got ['-n', '--set'] 609" in result.stdout
    assert (result.returncode, result.stderr.count("Restart ")) == (1, 1), result.stderr
    assert "ValueError: after the run" in result.stderr
    assert events(tmp_path / "out", "start")[1]["from_epoch"] > 0


def test_an_exception_in_the_loop_shows_its_traceback_and_ends_the_job(tmp_path):
    script(tmp_path, 'fit(*small(), "out", before=lambda count: count == 5 and 1 / 0)')
    result = hpcdl("run", "-n2", "train.py", cwd=tmp_path, env=PATH)
    assert (result.returncode, result.stderr.count("Traceback")) == (1, 1), result.stderr
    assert 'train.py", line 6' in result.stderr and "Restart" not in result.stderr


def test_an_error_on_one_rank_before_the_run_ends_the_job(tmp_path):
    body = """
        import hpcdl
        if rank:
            hpcdl.load("gone")
        from mpi4py import MPI  # which waits for the other rank, as `elastic` would
        MPI.COMM_WORLD.Barrier()
    """
    script(tmp_path, body)
    result = hpcdl("run", "-n2", "train.py", cwd=tmp_path, env=PATH)
    assert "gone does not exist" in refusal(result)


@pytest.mark.parametrize("text", ["print(1)", "import hpcdl"])
def test_a_script_that_never_joins_a_run_fails(tmp_path, text):
    (tmp_path / "train.py").write_text(text)
    assert "without joining a run" in refusal(hpcdl("run", "-n3", "train.py", cwd=tmp_path))


def test_a_script_that_cannot_start_is_refused_at_once(tmp_path):
    (tmp_path / "bad.py").write_text("def broken(:")
    assert "not a Python script" in refusal(hpcdl("run", "-n3", "bad.py", cwd=tmp_path))
    submit = "submit", "--time=5", "--dry-run", "--script"
    assert "cannot read gone.py" in refusal(hpcdl(*submit, "gone.py", cwd=tmp_path))
