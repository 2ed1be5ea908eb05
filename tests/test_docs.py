"""The manual agrees with the code."""

import re
import shlex
from os.path import expandvars
from pathlib import Path

import click
import msgspec
import numpy as np
from click.testing import CliRunner

from hpcdl.cli import hpcdl
from hpcdl.config import Config
from hpcdl.nn.layers.registry import LAYERS
from hpcdl.recipes import recipes
from tests.support import ROOT, blobs, python, succeeded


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


def test_the_python_examples_run(tmp_path):
    training, study, _ = blocks("python.md", "python")  # test_studies.py plugs the layers in
    accuracy, predictions = succeeded(python(training, cwd=tmp_path)).splitlines()[-2:]
    assert float(accuracy) > 0.9
    assert predictions == "['left' 'left' 'right']"
    lines = succeeded(python(study, cwd=tmp_path)).splitlines()
    assert lines[2].startswith("| study |   2,400 |")
    assert float(lines[-1]) > 0.8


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
        result = CliRunner().invoke(hpcdl, words + ["--set=train.epochs=1"] * ("crossval" in words))
        assert result.exit_code == 0, (words, result.output, result.exception)
    assert Path("array/fold-2-seed-1/scores.json").exists()
    assert all(Path(name).stat().st_size for name in ("report.html", "table.tex", "stages.csv"))


def test_every_command_in_the_manual_has_its_options():
    pages = ROOT / "README.md", *ROOT.glob("docs/*.md")
    for arguments in commands("\n".join(each.read_text() for each in pages)):
        command = hpcdl
        while isinstance(command, click.Group):
            command = command.commands[arguments.pop(0)]
        known = {name for each in command.params for name in each.opts + each.secondary_opts}
        used = {word.strip("[]").partition("=")[0] for word in arguments}
        assert {word for word in used if re.fullmatch("--?[a-z-]+", word)} <= known, arguments


def test_every_key_layer_and_recipe_is_in_the_manual():
    tables = msgspec.to_builtins(Config())
    keys = [(name, key) for name, table in tables.items() for key in table]
    text = page("training.md")
    assert [each for each in keys if not re.search(r"`{}\.(.*`\.)?{}`".format(*each), text)] == []
    assert [name for name in LAYERS if f"`{name}`" not in text] == []
    assert [name for name in recipes() if f"| `{name}` |" not in page("recipes.md")] == []
