"""Errors that are shown to the user as one message, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class HpcdlError(Exception):
    """A failure that hpcdl can explain, such as a loss that became NaN."""

    exit_status = 1
    is_on_every_rank = False
    blames_settings = False  # other settings may work, so a sweep continues
    is_crash = False  # it stands for another exception, which has been printed, or a stuck rank


class UserError(HpcdlError):
    """Bad usage, config or data. The message says where the fault is and how to fix it."""

    exit_status = 2


class Interrupted(HpcdlError):
    """The run stopped at a checkpoint, and can be continued with --resume."""

    exit_status = 75


class Finished(HpcdlError):
    """A script was started again, but the run that it asks for has already finished."""

    exit_status = 0


class WriteError(UserError):
    """The output cannot be written, so skipping a bad input file would not help."""


class DataWarning(UserWarning):
    """Something in the data may make a score or a prediction misleading."""


@contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Add `place` to the start of the message of any UserError raised in the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}{error}") from error


class PeersLeft(Exception):
    """A collective among the workers has been called off, since the server has lost one of them."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice to `word`, or lists the choices."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Choose from: {some(by_lower_case.values())}."


def some(names: Iterable[str], most: int = 12) -> str:
    """Join names with commas, leaving out those after the first `most`."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install the extra that provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{module} is not installed. In the hpcdl checkout, run: pip install '.[{extra}]'"
        ) from error
