"""Averaged gradients in a script, against real DDP."""

import sys
from collections import Counter

import pytest
import torch

from hpcdl.mpi.launcher import mpiexec_command
from tests.support import ROOT, run, succeeded
from tests.torch.like_ddp import LOOPS, Loop, under_hpcdl

pytestmark = [pytest.mark.mpi, pytest.mark.any_mpi]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("like-ddp")
    command = *mpiexec_command(4), sys.executable, "-m", "tests.torch.like_ddp", folder
    # MPICH then takes the ranks for two nodes, so that sums overlap with the backward pass, and
    # compressed ones have two levels. Under Open MPI they are on one node.
    succeeded(run(command, {"MPIR_CVAR_NUM_CLIQUES": "2"}, cwd=ROOT, timeout=200))
    return folder


def results(folder, name):
    return [torch.load(folder / f"{rank}.pt")[name] for rank in (1, 2, 3)]


def distance(ours, theirs):
    return max((ours[k] - theirs[k]).abs().max() for k in ours if "running" not in k)


@pytest.mark.parametrize("name", [*(each.__name__ for each in LOOPS), "total", "process group"])
def test_a_loop_gives_the_weights_of_ddp_from_each_sample_once_an_epoch(folder, name):
    workers = results(folder, name)
    assert distance(workers[0]["ours"], workers[0]["ddp"]) < 2e-6
    counts = Counter(index for each in workers for index in each["indices"])
    assert counts == dict.fromkeys(range(len(counts)), 2)
    summary = workers[0]["summary"]
    assert (summary["mode"], summary["samples"]) == ("gradients", counts.total())


def test_a_batch_that_one_worker_skips_is_left_out_of_the_average(folder):
    workers = results(folder, "skipping")
    assert distance(workers[0]["ours"], workers[0]["ddp"]) < 2e-6
    summary, trained = workers[0]["summary"], sum(len(each["indices"]) for each in workers)
    assert summary["samples"] == trained == 2 * 203 - summary["skipped_samples"] < 2 * 203


@pytest.mark.parametrize(("wire", "limit"), [("int8", 0.002), ("int4", 0.04)])
def test_compressed_gradients_stay_near_and_survive_an_overflow(folder, wire, limit):
    narrow, exact = results(folder, wire)[0], results(folder, "Scaled")[0]
    assert 1e-5 < distance(narrow["ours"], narrow["ddp"]) < limit
    assert narrow["summary"]["exchanged_bytes"] < exact["summary"]["exchanged_bytes"] / 2


def test_a_total_batch_gives_one_result_even_if_the_workers_change(folder, tmp_path):
    expected = results(folder, "total")[0]["ours"]
    for out, steps in (tmp_path, 14), (folder / "total-left", 9):
        seen, _ = under_hpcdl(loop := Loop(), out, {"batch.total": 32})
        assert len(seen) == steps and distance(loop.model.state_dict(), expected) < 2e-6
