"""Sweeps, and runs side by side."""

import json
import sys

import pytest

import hpcdl
from hpcdl import HpcdlError, UserError
from hpcdl.cluster.status import status_of
from hpcdl.launch.run_queue import split_ranks
from hpcdl.mpi.launcher import hpcdl_command
from hpcdl.study.space import Range, parse_space
from tests.checkpoint.test_resume import at_commit
from tests.cli.in_process import in_process
from tests.support import events, refusal, run, succeeded, summary
from tests.support import hpcdl as command

RATES = "optimizer.lr=1e-6,1e30,0.05,0.01"
LOSS = {"validation.metric": "loss"}


def sweep(data, out, tries, **options):
    return hpcdl.sweep(data / "small.toml", data / "train", out, tries, quiet=True, **options)


def arguments(data, out, *more):
    return "sweep", data / "small.toml", "--data", data / "train", "--out", out, *more


def reported(folder):
    return json.loads(hpcdl.report(folder, format="json"))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.1, .5,1e-3", [0.1, 0.5, 0.001]),
        ("sgd, adam", ["sgd", "adam"]),
        ("True,false", [True, False]),
        ("[0.9,0.99],[0.8,0.9]", [[0.9, 0.99], [0.8, 0.9]]),
        ("[],[0]", [[], [0]]),
        ("1e-4 : .1:LOG", Range(1e-4, 0.1, True)),
        ("8:64", Range(8, 64)),
    ],
)
def test_lists_and_ranges_are_read_as_people_type_them(text, values):
    assert parse_space({"a.b": text}, ()) == {"a.b": values}


