"""The settings that a sweep searches: a list of values or a range for each key."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from msgspec import Struct

from hpcdl.config import parse_value
from hpcdl.errors import UserError

# These keys decide how trials are compared, or have no effect on what they learn.
NOT_TRIED = (
    "validation.fraction",
    "validation.metric",
    "validation.mode",
    "checkpoint.",
    "faults.",
    "slurm.",
)


class Range(Struct, frozen=True):
    """Includes both ends. Its values are whole numbers if both ends are."""

    low: int | float
    high: int | float
    log: bool = False

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


Space: TypeAlias = dict[str, list[Any] | Range]


def parse_space(tries: Mapping[str, Any], fixed: Iterable[str]) -> Space:
    """Each value of `tries` is a list, or text as in --try. `fixed` has the keys of --set."""
    if not tries:
        raise UserError("a sweep needs something to try, as in --try optimizer.lr=0.01,0.1.")
    for key in tries:
        if key in fixed:
            raise UserError(f"{key} is in both --set and --try. Remove one.")
        if key.startswith(NOT_TRIED):
            raise UserError(f"--try: {key} must be the same in all trials. Give it with --set.")
    return {key: _parsed(key, values) for key, values in tries.items()}


def _parsed(key: str, given: Any) -> list[Any] | Range:
    if not isinstance(given, str):
        listed = given if isinstance(given, Iterable) else [given]
        values = [each.tolist() if hasattr(each, "tolist") else each for each in listed]
    elif re.match(r"[-+]?\.?\d[^\"']*:", given):
        return _range(key, given)
    elif not isinstance(values := parse_value(f"[{given}]"), list):
        values = [parse_value(each.strip()) for each in given.split(",")]
    if not values or "" in values:
        raise UserError(f"--try: {key} has an empty value. Write it as {key}=V1,V2.")
    if repeated := [each for place, each in enumerate(values) if each in values[:place]]:
        hint = " Write numbers with a decimal point." if repeated[0] == 0 else ""
        raise UserError(f"--try: {key} has {repeated[0]!r} twice.{hint}")
    return values


def _range(key: str, text: str) -> Range:
    parts = [each.strip() for each in text.split(":")]
    ends, scale = [*map(parse_value, parts[:2])], [each.lower() for each in parts[2:]]
    are_numbers = all(type(each) in (int, float) and abs(each) < 1e38 for each in ends)
    if not are_numbers or scale not in ([], ["log"]):
        raise UserError(f"--try: {key}={text} is not LOW:HIGH or LOW:HIGH:log, with two numbers.")
    if ends[0] >= ends[1] or (scale and ends[0] <= 0):
        raise UserError(f"--try: {key}={text} needs LOW below HIGH, and for log above 0.")
    return Range(ends[0], ends[1], bool(scale))


def values_to_check(values: list[Any] | Range) -> list[Any]:
    """Every value of a list, or the two ends of a range."""
    return values if isinstance(values, list) else [values.low, values.high]


def grid_size(space: Space) -> int | None:
    """The number of combinations, or None if the space has a range."""
    lists = [each for each in space.values() if isinstance(each, list)]
    return math.prod(map(len, lists)) if len(lists) == len(space) else None


def grid_point(space: Space, number: int) -> dict[str, Any]:
    """The combination with this number. The last key changes fastest."""
    point = {}
    for key in reversed(space):
        number, place = divmod(number, len(values := values_to_check(space[key])))
        point[key] = values[place]
    return dict(reversed(point.items()))
