"""What passes between a user's script and the supervisor that started it.

The supervisor cannot know the run's folder, and under ULFM a launcher's status says nothing of the
script. So it names a folder of notes, in which rank 0 leaves both.
"""

import atexit
import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from hpcdl.config import load_config
from hpcdl.errors import UserError
from hpcdl.files import draft_path, explained

NOTES_VARIABLE, SETTINGS_VARIABLE = "HPCDL_SUPERVISOR", "HPCDL_SET"
RUN, STATUS = "run", "status"  # a link to the folder, and how rank 0 ended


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


def note_run(run: Path) -> None:
    if folder := os.environ.get(NOTES_VARIABLE):
        link = Path(folder, RUN)
        with suppress(
            OSError
        ):  # on another host than the supervisor, which then goes by the status
            (draft := draft_path(link)).symlink_to(run.absolute())
            draft.replace(link)
        _note_status_at_exit(Path(folder, STATUS))


@cache
def _note_status_at_exit(path: Path) -> None:
    def note() -> None:
        error = getattr(sys, "last_value", None)
        with suppress(OSError):
            path.write_text(str(getattr(error, "exit_status", 1) if error else 0))

    atexit.register(note)
