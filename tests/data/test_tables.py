"""Tables as people have them: with gaps, times, IDs, lists of labels and several spellings."""

import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner

import hpcdl
from hpcdl import UserError
from hpcdl.cli import hpcdl as command
from hpcdl.data.dataset import Dataset
from hpcdl.data.importers.csv import import_csv
from hpcdl.export.formats import export
from tests.data.test_importers import import_npz
from tests.support import write_dataset

LINEAR = {"train": {"epochs": 10}, "batch": {"size": 16}, "layers": [{"type": "connected"}]}
NOON = 1_700_000_000_000


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(name, header, rows, **options):
    with Path(f"{name}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    import_csv(Path(f"{name}.csv"), Path(name), ["y"], **options)
    return Dataset(name)


def trained(data="a", **options):
    return hpcdl.train(LINEAR, data, "run", quiet=True, **options), hpcdl.load("run")


def onnx_scores(x):
    export("run", "onnx", "model.onnx", force=True)
    return onnxruntime.InferenceSession("model.onnx").run(["scores"], {"x": x})[0]


def test_missing_inputs_get_the_training_median_and_a_mark_everywhere():
    random = np.random.default_rng(0)
    x = (50 + np.arange(200)[:, None] % 2 * 3 + random.normal(size=(200, 3))).round(3)
    x[::7, 1] = np.nan
    cells = [[*("NA" if np.isnan(e) else e for e in row), i % 2] for i, row in enumerate(x)]
    assert table("a", [*"pqry"], cells).schema.features == (*"pqr", "q is missing")
    _, model = trained()
    medians = np.nanmedian(x, axis=0)
    assert model.schema.medians[:3] == pytest.approx(medians)

    new = np.array([[np.nan, 50, 51], [53, np.nan, 52], [50, 50, 50]])
    by_hand = np.column_stack([np.where(np.isnan(new), medians, new), [0, 1, 0]])
    expected = model.outputs(by_hand)
    assert model.outputs(new) == pytest.approx(expected, abs=1e-4)
    assert onnx_scores(new.astype(np.float32)) == pytest.approx(expected, abs=1e-4)
    Path("new.csv").write_text("r,Q,p\n51,50,\n52,#N/A,53\n50,50,50\n")
    assert model.probabilities("new.csv") == pytest.approx(model.probabilities(by_hand), abs=1e-4)


def test_an_empty_column_is_no_input():
    assert table("a", [*"pqy"], [[1, "", 0], [2, "NA", 1]]).schema.features == ("p",)


def test_a_model_without_medians_refuses_gaps():
    write_dataset("a", np.random.default_rng(0).normal(size=(40, 2)), np.arange(40) % 2)
    table("b", [*"pqy"], [[1, "", 0], [2, 3, 1]])
    with pytest.raises(UserError, match="missing inputs in q, and the model has no medians"):
        trained()[1].evaluate("b")


@pytest.mark.parametrize(("start", "unit"), [(NOON, 1), (NOON / 1000, 1e-3), (52.5, 1e-9)])
def test_a_column_that_float32_would_flatten_keeps_its_digits_everywhere(start, unit):
    random = np.random.default_rng(0)
    for name, first in ("a", 0), ("b", 15_000):
        times = random.integers(first, 60_000, 300).tolist()
        table(name, [*"tny"], [[start + t * unit, random.normal(), int(t > 30_000)] for t in times])
    summary, model = trained(test="b")
    assert summary["test"]["accuracy"] > 0.9
    x = np.array([[start + 20_000 * unit, 0], [start + 40_000 * unit, 0]], float)
    assert model.predict(x).tolist() == [0, 1]
    assert onnx_scores(x) == pytest.approx(model.outputs(x), abs=1e-4)
    Path("one.csv").write_text(f"t,n\n{x[1, 0].item()!r},0\n")
    assert model.probabilities("one.csv") == pytest.approx(model.probabilities(x)[1:], abs=1e-5)
    with pytest.raises(UserError, match="offsets"):
        export("run", "darknet", "model")

    hpcdl.train(LINEAR, "b", "tuned", init_from="run", overrides={"optimizer.lr": 1e-9}, quiet=True)
    assert hpcdl.load("tuned").outputs(x) == pytest.approx(model.outputs(x), abs=1e-3)


def numbered(name, numbers, **options):
    rows = [[number, at * 0.37 % 1, "uv"[at >= 30]] for at, number in enumerate(numbers)]
    return table("a", [name, "x", "y"], rows, **options).schema.features


@pytest.mark.parametrize("name", ["Unnamed: 0", "id", "", "Row No", "PassengerId", "sample_ID"])
def test_an_id_is_no_input(name):
    assert numbered(name, range(7, 187, 3)) == ("x",)


@pytest.mark.parametrize(
    ("name", "numbers", "message"),
    [
        ("n", range(1, 61), "'n' numbers the rows"),
        ("case", np.random.default_rng(0).permutation(60), "'case' numbers the rows"),
        ("patient_id", np.arange(60) // 3, "Give --group 'patient_id'"),
    ],
)
def test_what_may_be_an_id_is_refused_unless_it_is_kept(name, numbers, message):
    with pytest.raises(UserError, match=message):
        numbered(name, numbers)
    assert numbered(name, numbers, keep=[name]) == (name, "x")


@pytest.mark.parametrize("name", ["year", "acid", "humid"])
def test_other_columns_of_distinct_numbers_are_inputs(name):
    assert numbered(name, range(1960, 2020)) == (name, "x")


def test_letter_case_matches_between_files_and_is_refused_within_one():
    rows = [[i * 0.37 % 1, ["no", "yes"][i % 2], "uv"[i % 2]] for i in range(60)]
    table("a", ["x", "smoker", "y"], rows)
    table("b", ["x", "smoker", "y"], [[x, word.upper(), y.upper()] for x, word, y in rows])
    _, model = trained()
    assert model.evaluate("b") == model.evaluate("a")
    with pytest.raises(UserError, match=r"letter case: 1 \('WELL' and 'well'\)"):
        table("c", ["x", "y"], [[1, "well"], [2, "WELL"], [3, "sick"]])
    words = ["import", "csv", "c.csv", "--label", "y", "-o", "c", "--accept-warnings"]
    assert "Warning: classes that differ" in CliRunner().invoke(command, words).output
    assert len(Dataset("c").schema.classes) == 3


def test_letter_case_is_refused_in_arrays_and_lists_too():
    np.savez("a.npz", x=np.eye(3), y=["well", "WELL", "sick"])
    with pytest.raises(UserError, match="classes that differ only in letter case"):
        import_npz([Path("a.npz")], Path("a"))
    with pytest.raises(UserError, match="labels that differ only in letter case"):
        table("b", "xy", [[1, "cat|dog"], [2, "Cat"]], separator="|")


@pytest.mark.parametrize("separator", [None, ","])
@pytest.mark.parametrize("written", [list, tuple, set, np.array])
def test_lists_of_labels_as_python_prints_them(written, separator):
    lists = [["cat", "dog"], [], ["it's, odd"], ["dog"]]
    data = table("a", "xy", [[1.5, str(written(each))] for each in lists], separator=separator)
    assert data.schema.targets == ("cat", "dog", "it's, odd")
    assert data.all_labels().tolist() == [[1, 1, 0], [0, 0, 0], [0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("word", ["None", "null", "N/A", "NA"])
def test_a_class_may_be_called_none(word):
    data = table("a", "xy", [[1, word], [2, "Mild"], [3, "Severe"]], task="classify")
    assert data.truths().tolist() == [word, "Mild", "Severe"]


def test_among_numbers_na_is_still_a_missing_label():
    with pytest.raises(UserError, match="the value is missing"):
        table("a", "xy", [[1, "NA"], [2, 0], [3, 1]], task="classify")


@pytest.mark.parametrize(
    "words",
    [
        "train m.toml --data a --data b --out run",
        "train m.toml --data a --out run --set train.epochs=1 --set train.epochs=2",
        "evaluate run a --model best --model final",
        "import csv a.csv --label y -o a --out b",
    ],
)
def test_a_repeated_option_is_refused(words):
    result = CliRunner().invoke(command, words.split())
    assert result.exit_code == 2 and "is given twice" in result.output


def test_a_convolution_refuses_images_with_their_channels_first():
    write_dataset("a", np.zeros((4, 3, 32, 32), np.uint8), [0, 1, 0, 1])
    config = {"layers": [{"type": "conv2d", "filters": 2}, {"type": "connected"}]}
    with pytest.raises(UserError, match="channels first"):
        hpcdl.train(config, "a", "run", quiet=True)
