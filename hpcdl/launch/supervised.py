"""How a user's script is started, and given the --set options of the command that starts it."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpcdl.config import load_config
from hpcdl.errors import UserError
from hpcdl.files import explained

SETTINGS_VARIABLE = "HPCDL_SET"


def script_command(script: Path, arguments: Sequence[str]) -> list[str]:
    """Refuses a script that could not even start."""
    with explained("read", script):
        text = script.read_bytes()
    try:
        compile(text, script, "exec")
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{script} is not a Python script: {error}.") from error
    return [sys.executable, str(script), *arguments]


def settings_text(overrides: Mapping[str, Any]) -> str:
    """For `SETTINGS_VARIABLE`, once they are checked."""
    load_config({}, overrides)
    return json.dumps(overrides)


def given_settings() -> dict[str, Any]:
    """The --set options of `hpcdl run` or `submit`."""
    return dict(json.loads(os.environ.get(SETTINGS_VARIABLE, "{}")))
