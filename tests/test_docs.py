"""The manual agrees with the code."""

import gzip
import re
import shlex
import sys
from os.path import expandvars
from pathlib import Path

import click
import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

from hpcdl.cli import hpcdl
from hpcdl.config import Config
from hpcdl.mpi.launcher import mpiexec_command
from hpcdl.native.layers.registry import LAYERS
from hpcdl.recipes import recipes
from tests.data.test_importers import idx
from tests.reference_pages import pages
from tests.support import ROOT, blobs, run, succeeded, user_environment

NAMING = "pytorch.md", "pytorch-models.md", "sweeps.md", "targets.md"


def page(name):
    return (ROOT / "docs" / name).read_text()


def blocks(name, language):
    return re.findall(f"```{language}\n(.*?)```", page(name), re.DOTALL)


def commands(text):
    """The arguments of each indented line that runs hpcdl."""
    lines = re.findall(r"^    (?:mpirun .*? |srun .*? )?hpcdl (.*)", text.replace("\\\n", ""), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def expanded(word):
    return sorted(map(str, Path().glob(word))) if "*" in word else [expandvars(word)]


def example(name, *arguments, ranks=None, **options):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return succeeded(run([*(mpiexec_command(ranks) if ranks else []), *command], **options))


def test_the_python_examples_run(tmp_path):
    accuracy, predictions = example("train_on_arrays.py", cwd=tmp_path).splitlines()[-2:]
    assert float(accuracy) > 0.9
    assert predictions == "['left' 'left' 'right']"
    lines = example("cross_validate.py", cwd=tmp_path).splitlines()
    assert lines[2].startswith("| study |   2,400 |")
    assert float(lines[-1]) > 0.8
    words = example("train_with_mpi.py", "train", "big", ranks=3, cwd=tmp_path).splitlines()[-1]
    assert words.startswith("2 workers") and float(words.split()[-1]) > 0.9


@pytest.mark.slow
def test_the_examples_of_sweeps_and_targets_run(tmp_path):
    """On little made-up data."""
    for subject in range(5):
        np.savez(
            tmp_path / f"SC40{subject}1E0.npz", **dict(zip("xy", blobs(30, subject), strict=True))
        )
    assert "Compared with default" in example("sweep_sleep.py", ".", "2", "1", cwd=tmp_path)
    rows = (
        f"{x[0]},{'uv'[int(x[1] > 40)]},{'bad' if y == 1 else 'good'}\n"
        for x, y in zip(*blobs(300), strict=True)
    )
    (tmp_path / "table.csv").write_text("a,b,y\n" + "".join(rows))
    lines = example("rare_class.py", "table.csv", "y", "bad", "1", cwd=tmp_path).splitlines()
    assert lines[1].startswith("hpcdl") and float(lines[1].split()[1]) > 0.7
    mean, _, ours = example("heat_surrogate.py", "200", "3", cwd=tmp_path).splitlines()[-3:]
    assert float(ours.split()[-1]) < float(mean.split()[-1])


def test_the_manual_shows_each_example_as_it_is():
    """The long ones are only named."""
    shown = blocks("python.md", "python") + blocks("models.md", "python")
    named = re.findall(r"`examples/(\w+\.py)`", "".join(map(page, NAMING)))
    shown += [(ROOT / "examples" / name).read_text() for name in set(named)]
    assert sorted(shown) == sorted(each.read_text() for each in ROOT.glob("examples/*.py"))


def test_the_reference_is_fresh():
    assert {name: page(name) for name in pages()} == pages(), "run `make reference`"


def test_the_tutorial_runs(tmp_path):
    """On a few made-up images, under Fashion-MNIST's names."""
    y = np.arange(200, dtype=np.uint8) % 2
    x = (
        np.random.default_rng(0).integers(99, size=(200, 4, 4), dtype=np.uint8)
        + 99 * y[:, None, None]
    )
    for split in "train", "t10k":
        for name, values in ("images-idx3", x), ("labels-idx1", y):
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(idx(values)))
    script = "\n".join(
        re.findall(r"^    (hpcdl .*)", page("tutorial.md").replace("\\\n", ""), re.M)
    )
    env = user_environment() | {"F": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    assert "#SBATCH --nodes=2" in succeeded(run(["bash", "-ec", script], env=env, cwd=tmp_path))
    assert "Validation accuracy" in (tmp_path / "report.html").read_text()


def test_the_examples_of_studies_run(tmp_path, monkeypatch):
    """In this process, and with one epoch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hpcdl.cli.studies.listen", lambda: None)  # pytest keeps its Ctrl-C
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "7")
    Path("features").mkdir()
    for night in range(10):
        x, y = blobs(12, night)
        np.savez(f"features/SC40{night // 2}{night % 2}.npz", x=x, y=y)
    Path("folds.json").write_text(*blocks("studies.md", "json"))
    for arguments in commands(page("studies.md")):
        words = [w for each in arguments for w in expanded(each)]
        quick = ["--set=train.epochs=1", "--set=train.device=cpu"]  # not the stand-in for a GPU
        result = CliRunner().invoke(hpcdl, words + quick * ("crossval" in words))
        assert result.exit_code == 0, (words, result.output, result.exception)
    assert Path("array/fold-2-seed-1/scores.json").exists()
    assert all(Path(name).stat().st_size for name in ("report.html", "table.tex", "stages.csv"))


def test_every_command_in_the_manual_has_its_options():
    paths = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/commands.md"}
    for arguments in commands("\n".join(each.read_text() for each in paths)):
        command = hpcdl
        while isinstance(command, click.Group):
            command = command.commands[arguments.pop(0)]
        if "--" in arguments or command.name == "run":  # the rest is a script's own
            ends = [
                word == "--" or (command.name, word[-3:]) == ("run", ".py") for word in arguments
            ]
            arguments = arguments[: ends.index(True)]
        known = {name for each in command.params for name in each.opts + each.secondary_opts}
        used = {word.strip("[]").partition("=")[0] for word in arguments}
        assert {word for word in used if re.fullmatch("--?[a-z-]+", word)} <= known, arguments


def test_every_key_layer_and_recipe_is_in_the_manual():
    tables = msgspec.to_builtins(Config())
    keys = [(name, key) for name, table in tables.items() for key in table]
    text = page("config.md")
    assert [each for each in keys if not re.search(r"`{}\.(.*`\.)?{}`".format(*each), text)] == []
    assert [name for name in LAYERS if f"`{name}`" not in text] == []
    assert [name for name in recipes() if f"| `{name}` |" not in page("recipes.md")] == []
