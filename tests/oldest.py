"""Prints the lowest version that the package admits of each dependency, for pip."""

import tomllib

from tests.support import ROOT

project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
for each in *project["dependencies"], *project["optional-dependencies"]["all"]:
    print(each.replace(">=", "=="))
