"""The manual agrees with the code."""

import re

import msgspec

from hpcdl.config import Config
from hpcdl.nn.layers.registry import LAYERS
from hpcdl.recipes import recipes
from tests.support import ROOT, python, succeeded


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_python_example_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", page("python.md"), re.DOTALL)[1]
    accuracy, predictions = succeeded(python(code, cwd=tmp_path)).splitlines()[-2:]
    assert float(accuracy) > 0.9
    assert predictions == "['left' 'left' 'right']"


def test_every_key_layer_and_recipe_is_in_the_manual():
    tables = msgspec.to_builtins(Config())
    keys = [(name, key) for name, table in tables.items() for key in table]
    text = page("training.md")
    assert [each for each in keys if not re.search(r"`{}\.(.*`\.)?{}`".format(*each), text)] == []
    assert [name for name in LAYERS if f"`{name}`" not in text] == []
    assert [name for name in recipes() if f"| `{name}` |" not in page("recipes.md")] == []
