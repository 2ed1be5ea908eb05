"""Workers that are groups of ranks, with DDP, FSDP2 or neither inside. PyTorch is the oracle."""

import os
import shutil
import sys

import pytest
import torch

import hpcdl.torch
from hpcdl.cluster.status import status_of
from hpcdl.mpi.launcher import hpcdl_command
from tests.support import ROOT, events, python, run, succeeded, summary
from tests.torch import counting, in_groups
from tests.torch.in_groups import SAMPLES, Net, samples, squared_error

pytestmark = pytest.mark.slow


class Scene:
    """What each rank has noted of each of its runs."""

    def __init__(self, folder, name, *launcher):
        succeeded(run([*launcher, in_groups.__file__, name, folder], timeout=280))
        self.folder = folder
        self.ranks = [torch.load(path) for path in sorted(folder.glob(f"{name}-?.pt"))]

    def __getitem__(self, name):
        return self.ranks[0][name][-1]

    def seen(self, name):
        runs = (each for rank in self.ranks for each in rank[name])
        return [number for each in runs for batch in each["seen"] for number in batch]


def in_groups_of(size, ranks):
    return hpcdl_command("run", f"-n{ranks}", f"--group-size={size}", "--restarts=0")


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return Scene(tmp_path_factory.mktemp("groups"), "two", *in_groups_of(2, 5))


def assert_same(one, other, tolerance=1e-5):
    torch.testing.assert_close(one, other, rtol=0, atol=tolerance)


def loss_of(weights, norm=False):
    (model := Net(norm)).load_state_dict(weights)
    return squared_error(model.eval(), samples(75)[:])["loss"].item()


@pytest.mark.parametrize("how", ["ddp", "fsdp", "plain"])
def test_two_groups_of_two_give_the_weights_of_ddp_on_four_ranks(two, how):
    assert_same(two[f"even-{how}"]["weights"], two["even-pytorch"]["weights"])
    assert sorted(two.seen(f"even-{how}")) == sorted([*range(192)] * 2)
    assert (two[f"even-{how}"]["workers"], two[f"even-{how}"]["samples"]) == (2, 384)


@pytest.mark.parametrize("how", ["ddp", "fsdp", "plain"])
def test_ranks_with_unequal_shares_give_the_result_of_one_process(two, how, tmp_path):
    alone = in_groups.train(tmp_path, "plain", {"batch.total": 27})
    assert_same(two[f"total-{how}"]["weights"], alone["weights"])


def test_every_rank_ends_with_the_stored_model_and_one_is_main(two):
    for name in two.ranks[0].keys() - {"even-pytorch"}:
        stored = hpcdl.torch.load(two.folder / name, "final")
        for rank in two.ranks:
            assert_same(rank[name][-1]["weights"], stored, tolerance=0)
        assert [rank[name][-1]["is_main"] for rank in two.ranks] == [True, False, False, False]


@pytest.mark.parametrize(
    "name", ["rounds-ddp", "rounds-fsdp", "sync-fsdp", "async-ddp", "async-fsdp", "int4", "outer"]
)
def test_every_strategy_learns_from_each_sample_once_and_scores_its_best_model(two, name):
    assert two[name]["samples"] == 4 * SAMPLES and {*two.seen(name)} == {*range(SAMPLES)}
    best = loss_of(hpcdl.torch.load(two.folder / name), norm=name == "int4")
    assert two[name]["valid"]["loss"] == pytest.approx(best, rel=1e-5)
    assert best < 0.5 * samples(75)[:][1].var()


def test_rounds_do_not_depend_on_how_a_group_shards(two):
    assert_same(two["rounds-ddp"]["weights"], two["rounds-fsdp"]["weights"], 1e-4)
    assert two["int4"]["exchanged_bytes"] > 0 and two["int4"]["wire"] == "int4"


def test_rounds_between_groups_are_those_between_plain_workers(two):
    program = "import sys, torch; from tests.torch.in_groups import *; "
    program += "train(sys.argv[1], 'plain', {'easgd.mode': 'rounds', 'easgd.tau': 2})"
    succeeded(python(program, two.folder / "ungrouped", ranks=3, cwd=ROOT))
    plain = hpcdl.torch.load(two.folder / "ungrouped", "final")
    assert_same(two["whole-rounds"]["weights"], plain, 1e-4)


