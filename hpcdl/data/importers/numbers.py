"""Parses the numbers in a table's cells, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Iterable

# 1,234 could be a little over one or a little over a thousand.
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_COMMA = re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][+-]?\d+)?")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, ']\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. ']\d{3})+(,\d*)?"),
}
_PLAIN_SIGNS = str.maketrans({"\u2212": "-", "\xa0": " ", "\u202f": " ", "\u2019": "'"})
FLOAT32_MAX = 3.4028234e38


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that these cells use, or None if they are ambiguous."""
    for cell in cells:
        cell = cell.strip().translate(_PLAIN_SIGNS)
        if _COMMA.fullmatch(cell) and not _EITHER_WAY.fullmatch(cell):
            return ","
        if "." in cell and not has_thousands_points(cell) and parse_number(cell, ".") is not None:
            return "."
    return None


def has_thousands_points(cell: str) -> bool:
    """Return whether the cell, like 1.234, is also valid in a file with decimal commas."""
    return "." in cell and bool(_GROUPED[","].fullmatch(cell.strip().translate(_PLAIN_SIGNS)))


def parse_number(cell: str, mark: str | None) -> float | None:
    """Return the cell's value if it is a finite float32. Without a `mark`, commas are invalid."""
    cell = cell.strip().translate(_PLAIN_SIGNS)
    if mark and _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^\d+\-{mark}]", "", cell)
    if "_" in cell or (mark == "," and "." in cell):
        return None
    try:
        number = float(cell.replace(",", ".") if mark == "," else cell)
    except ValueError:
        return {"true": 1.0, "false": 0.0}.get(cell.lower())
    return number if math.fabs(number) <= FLOAT32_MAX else None


def is_number(cell: str) -> bool:
    """Return whether the cell is a number under either decimal mark."""
    return any(parse_number(cell, mark) is not None for mark in ".,")