@pytest.mark.parametrize(
    ("tries", "options", "words"),
    [
        ({}, {}, "something to try"),
        ({"optimizer.lrr": "1,2"}, {}, "--try: optimizer.lrr .* Did you mean optimizer.lr"),
        ({"optimizer.lr": "0.1,-1"}, {}, "--try: optimizer.lr must be"),
        ({"train.seed": "1,2"}, {"overrides": {"layers.0.size": 0}}, "--set: layers.0.size"),
        ({"optimizer.lr": "0,1,0,2"}, {}, "0 twice. Write numbers with a decimal point"),
        ({"optimizer.lr": "0.1,,0.2"}, {}, "empty value"),
        ({"optimizer.lr": "1:0.1"}, {}, "LOW below HIGH"),
        ({"optimizer.weight_decay": "0:1:log"}, {}, "for log above 0"),
        ({"optimizer.lr": "0.1:1:5"}, {}, "is not LOW:HIGH"),
        ({"batch.size": "8.5:64"}, {}, "a whole number"),
        ({"layers.0.activation": "relu,rule"}, {}, "--try: layers.0.activation"),
        ({"validation.metric": "loss,kappa"}, {}, "the same in all trials"),
        ({"train.seed": [1, 2]}, {"overrides": {"train.seed": 1}}, "both --set and --try"),
        ({"train.seed": [1, 2]}, {"test": "nothing"}, "nothing does not exist"),
        ({"train.seed": [1, 2]}, {"init_from": "nothing"}, "nothing does not exist"),
        ({"train.seed": [1, 2]}, {"ranks_per_trial": 2}, "cannot be split"),
        ({"train.seed": [1, 2]}, {"trials": 0}, "from 1"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(data, tmp_path, tries, options, words):
    with pytest.raises(UserError, match=words):
        sweep(data, tmp_path / "out", tries, **options)
    assert not (tmp_path / "out").exists()


def test_a_grid_needs_no_optuna_continues_after_failures_and_tests_only_the_winner(
    data, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "optuna", None)
    tries = {"optimizer.lr": [1e30, 1e-6, 0.05], "optimizer.weight_decay": [0, 30]}
    result = sweep(data, out := tmp_path / "out", tries, test=data / "test", overrides=LOSS)
    trials, best = result["trials"], result["best"]
    assert [each["state"] for each in trials] == [
        "diverged",
        "refused",
        *["finished"] * 3,
        "refused",
    ]
    assert best["settings"] == {"optimizer.lr": 0.05, "optimizer.weight_decay": 0}
    assert best["valid"]["loss"] == min(each["value"] for each in trials[2:5])
    assert best["test"] == result["test"] == hpcdl.load(out).evaluate(data / "test")
    runs = [each.parent for each in out.glob("trial-*/events.jsonl")]
    assert {each["split"] for run in runs for each in events(run, "evaluation")} == {"valid"}
    assert result == reported(out) and status_of(out)["state"] == "finished"
    page = hpcdl.report(out, format="html")
    assert "Validation loss against optimizer.weight_decay" in page and "diverged" in page

    stamps = {each: each.stat().st_mtime_ns for each in [out / "winner.json", *runs]}
    assert sweep(data, out, tries, test=data / "test", overrides=LOSS) == result
    assert stamps == {each: each.stat().st_mtime_ns for each in stamps}
    with pytest.raises(UserError, match="other settings to try"):
        sweep(data, out, {"optimizer.lr": [0.1]}, overrides=LOSS)
    with pytest.raises(UserError, match=r"pip install '.\[sweep\]'"):
        sweep(data, tmp_path / "other", {"optimizer.lr": "0.1:1"})
    assert hpcdl.train(out / "best.toml", data / "train", tmp_path / "again", quiet=True)["samples"]


def test_a_sweep_in_which_nothing_finishes_fails(data, tmp_path):
    with pytest.raises(HpcdlError, match=r"no trial finished.*NaN"):
        sweep(data, tmp_path, {"optimizer.lr": [1e30]})
    assert reported(tmp_path)["best"] is None and "diverged" in hpcdl.report(
        tmp_path, format="html"
    )


def test_trials_with_other_seeds_share_their_validation_data(data, tmp_path):
    trials = sweep(data, tmp_path, {"train.seed": [0, 1]})["trials"]
    assert len({tuple(map(sum, each["valid"]["confusion"])) for each in trials}) == 1


def test_ranges_are_sampled_and_trials_can_be_added(data, tmp_path):
    tries = {"optimizer.lr": "1e-7:0.1:log", "layers.0.size": "4:32", "optimizer.clip_norm": "1:2"}
    options = {"overrides": LOSS, "valid": data / "test"}
    first = sweep(data, tmp_path, tries, trials=6, **options)["trials"]
    result = sweep(data, tmp_path, tries, trials=14, **options)
    trials, drawn = result["trials"], [each["settings"] for each in result["trials"]]
    assert trials[:6] == first and len(trials) == 14
    assert all(
        1e-7 <= each["optimizer.lr"] <= 0.1 and type(each["layers.0.size"]) is int for each in drawn
    )
    assert any(1 < each["optimizer.clip_norm"] < 2 for each in drawn)
    assert result["best"]["valid"]["accuracy"] > 0.9 and "optimistic" in result["note"]


@pytest.mark.parametrize("metric", ["loss", "accuracy"])
def test_a_hopeless_trial_is_pruned_and_a_good_one_is_not(data, tmp_path, metric):
    settings = {"validation.metric": metric, "train.epochs": 6}
    tries = {"optimizer.lr": [1e-4, 3e-4, 1e-3, 1e-8, 0.05]}
    trials = sweep(data, tmp_path, tries, prune=True, overrides=settings)["trials"]
    assert [each["state"] for each in trials] == [*["finished"] * 3, "pruned", "finished"]
    assert 2 <= trials[3]["epochs"] < 3


def test_a_sample_of_a_grid_repeats_no_point(data, tmp_path):
    tries = {"layers.0.size": [2, 4, 8, 16], "optimizer.name": ["sgd", "adam"]}
    trials = sweep(data, tmp_path, tries, trials=7, overrides={"train.epochs": 1})["trials"]
    assert len({str(each["settings"]) for each in trials}) == 7


@pytest.mark.parametrize(
    ("nodes", "size", "groups"),
    [
        ([[0, 2], [1, 3]], 1, [[0], [2], [1], [3]]),
        ([[0, 2, 4], [1, 3, 5]], 3, [[0, 2, 4], [1, 3, 5]]),
        ([[0, 2, 4], [1, 3]], 5, [[0, 2, 4, 1, 3]]),
        ([[0, 1, 2, 3], [4, 5]], 2, [[0, 3], [1, 4], [2, 5]]),
    ],
)
def test_run_groups_keep_to_their_nodes_where_they_can(nodes, size, groups):
    assert split_ranks(nodes, size) == groups


@pytest.mark.mpi
@pytest.mark.parametrize(("ranks", "each"), [(2, 1), pytest.param(6, 3, marks=pytest.mark.slow)])
def test_trials_run_side_by_side_stop_on_a_signal_and_resume(data, tmp_path, ranks, each):
    words = arguments(
        data, tmp_path, "--try", RATES, f"--ranks-per-trial={each}", "--test", data / "test"
    )
    stopped = command(*words, ranks=ranks, before=at_commit(9).replace("rank == 0", "True"))
    assert stopped.returncode == 75 and "Run it again" in stopped.stderr, stopped.stderr
    assert "unfinished" in reported(tmp_path)["note"]
    assert "The winner's config" in succeeded(command(*words, ranks=ranks))
    result = reported(tmp_path)
    assert [e["state"] for e in result["trials"]] == [
        "finished",
        "diverged",
        "finished",
        "finished",
    ]
    assert result["test"]["accuracy"] > 0.9 and not [*tmp_path.glob(".claims*")]
    starts = [events(tmp_path / f"trial-00{number}", "start") for number in (0, 2, 3)]
    assert sum(own[-1]["from_epoch"] > 0 for own in starts) == 2
    for number in 0, 2, 3:
        own = summary(tmp_path / f"trial-00{number}")
        assert (own["samples"], own["workers"]) == (3 * 801, max(each - 1, 1))


@pytest.mark.mpi
def test_a_sweep_restarts_when_a_rank_is_killed(data, tmp_path):
    kill = f"""if True:
        import os, pathlib, signal
        from hpcdl.engine.protocol.ledger import Ledger
        from hpcdl.mpi.launcher import current_launch
        def commit(*arguments, plain=Ledger.commit, flag=pathlib.Path({str(tmp_path / "hit")!r})):
            if current_launch().rank == 1 and not flag.exists():
                flag.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return plain(*arguments)
        Ledger.commit = commit
    """
    (tmp_path / "kill.py").write_text(kill)
    words = arguments(
        data, tmp_path / "out", "--try", RATES, "-n2", "--plugin", tmp_path / "kill.py"
    )
    result = run(hpcdl_command(*words))
    assert result.returncode == 0 and "Restart 1 of 3" in result.stderr, result.stderr
    assert [each["state"] for each in reported(tmp_path / "out")["trials"]].count("finished") == 3


@pytest.mark.mpi
def test_a_refusal_comes_once_from_all_ranks(data, tmp_path):
    words = arguments(data, tmp_path / "out", "--try=optimizer.lr=0.1,-1")
    assert "--try: optimizer.lr" in refusal(command(*words, ranks=2))
    assert "cannot be split" in refusal(in_process(*words, "-n3", "--ranks-per-trial=2"))


@pytest.mark.mpi
@pytest.mark.any_mpi
def test_folds_side_by_side_give_the_study_of_one_process(data, tmp_path):
    words = "crossval", data / "small.toml", "--data", data / "train", "--out", tmp_path / "a"
    succeeded(command(*words, "--folds=3", "--ranks-per-run=1", ranks=2))
    alone = hpcdl.crossval(data / "small.toml", data / "train", tmp_path / "b", folds=3, quiet=True)
    assert reported(tmp_path / "a")["test"] == alone["test"]
    assert (tmp_path / "a/predictions.csv").read_text() == (
        tmp_path / "b/predictions.csv"
    ).read_text()
