"""The commands, as a user strings them together."""

import csv
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import hpcdl as api
from hpcdl.mpi.launcher import mpiexec_command
from hpcdl.study.predictions import as_text
from tests.cli.in_process import in_process
from tests.support import blobs, events, hpcdl, python, refusal, succeeded, summary, train

NO_MPI = "import sys; sys.modules['mpi4py'] = None"


def test_a_table_becomes_predictions_with_no_mpi(tmp_path):
    x, y = blobs(600)
    names = np.array(["[red]", 'a, "b"', "ç"])[np.sort(y)]
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        rows = ([*row, name] for row, name in zip(x[np.argsort(y)], names, strict=True))
        csv.writer(file).writerows([[*"abcdefg", "kind"], *rows])
    # One process runs them all, and keeps each command's output in the file that is named first.
    commands = {
        "imported": "import csv a.csv --label kind -o set",
        "unlabelled": "import csv a.csv --no-labels --drop kind -o new",
        "dataset": "inspect set --json",
        "mlp.toml": "init mlp",
        "trained": "train mlp.toml --data set --out run --set train.device=cpu",
        "metrics": "evaluate run set --json",
        "predicted": "predict run new -o out.csv",
        "inspected": "inspect run",
    }
    program = f"""
        {NO_MPI}
        from contextlib import redirect_stdout
        from hpcdl.cli import main
        for name, command in {commands}.items():
            sys.argv[1:] = command.split()
            with open(name, "w", encoding="utf-8") as file, redirect_stdout(file):
                main()
    """
    succeeded(python(program, cwd=tmp_path))
    printed = {name: (tmp_path / name).read_text(encoding="utf-8") for name in commands}
    assert "[red] (" in printed["imported"]
    assert json.loads(printed["dataset"])["samples"] == 600

    metrics = json.loads(printed["metrics"])
    with (tmp_path / "out.csv").open(encoding="utf-8") as file:
        predictions = [row["prediction"] for row in csv.DictReader(file)]
    assert metrics["accuracy"] == np.mean(predictions == names) > 0.95
    assert "finished, 3,000 samples" in printed["inspected"]
    assert "has no labels" in refusal(in_process("evaluate", "run", "new", cwd=tmp_path))


def test_a_run_leaves_its_config_log_events_and_models(data, tmp_path):
    printed = succeeded(train(data, tmp_path, "optimizer.lr=.02", splits=["valid"]))
    names = {"best.h5", "final.h5", "config.toml", "events.jsonl", "summary.json", "train.log"}
    assert {path.name for path in tmp_path.iterdir()} == names | {".lock", "checkpoints"}
    assert "lr = 0.02\n" in (tmp_path / "config.toml").read_text()
    log = (tmp_path / "train.log").read_text()
    assert "\x1b" not in printed + log
    assert all(f"epoch {epoch}.0/3  loss" in log for epoch in (1, 2, 3))
    assert log.count("true \\ predicted") == 3
    assert events(tmp_path, "progress")[-1]["samples"] == 3003
    best = max(each["metrics"]["accuracy"] for each in events(tmp_path, "evaluation"))
    assert summary(tmp_path)["valid"]["accuracy"] == best
    assert "test" not in summary(tmp_path)

    again = "train", data / "small.toml", "--data", data / "train", "--out", tmp_path
    before = (tmp_path / "summary.json").read_bytes()
    assert "already exists" in refusal(in_process(*again))
    assert (tmp_path / "summary.json").read_bytes() == before


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_terminal_gets_a_progress_bar(data, tmp_path, ranks):
    command = [*(mpiexec_command(ranks) if ranks else []), sys.executable, "-m", "hpcdl", "train"]
    command += [data / "small.toml", "--data", data / "train", "--out", tmp_path]
    screen, terminal = pty.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
    env = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    with subprocess.Popen(["timeout", "100", *command], env=env, **streams) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how Linux reports that the other end has closed
            while block := os.read(screen, 4096):
                shown += block
    os.close(screen)
    assert process.returncode == 0
    bars = [line for line in shown.decode().splitlines() if "━" in line]
    assert all(words in bars[-1] for words in ("100%", "loss", "samples/s", "left"))


def test_the_python_interface_regresses_in_the_users_units(tmp_path, random):
    x = random.normal(size=(2000, 3)) * [1, 1000, 0]
    y = 300_000 + 5000 * x[:, 0] - 4 * x[:, 1]
    with api.ShardWriter(tmp_path / "set") as writer:
        writer.append(x, y)
    overrides = {"validation.fraction": 0.1, "train.device": "cpu"}
    result = api.train(
        "teacher", tmp_path / "set", tmp_path / "run", overrides=overrides, quiet=True
    )
    assert result == summary(tmp_path / "run")
    assert (result["samples"], result["valid"]["samples"]) == (18_000, 200)
    assert result["valid"]["r2"] > 0.98
    assert np.abs(api.load(tmp_path / "run").predict(x) - y).mean() < 500


def test_one_process_repeats_bit_for_bit_and_follows_the_seed(data, tmp_path):
    def outputs(name, seed):
        api.train(
            data / "small.toml", data / "train", tmp_path / name, overrides={"train.seed": seed}
        )
        return api.load(tmp_path / name).outputs(blobs(5)[0]).tobytes()

    assert outputs("a", 1) == outputs("b", 1) != outputs("c", 2)


def test_a_damaged_model_is_named(data, tmp_path):
    api.train(data / "small.toml", data / "train", tmp_path, quiet=True)
    (tmp_path / "best.h5").write_bytes((tmp_path / "best.h5").read_bytes()[:3000])
    with pytest.raises(api.UserError, match=r"best\.h5 is damaged"):
        api.load(tmp_path)


def test_labels_stay_text_in_a_spreadsheet():
    assert [as_text(cell) for cell in ("=1+1", "@x", "-1.5", "+")] == ["'=1+1", "'@x", "-1.5", "+"]


@pytest.mark.slow
def test_the_demo_runs_in_one_process_without_mpi(tmp_path):
    assert "one process" in succeeded(hpcdl("demo", cwd=tmp_path, before=NO_MPI))
    assert summary(tmp_path / "demo-run")["test"]["r2"] > 0.95


def test_help_loads_nothing_heavy():
    code = "import sys, hpcdl.cli; print({'numpy', 'h5py', 'mpi4py', 'pycuda'} & set(sys.modules))"
    assert succeeded(python(code)) == "set()\n"


def test_an_unknown_recipe_gets_a_suggestion():
    assert "Did you mean 'teacher'?" in refusal(in_process("init", "teachr"))