@pytest.mark.parametrize("name", ["loader", "stream", "batches"])
def test_every_kind_of_data_is_split_among_a_groups_ranks(two, name):
    seen = two.seen(name)
    assert two[name]["samples"] == 2 * SAMPLES and {*seen} == {*range(SAMPLES)}
    assert len(seen) < 2.15 * SAMPLES  # a rank with no part of an epoch's last step repeats some


def test_frozen_weights_are_stored_once(two):
    torch.manual_seed(0)
    assert_same(two["frozen"]["weights"]["first.weight"], Net().first.weight.detach(), 0)
    assert (two.folder / "frozen/frozen.h5").exists()
    assert not any(
        b"model.first" in e.read_bytes() for e in two.folder.glob("frozen/*/*/.metadata")
    )


@pytest.mark.parametrize("mode", ["rounds", "gradients"])
def test_a_resumed_run_equals_an_uninterrupted_one(two, mode):
    assert [each["from_step"] for each in events(two.folder / f"resumed-{mode}", "start")] == [0, 4]
    assert_same(two[f"resumed-{mode}"]["weights"], two[f"whole-{mode}"]["weights"], 0)


@pytest.mark.parametrize("copy", ["three", "one"])
def test_two_groups_of_two_are_resumed_by_a_group_of_three_or_one_process(two, copy, tmp_path):
    names = f"fsdp-{copy}", f"ddp-{copy}"
    for name in names:
        shutil.copytree(two.folder / name, tmp_path / name)
    later = Scene(tmp_path, copy, *(in_groups_of(3, 4) if copy == "three" else [sys.executable]))
    for name in names:
        assert_same(later[name]["weights"], two["total-ddp"]["weights"])
        assert sorted(two.seen(name) + later.seen(name)) == sorted([*range(SAMPLES)] * 2)
        assert later[name]["valid"]["loss"] == pytest.approx(
            loss_of(hpcdl.torch.load(tmp_path / name)), rel=1e-5
        )


def test_status_has_a_row_for_each_group_and_old_shards_are_removed(two):
    assert [each["rank"] for each in status_of(two.folder / "int4")["workers"]] == [1, 3]
    bests = [each for each in events(two.folder / "int4", "evaluation") if each["best"]]
    assert len([*two.folder.glob("int4/shards/model-*")]) <= 2 < len(bests)


def collectives_on(folder, ranks):
    (folder := folder / str(ranks)).mkdir()
    return Scene(folder, "collectives", *in_groups_of(ranks, ranks + (ranks > 1)))["run"]


def test_a_loop_for_torchrun_gathers_within_its_group(tmp_path):
    assert_same(*(collectives_on(tmp_path, ranks)["weights"] for ranks in (2, 1)), 1e-4)


def test_a_group_with_a_card_for_each_rank_uses_nccl(real_gpu, tmp_path):
    assert "nccl" in collectives_on(tmp_path, min(torch.cuda.device_count(), 2))["backend"]


def with_fault(folder, fault, how, *settings):
    """`fault` is a rank's place among those that train, a step, and code for it to run there."""
    options = (f"--set={each}" for each in (*settings, "faults.silent_seconds=6"))
    paths = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}", "FAULT": fault}
    return run([*in_groups_of(2, 5), *options, counting.__file__, folder / "out", how], paths)


def assert_went_on_without(result, folder, rank):
    succeeded(result)
    counting.check(folder / "out")
    assert summary(folder / "out")["lost_ranks"] == [rank] and (folder / "out-done").exists()
    assert "Traceback" not in result.stderr


def test_a_stuck_rank_takes_only_its_own_group_out(tmp_path):
    result = with_fault(tmp_path, "1 6 time.sleep(100)", "ddp", "easgd.mode=gradients")
    assert_went_on_without(result, tmp_path, 1)


def test_a_dead_rank_takes_only_its_own_group_out(ulfm, tmp_path):
    result = with_fault(tmp_path, "3 6 os.kill(os.getpid(), 9)", "fsdp", "easgd.tau=2")
    assert_went_on_without(result, tmp_path, 3)


def test_an_exception_on_one_rank_ends_the_job_with_its_traceback(tmp_path):
    result = with_fault(tmp_path, "3 2 1 / 0", "ddp")
    assert result.returncode == 1 and "rank 4" in result.stderr
    assert "ZeroDivisionError" in result.stderr
