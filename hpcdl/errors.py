"""Errors that reach a person as one message, with no traceback."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class HpcdlError(Exception):
    """A failure that hpcdl can explain, such as a loss that became NaN."""

    exit_status = 1
    is_on_every_rank = False
    blames_settings = False  # others may well work, so a sweep goes on


class UserError(HpcdlError):
    """Bad usage, config or data. The message names the file, the place and the cure."""

    exit_status = 2


class Interrupted(HpcdlError):
    """The run stopped at a checkpoint, and goes on from it with --resume."""

    exit_status = 75


class Finished(HpcdlError):
    """A script is run again, and the run that it asks for is one that it has finished."""

    exit_status = 0


class WriteError(UserError):
    """The output cannot be written, which leaving out an input would not cure."""


class DataWarning(UserWarning):
    """Something about the data may spoil a score or a prediction."""


@contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Begins the message of a UserError with where it arose."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}{error}") from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the choice nearest to a misspelt word, or else with the choices."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Choose from: {some(by_lower_case.values())}."


def some(names: Iterable[str], most: int = 12) -> str:
    """A list of names, cut short so that it fits a message."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def import_extra(module: str, extra: str) -> Any:
    """Imports a library that comes with one of hpcdl's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{module} is not installed. In the hpcdl checkout, run: pip install '.[{extra}]'"
        ) from error
