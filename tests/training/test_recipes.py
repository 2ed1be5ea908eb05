"""Sleep, speech and images from raw files to predictions. They train under a real mpiexec."""

import csv
import json
import shutil

import edfio
import numpy as np
import pytest
import soundfile
import torch
from click.testing import CliRunner
from PIL import Image

import hpcdl as api
from hpcdl import cli
from hpcdl.data.batchers import Batch
from hpcdl.native.stored import architecture_of, load_model
from tests.data.test_media import stages, tone
from tests.support import ROOT, assert_close, events, hpcdl, refusal, succeeded, summary
from tests.twin import Twin

PITCH = {"a": 400, "b": 1100, "c": 2500, " ": 0}


@pytest.fixture
def command(tmp_path):
    return lambda *arguments, **options: succeeded(hpcdl(*arguments, cwd=tmp_path, **options))


@pytest.fixture
def in_process(tmp_path, monkeypatch):
    """Runs a command that needs no ranks, without the cost of starting Python."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        result = CliRunner().invoke(cli.hpcdl, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke


def training(recipe, *settings, test="test"):
    options = [f"--set={each}" for each in ("train.device=cpu", *settings)]
    return "train", recipe, "--data=train", f"--test={test}", "--out=run", *options


def predicted(folder):
    with (folder / "out.csv").open() as file:
        return list(csv.DictReader(file))


def write_speech(folder, name, texts, rate=8000):
    for index, text in enumerate(texts):
        signal = np.concatenate([tone(PITCH[each], rate, 0.1) for each in f" {text} "])
        soundfile.write(folder / f"{name}{index}.wav", signal, rate)
    rows = "".join(f"{name}{index}.wav,{text}\n" for index, text in enumerate(texts))
    (folder / f"{name}.csv").write_text(f"path,text\n{rows}")


@pytest.mark.slow
def test_speech_is_learnt_from_wav_files(tmp_path, command, in_process, random):
    texts = ["".join(random.choice(list("abc"), random.integers(2, 6))) for _ in range(230)]
    for split, part in ("train", texts[:160]), ("test", texts[160:]):
        write_speech(tmp_path, split, part)
        in_process("import", "audio", f"{split}.csv", "-o", split)
    settings = (
        "train.epochs=12",
        "train.threads=1",
        "batch.size=4",
        "augment.frequency_masks=1",
        "data.allow_leaks=true",  # equal texts have equal tones
        "validation.fraction=0.1",
    )
    printed = command(*training("speech", *settings), ranks=3)
    result = summary(tmp_path / "run")
    assert (result["samples"], result["test"]["samples"]) == (12 * 144, 70)
    assert result["test"]["cer"] < 0.05
    assert f"true     {texts[160]}\n    decoded  {texts[160]}\n" in printed
    assert all(len(each["examples"]) == 3 for each in events(tmp_path / "run", "evaluation"))
    one_thread = {"OPENBLAS_NUM_THREADS": "1"}  # BLAS rounds otherwise on more
    scored = command("evaluate", "run", "test", "--json", env=one_thread)
    assert json.loads(scored) == result["test"]

    write_speech(tmp_path, "new", ["cab", "bbaca"], rate=22_050)
    in_process("predict", "run", "new1.wav", "new.csv", "--beam=8", "-o", "out.csv")
    rows = [(row["source"], row["prediction"]) for row in predicted(tmp_path)]
    assert rows == [("new1.wav", "bbaca"), ("new0.wav", "cab"), ("new1.wav", "bbaca")]
    in_process("import", "audio", "new.csv", "-o", "new")
    with pytest.raises(api.UserError, match="--rate 8000"):
        in_process("evaluate", "run", "new")


def test_a_transcript_too_long_for_its_audio_is_named(tmp_path, command, random):
    with api.ShardWriter(tmp_path / "train") as writer:
        for frames, text in (20, "abc"), (7, "aab"), (6, "abb"), (1, "a"):
            writer.append_utterance(random.normal(size=(frames, 4)), text, source=f"{text}.wav")
    message = refusal(
        hpcdl(*training("speech", "data.allow_leaks=true", test="train"), cwd=tmp_path, ranks=3)
    )
    assert "strides: abb.wav (needs 4, has 3). " in message
    printed = command(
        *training(
            "speech",
            "data.skip_short=true",
            "train.epochs=2",
            "data.allow_leaks=true",
            test="train",
        ),
        ranks=3,
    )
    assert "Left out, with too few frames for their text: abb.wav" in printed
    result = summary(tmp_path / "run")
    assert (result["samples"], result["test"]["samples"]) == (6, 4)
    assert 0 < result["test"]["loss"] < 100


def test_sleep_stages_are_learnt_from_edf_files(tmp_path, command, in_process, random):
    nights = {
        name: random.choice(list("W2R"), length)
        for name, length in (("a", 61), ("b", 38), ("c", 25))
    }
    for name, night in nights.items():
        eeg = np.concatenate([tone({"W": 9, "2": 1, "R": 4}[stage], 20, 30) for stage in night])
        signal = edfio.EdfSignal(eeg, 20, label="EEG", physical_dimension="uV")
        edfio.Edf([signal]).write(tmp_path / f"{name}-PSG.edf")
        edfio.Edf([], annotations=stages(*night)).write(tmp_path / f"{name}-Hypnogram.edf")
    in_process("import", "edf", "a-PSG.edf", "b-PSG.edf", "--rate=20", "-o", "train")
    in_process("import", "edf", "c-PSG.edf", "--rate=20", "-o", "test")
    settings = "train.epochs=12", "batch.size=3", "batch.length=6", "optimizer.lr=1e-3"
    command(*training("sleep", *settings), ranks=3)
    accuracy = summary(tmp_path / "run")["test"]["accuracy"]
    in_process("predict", "run", "c-PSG.edf", "-o", "out.csv")
    rows, names = predicted(tmp_path), {"W": "W", "2": "N2", "R": "REM"}
    assert [int(row["position"]) for row in rows] == list(range(25))
    hits = [row["prediction"] == names[stage] for row, stage in zip(rows, nights["c"], strict=True)]
    assert np.mean(hits) == accuracy > 0.9


@pytest.mark.parametrize("batcher", ["recordings", "stream"])
def test_state_is_carried_across_windows(tmp_path, command, in_process, random, batcher):
    """Each step's class is the sign of the step before, so each window's first needs the state."""
    lengths = {"train": [900, 431, 1, 1200], "test": [90, 3, 250, 41, 77]}
    for split, each in lengths.items():
        for index, length in enumerate(each):
            x = random.choice([-1.0, 1.0], (length, 1)) * 10 + 100 * index
            np.savez(tmp_path / f"{split}{index}", x=x, y=[-1, *(x[:-1, 0] > 100 * index)])
        in_process(
            "import", "npz", *sorted(tmp_path.glob(f"{split}*.npz")), "--sequence", "-o", split
        )
    settings = "batch.length=2", "train.epochs=4", "optimizer.lr=0.01", f"batch.batcher={batcher}"
    command(*training("sleep-features", *settings), ranks=3)
    result = summary(tmp_path / "run")
    assert (result["samples"], result["test"]["samples"]) == (4 * 2532, 461 - 5)
    assert result["test"]["accuracy"] > 0.98

    # Walking a recording in windows beside others gives what one unbroken pass over it does.
    in_process("predict", "run", "test", "test2.npz", "-o", "out.csv")
    rows = [row["prediction"] for row in predicted(tmp_path)]
    assert rows[93:343] == rows[461:]
    model, x = load_model(tmp_path / "run/best.h5"), np.load(tmp_path / "test2.npz")["x"]
    whole = Batch((x - x.mean()) / x.std(), lengths=[250])
    expected = torch.cat(Twin(architecture_of(model.spec), model.state).eval()(whole))
    assert_close(api.load(tmp_path / "run").outputs(x), expected, 1e-4)


def test_images_are_learnt_from_folders(tmp_path, command, in_process, random):
    for index in range(260):
        pixels, name = (
            random.integers(120, size=(20, 20, 3), dtype=np.uint8),
            ("rows", "columns")[index % 2],
        )
        (pixels if name == "rows" else pixels.swapaxes(0, 1))[index % 5 :: 5] += 120
        folder = tmp_path / ("train-files" if index < 200 else "test-files") / name
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    for split in "train", "test":
        in_process("import", "images", f"{split}-files", "--size=16", "-o", split)
    command(*training("cnn", "batch.size=16"), ranks=3)
    assert summary(tmp_path / "run")["test"]["accuracy"] > 0.95
    in_process("predict", "run", "test-files/rows/200.png", "test-files/columns", "-o", "out.csv")
    assert [row["prediction"] for row in predicted(tmp_path)] == ["rows"] + ["columns"] * 30
    with pytest.raises(api.UserError, match="not an image"):
        in_process("predict", "run", "run/train.log", "-o", "x")


def test_the_layers_in_the_manual_plug_in(tmp_path, command, data):
    shutil.copy(ROOT / "examples/my_layers.py", tmp_path)
    for split in "train", "test":
        shutil.copytree(data / split, tmp_path / split)
    kinds = '{ type = "connected", size = 8 }, { type = "sine" }, { type = "residual" }'
    (tmp_path / "own.toml").write_text(f'layers = [{kinds}, {{ type = "connected" }}]')
    command(*training("own.toml", "train.epochs=15"), "--plugin=my_layers.py", "-n3")
    result = summary(tmp_path / "run")["test"]
    assert result["accuracy"] > 0.9
    assert (
        json.loads(command("evaluate", "run", "test", "--json", "--plugin=my_layers.py")) == result
    )
    assert "needs --plugin" in refusal(hpcdl("evaluate", "run", "test", cwd=tmp_path))
