"""Splits, and cross-validation alone, under mpiexec and as a job array."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn import metrics as oracle

import hpcdl as api
from hpcdl.data.dataset import Dataset
from hpcdl.native.stored import load_model
from hpcdl.study.folder import run_folder
from hpcdl.study.splits import Side, Units, deal, read_splits, write_splits
from tests.cli.in_process import in_process
from tests.support import blobs, events, hpcdl, refusal, succeeded, summary, write_dataset

TINY = {"train": {"epochs": 1, "device": "cpu"}, "layers": [{"type": "connected"}]}
NAMES = "ann", "bob", "cy", "dé", "ed", "7"


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def column(rows, name, kind=str):
    return np.array([kind(row[name]) for row in rows])


def write_nights(path):
    """Two nights for each subject, which are not next to each other."""
    with api.ShardWriter(path) as writer:
        for index in range(12):
            x, y = blobs(30 + 7 * index, index)
            y[3] = -1
            writer.append_recording(x + index, y, group=NAMES[index % 6], source=f"night{index}")
    return path


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    return write_nights(tmp_path_factory.mktemp("nights") / "nights")


def crossval(data, dataset, out, *more, **options):
    arguments = data / "small.toml", "--data", dataset, "--out", out
    folds = [] if any(str(each).startswith("--folds") for each in more) else ["--folds=3"]
    return hpcdl("crossval", *arguments, *folds, *more, **options)


def test_both_nights_of_a_subject_are_on_one_side_of_every_split(nights):
    units = Units(Dataset(nights))
    for seed, folds in np.ndindex(5, 5):
        splits, tested = deal(units, folds + 2, seed).with_validation(0.3, seed), []
        for fold in map(splits.fold, range(len(splits))):
            sides = fold.train, fold.scored["valid"], fold.scored["test"]
            assert sorted(np.concatenate(sides)) == list(range(12))
            assert all(len(side) and {*side} == {*(side + 6) % 12} for side in sides)
            tested += list(fold.scored["test"])
        assert sorted(tested) == list(range(12))


@pytest.mark.parametrize("size", [1, 4], ids=["samples", "groups"])
def test_folds_and_validation_are_stratified(tmp_path, size):
    y = np.repeat([0, 1, 2], np.array([50, 25, 5]) * size)
    groups = np.arange(len(y)) // size if size > 1 else None
    units = Units(Dataset(write_dataset(tmp_path / "data", np.zeros((len(y), 1)), y, groups)))
    splits = deal(units, 5, 0).with_validation(0.25, 0)
    for fold in map(splits.fold, range(5)):
        for side in fold.scored.values():
            assert list(np.bincount(y[side])) == [10 * size, 5 * size, size]
    assert (deal(units, 5, 0).sides != deal(units, 5, 1).sides).any()
    write_splits(splits, tmp_path / "splits.json")
    assert (read_splits(tmp_path / "splits.json", units).sides == splits.sides).all()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_splits_written_by_hand_are_followed(tmp_path, nights, encoding):
    text = '{"folds": [\r\n{"test": ["dé ", 7], "valid": ["bob"]}, {"test": ["cy"], "train": [7]}]}'
    (tmp_path / "own.json").write_bytes(text.encode(encoding))
    splits = read_splits(tmp_path / "own.json", Units(Dataset(nights)))
    assert [[Side(each).name for each in fold] for fold in splits.sides] == [
        ["TRAIN", "VALID", "TRAIN", "TEST", "TRAIN", "TEST"],
        ["UNUSED", "UNUSED", "TEST", "UNUSED", "UNUSED", "TRAIN"],
    ]


@pytest.mark.parametrize(
    ("folds", "rest", "message"),
    [
        ('{"test": ["ann"], "train": ["ann"]}', "", "fold 0: the group 'ann' is on both sides"),
        ('{"test": ["cy"], "valid": ["cy"]}', "", "both sides, test and valid"),
        ('{"test": ["cy"]}, {"test": ["cy"]}', "", "fold 1: the group 'cy' is tested in an"),
        ('{"test": ["Ann"]}', "", "Did you mean 'ann'"),
        ('{"test": []}', "", "needs something to train on and to test"),
        ('{"test": ["cy"], "test": ["ed"]}', "", "the key 'test' twice"),
        ('{"test": ["cy"], "validation": ["ed"]}', "", "unknown field `validation`"),
        ('{"test": ["cy"],}', "", "line 1 column"),
        ('{"test": [0]}', ', "by": "item"', "could put a group of .* on both sides"),
        ('{"test": ["cy"]}', ', "version": 2, "new": 1', "Upgrade hpcdl"),
    ],
)
def test_bad_splits_are_refused_before_anything_is_written(tmp_path, nights, folds, rest, message):
    (tmp_path / "own.json").write_text(f'{{"folds": [{folds}]{rest}}}')
    with pytest.raises(api.UserError, match=message):
        api.crossval(TINY, nights, tmp_path / "study", splits=tmp_path / "own.json")
    assert not (tmp_path / "study").exists()


def test_a_fold_learns_its_scaling_and_weights_from_its_training_side(tmp_path):
    (x, y), groups = blobs(300), np.arange(300) % 6
    x += groups[:, None] * 10
    write_dataset(tmp_path / "data", x, y, groups)
    overrides = {"validation.fraction": 0.25, "loss.class_weights": "balanced"}
    api.crossval(TINY, tmp_path / "data", tmp_path / "study", folds=3, overrides=overrides)
    for index, fold in enumerate(json.loads((tmp_path / "study/splits.json").read_text())["folds"]):
        run = run_folder(tmp_path / "study", 3, index)
        spec, own = load_model(run / "best.h5").spec, np.isin(groups.astype(str), fold["train"])
        assert events(run, "start")[0]["samples"] == {"train": 150, "valid": 50, "test": 100}
        assert spec.input_scaling.mean == pytest.approx(x[own].mean(axis=0))
        assert spec.class_weights == pytest.approx(50 / np.bincount(y[own]))
        assert {row["group"] for row in rows_of(run / "predictions.csv")} == {*fold["test"]}


def test_under_mpi_it_stops_resumes_and_agrees_with_scikit_learn(tmp_path, data, nights):
    study = tmp_path / "study"
    signal_in_the_second_run = """
        import os, signal
        from hpcdl.monitor.logger import Logger
        event = Logger.event
        def signalling(self, kind, **fields):
            event(self, kind, **fields)
            if (self._run.name, kind) == ("fold-1-seed-0", "progress") and fields["epochs"] >= 1:
                os.kill(os.getpid(), signal.SIGUSR1)
        Logger.event = signalling
    """
    settings = "--set=train.epochs=20", "--set=batch.size=4"
    stopped = crossval(data, nights, study, *settings, ranks=3, before=signal_in_the_second_run)
    assert (stopped.returncode, stopped.stderr.count("Run it again")) == (75, 1)
    with pytest.raises(api.UserError, match="lacks 2 of its 3 runs: fold-1-seed-0, fold-2-seed-0"):
        api.report(study)

    (study / "fold-0-seed-0/scores.json").unlink()  # as if the job had died just before that
    assert "95% bootstrap" in succeeded(crossval(data, nights, study, *settings, "-n3"))
    runs = [run_folder(study, 3, index) for index in range(3)]
    starts = [events(run, "start") for run in runs]
    assert [[each["from_epoch"] > 0 for each in run] for run in starts] == [[0], [0, 1], [0]]
    for run, (start, *_) in zip(runs, starts, strict=True):
        assert (summary(run)["workers"], summary(run)["samples"]) == (
            2,
            20 * start["samples"]["train"],
        )

    rows = rows_of(study / "predictions.csv")
    assert len({(row["source"], row["position"]) for row in rows}) == len(rows) == 822
    assert len({(row["group"], row["fold"]) for row in rows}) == 6
    rows = [row for row in rows if row["truth"]]
    pair = column(rows, "truth"), column(rows, "prediction")
    chances = np.transpose([column(rows, f"probability_{name}", float) for name in "012"])
    pooled = json.loads(succeeded(in_process("report", study, "--json")))["test"]
    assert pooled["samples"] == len(rows) == 810
    assert pooled["accuracy"] == oracle.accuracy_score(*pair) > 0.8
    assert pooled["macro_f1"] == pytest.approx(oracle.f1_score(*pair, average="macro"))
    assert pooled["kappa"] == pytest.approx(oracle.cohen_kappa_score(*pair))
    assert pooled["confusion"] == oracle.confusion_matrix(*pair).tolist()
    assert pooled["loss"] == pytest.approx(
        -np.log(chances[range(810), pair[0].astype(int)]).mean(), 1e-4
    )
    assert (
        pooled["confusion"] == np.sum([summary(r)["test"]["confusion"] for r in runs], 0).tolist()
    )


def test_a_refusal_under_mpi_is_printed_once(tmp_path, data, nights):
    message = refusal(crossval(data, nights, tmp_path / "study", "--folds=7", ranks=2))
    assert "has 6 groups, which cannot make 7 folds" in message
    assert not list(tmp_path.iterdir())


def test_jobs_of_an_array_race_for_a_new_study(tmp_path, data, nights):
    """Each waits with its draft of the folder until the others have theirs."""
    meeting = """
        import os, time
        from hpcdl.study import folder
        write = folder.write_record
        def write_and_wait(*arguments):
            write(*arguments)
            while len(os.listdir()) < 3 and not os.path.exists("study"):
                time.sleep(0.01)
        folder.write_record = write_and_wait
    """

    def job(index):
        options = "--seeds=2", f"--only={index}"
        return crossval(data, nights, "study", *options, before=meeting, cwd=tmp_path)

    with ThreadPoolExecutor(3) as pool:
        list(map(succeeded, pool.map(job, (0, 2, 4))))
    assert [each.name for each in tmp_path.iterdir()] == ["study"]
    runs = sorted((tmp_path / "study").glob("fold-*"))
    assert runs == sorted(run_folder(tmp_path / "study", 3, index) for index in (0, 2, 4))
    assert len({row["group"] for run in runs for row in rows_of(run / "predictions.csv")}) == 6
    assert "seed = 1" in (tmp_path / "study/fold-1-seed-1/config.toml").read_text()
    assert succeeded(job(4)).startswith("3 of the 6 runs")


def test_a_study_takes_more_seeds_but_no_other_change(tmp_path, data, nights):
    def study(dataset=nights, out="study", **options):
        return api.crossval(TINY, dataset, tmp_path / out, quiet=True, **{"folds": 2, **options})

    with pytest.raises(api.UserError, match="needs --valid or validation"):
        study(overrides={"validation.patience": 2})
    first = study()
    for options, message in (
        ({"overrides": {"optimizer.lr": 0.1}}, "with optimizer.lr = 0.05, not 0.1"),
        ({"overrides": {"layers.0.activation": "tanh"}}, "with other layers"),
        ({"dataset": data / "test"}, "with other data"),
        ({"split_seed": 1}, "with other folds or splits"),
        ({"folds": 3}, "with other folds or splits"),
        ({"only": 2}, "numbered 0 to 1"),
        ({"out": "study/fold-0-seed-0"}, "already exists"),
    ):
        with pytest.raises(api.UserError, match=message):
            study(**options)
    both = study(seeds=2, overrides={"train.threads": 1})
    assert both["by_seed"][0] == first["test"] != both["by_seed"][1]
    assert len(rows_of(tmp_path / "study/predictions.csv")) == 2 * 822
    again = study(out="again", splits=tmp_path / "study/splits.json", split_seed=1)
    assert again["test"] == first["test"]


def test_regression_pools_folds_that_scale_their_targets_differently(tmp_path, random):
    x, groups = random.normal(size=(400, 3)), np.arange(400) % 4
    x[:, 0] += groups
    write_dataset(tmp_path / "data", x, x[:, :2] * [1000, 0.1] + [50_000, 0], groups)
    result = api.crossval(TINY, tmp_path / "data", tmp_path / "study", folds=4, quiet=True)
    rows = rows_of(tmp_path / "study/predictions.csv")
    pair = [
        np.transpose([column(rows, name + end, float) for end in ("", "_2")])
        for name in ("truth", "prediction")
    ]
    assert result["test"]["mse"] == pytest.approx(oracle.mean_squared_error(*pair), 1e-4)
    assert result["test"]["r2"] == pytest.approx(oracle.r2_score(*pair), abs=1e-4)
    assert "True and predicted target" in api.report(tmp_path / "study", format="html")
