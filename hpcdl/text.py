"""Users' names and other text: to compare, to store, and to show."""

import unicodedata
from collections.abc import Sequence

from rich.cells import cell_len


def printable(text: str) -> str:
    """Users' names must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def storable(name: str) -> str:
    """A file's name need not be valid UTF-8, but JSON must be."""
    return name.encode(errors="backslashreplace").decode()


def tidy(cell: str) -> str:
    """Runs of any kind of space become one, and an accent has one spelling."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.replace("\ufeff", "").replace("\u200b", ""))
    return " ".join(cell.split())


def column_key(name: str) -> str:
    """Equal for the spellings of one name."""
    return " ".join(tidy(name).casefold().replace("_", " ").replace("-", " ").split())


def aligned(rows: Sequence[Sequence[str]], left: int = 0, separator: str = "  ") -> list[str]:
    """A table's lines. Its first `left` columns are set to the left, and the rest to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column < left else gap + cell

    return [separator.join(padded(*each) for each in enumerate(row)) for row in rows]
