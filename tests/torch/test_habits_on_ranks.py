"""A DDP script's habits on three workers, and after a resume on two."""

import re
import sys
from collections import Counter
from functools import cache

import pytest
import torch

from hpcdl.mpi.launcher import mpiexec_command
from tests.support import ROOT, events, run, succeeded
from tests.torch.habits import MODES, triangle

pytestmark = pytest.mark.slow
LOCKSTEP = "gradients", "rounds"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Gives what each rank saw of one of the runs in habits.py."""
    folder = tmp_path_factory.mktemp("habits")
    for part, count in ("first", 4), ("second", 3):
        program = sys.executable, "-m", "tests.torch.habits", folder, part
        succeeded(run([*mpiexec_command(count), *program], cwd=ROOT, timeout=200))

    @cache
    def loaded(part):
        return [torch.load(path) for path in sorted(folder.glob(f"{part}.*.pt"))]

    def seen(name, part="first"):
        return [each[name] for each in loaded(part)]

    seen.folder = folder
    return seen


def steps_of(*parts):
    return [step for part in parts for rank in part for step in rank["trace"]]


def indices_of(*parts):
    return Counter(index for step in steps_of(*parts) for index in step["indices"])


@pytest.mark.parametrize("how", ["stopped", "killed"])
@pytest.mark.parametrize("mode", LOCKSTEP)
def test_a_resumed_run_equals_an_uninterrupted_one(ranks, mode, how):
    assert events(ranks.folder / f"{how}-{mode}", "start")[1]["from_step"] > 10
    for resumed, whole in zip(ranks(f"{how}-{mode}"), ranks(f"whole-{mode}"), strict=True):
        assert resumed["error"] is None and resumed["kept"] == whole["kept"]
        for key in "model", "average":
            torch.testing.assert_close(resumed[key], whole[key])


@pytest.mark.parametrize("mode", LOCKSTEP)
def test_the_main_process_has_trained_and_all_count_the_same_steps(ranks, mode):
    server, *workers = facts = ranks(f"whole-{mode}")
    places = [(each["is_main"], each["worker"], each["workers"]) for each in facts]
    assert places == [(False, 3, 3), (True, 0, 3), (False, 1, 3), (False, 2, 3)]
    for each in workers:
        assert [step["step"] for step in each["trace"]] == list(range(60))
    assert server["summary"]["steps"] == workers[0]["average"]["n_averaged"] == 60


@pytest.mark.parametrize("mode", LOCKSTEP)
def test_ranks_that_have_not_trained_get_the_main_workers_average(ranks, mode):
    server, main, *_ = ranks(f"whole-{mode}")
    again = ranks(f"again-{mode}")
    assert [each["is_main"] for each in again] == [False, True, False, False]
    for each in server, *again:
        assert each["trace"] == [] and each["kept"] == main["kept"]
        torch.testing.assert_close(each["average"], main["average"], rtol=0, atol=0)


def test_no_two_draws_of_noise_are_equal_even_after_a_resume_on_other_workers(ranks):
    steps = steps_of(ranks("schedule-fixed"), ranks("schedule-fixed", "second"))
    for drawn in zip(*(step["noise"] for step in steps), strict=True):
        assert len(set(drawn)) == len(steps)


@pytest.mark.parametrize("mode", LOCKSTEP)
def test_a_buffer_that_is_no_average_stays_a_unit_vector(ranks, mode):
    vector = ranks(f"whole-{mode}")[0]["model"]["0.parametrizations.weight.0._u"]
    assert vector.norm().item() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("total", ["fixed", "steps", "workers"])
def test_a_schedule_follows_the_run_on_another_number_of_workers(ranks, total):
    before, after = ranks(f"schedule-{total}"), ranks(f"schedule-{total}", "second")
    assert before[0]["error"].startswith("75 ") and after[0]["error"] is None
    for step in steps_of(before, after):
        assert step["rate"] / 0.02 == pytest.approx(triangle(step["progress"]), abs=0.03)
    steps = [step["step"] for step in before[1]["trace"] + after[1]["trace"]]
    assert steps == list(range(after[0]["summary"]["steps"])) and len(steps) > 95


@pytest.mark.parametrize("mode", MODES)
def test_a_slow_worker_is_at_the_same_point_of_the_schedule(ranks, mode):
    workers = ranks(f"slow-{mode}")[1:]
    counts = [len(each["trace"]) for each in workers]
    assert sum(counts) == 240 and (counts[1] < 60 if mode == "async" else counts == [80] * 3)
    for step in steps_of(workers):
        wanted, slack = triangle(step["step"] / 80), 0.16 if mode == "async" else 1e-9
        assert step["rate"] / 0.02 == pytest.approx(wanted, abs=slack)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["Shuffled", "Placed"])
def test_a_stream_is_trained_once_and_resumes_at_its_place(ranks, kind, mode):
    before, after = ranks(f"{kind}-{mode}"), ranks(f"{kind}-{mode}", "second")
    counts, summary = indices_of(before, after), after[0]["summary"]
    assert indices_of(before) and indices_of(after) and set(counts.values()) == {1}
    assert summary["steps"] == 60 and summary["samples"] == len(counts) > max(counts) - 10


@pytest.mark.parametrize("name", ["finite", "loader"])
def test_epochs_of_a_stream_or_a_loader_have_each_sample_once(ranks, name):
    assert indices_of(ranks(name), ranks(name, "second")) == dict.fromkeys(range(203), 4)


def test_a_weighted_sampler_is_honoured_and_not_repeated_on_each_worker(ranks):
    counts, steps = indices_of(ranks("weighted")), steps_of(ranks("weighted"))
    assert counts.keys() == set(range(20)) and counts.total() == 240
    assert len({tuple(step["indices"]) for step in steps}) == 60


@pytest.mark.parametrize("mode", MODES)
def test_a_callback_runs_on_the_main_worker_and_its_rate_reaches_all(ranks, mode):
    server, main, *others = ranks(f"plateau-{mode}")
    calls, summary = main["kept"], server["summary"]
    assert [each["kept"] for each in (server, *others)] == [[]] * 3
    assert summary["stopped_early"] and summary["steps"] < 60 and "left_by" not in summary
    assert [call["metrics"]["index"] for call in calls] == pytest.approx([24.5] * len(calls))
    if mode != "async":
        assert [call["step"] for call in calls[:3]] == [10, 20, 30]
        assert any(call["metrics"]["rank"] % 1 for call in calls)  # several have shared it
    for each in main, *others:
        assert 0.01 in [step["rate"] for step in each["trace"]]


def test_the_main_worker_logs_the_means_of_all_workers_and_the_validations(ranks):
    server, main, *others = ranks("plateau-gradients")
    assert [each["logged"] for each in (server, *others)] == [[]] * 3
    steps = [step for step, _ in main["logged"]]
    assert steps == sorted(steps) and steps[-1] == 30
    assert {metrics.get("train/worker") for _, metrics in main["logged"]} == {1.0, None}
    assert [step for step, metrics in main["logged"] if "valid/loss" in metrics][:3] == [10, 20, 30]


def test_master_weights_follow_an_exchange(ranks):
    first, second, _ = (each["trace"] for each in ranks("masters")[1:])
    travelled = (first[-1]["head"] - first[0]["head"]).norm()
    assert (first[-1]["head"] - second[-1]["head"]).norm() < 0.2 * travelled


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("rate-gradients", "learning rate of group 0 is 0.02 on rank 1, but 0.019"),
        ("rate-rounds", "learning rate of group 0 is 0.02 on rank 1, but 0.019"),
        ("frozen-gradients", "model's 2.bias is unchanged on rank 1, but frozen on rank 2"),
        ("data-gradients", "dataset.level is unchanged on rank 1, but 2 on rank 2"),
        ("split", "dataset.shard is 0 on rank 1, but 1 on rank 2"),
        ("layer-gradients", "rank 2: the model's 2.weight, 2.bias has been replaced"),
    ],
)
def test_what_one_worker_changes_alone_is_refused_by_name(ranks, name, words):
    assert all(re.match(f"2 .*{words}", each["error"]) for each in ranks(name))
