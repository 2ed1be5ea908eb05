"""Builds the command for a user's script, and passes --set options to it in a variable."""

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


def script_command(
    script: Path, arguments: Sequence[str], group_size: int | None = None
) -> list[str]:
    """Compiles the script first, so that a syntax error is reported once and not by every rank."""
    with explained("read", script):
        text = script.read_bytes()
    try:
        compile(text, script, "exec")
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{script} is not a Python script: {error}.") from error
    starter = ["-P", "-m", "hpcdl.cli.group_rank", str(group_size)] if group_size else []
    return [sys.executable, *starter, str(script), *arguments]


def settings_text(overrides: Mapping[str, Any]) -> str:
    """Checks the overrides, and returns them as the value of `SETTINGS_VARIABLE`."""
    load_config({}, overrides)
    return json.dumps(overrides)


def launcher_overrides() -> dict[str, Any]:
    """In a script: the --set options of the `hpcdl run` or `hpcdl submit` that started it."""
    return dict(json.loads(os.environ.get(SETTINGS_VARIABLE, "{}")))
