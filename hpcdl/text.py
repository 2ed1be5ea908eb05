"""Helpers for comparing, storing and displaying text that comes from users."""

import sys
import unicodedata
from collections.abc import Sequence


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot send commands to the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def storable(name: str) -> str:
    """Escape the parts of a file name that are not valid UTF-8, so that JSON can hold it."""
    return name.encode(errors="backslashreplace").decode()


def tidy(cell: str) -> str:
    """Collapse each run of white space to one space, and normalise accents to NFC."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.replace("\ufeff", "").replace("\u200b", ""))
    return " ".join(cell.split())


def column_key(name: str) -> str:
    """Return a key that ignores letter case, spacing, hyphens and underscores."""
    return " ".join(tidy(name).casefold().replace("_", " ").replace("-", " ").split())


def aligned(rows: Sequence[Sequence[str]], left: int = 0, separator: str = "  ") -> list[str]:
    """Format a table as lines, with the first `left` columns left-aligned and the rest right."""
    if not rows:
        return []
    # Imported here, since most processes never print a table.
    from rich.align import Align
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid()
    is_used = [any(column) for column in zip(*rows, strict=True)]  # rich pads an empty column
    for row in rows:
        cells: list[Align | Text] = []
        for column, cell in enumerate(row):
            if column:
                cells.append(Text(separator))
            if is_used[column]:
                cells.append(Align(Text(cell), "left" if column < left else "right"))
        table.add_row(*cells)
    lines = Console(width=sys.maxsize, height=1).render_lines(table, pad=False)
    return ["".join(segment.text for segment in line) for line in lines]
