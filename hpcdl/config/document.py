"""A config file's text: its limits, its syntax, and the line that a key is on."""

import re
import tomllib
import unicodedata
from bisect import bisect_left
from pathlib import Path
from typing import Any

from hpcdl.errors import UserError
from hpcdl.files import explained, open_text

MOST_BYTES = 1 << 20
MOST_NESTING = 32

_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?|#.*""")
# tomllib's time and memory grow with the square of a dotted key's depth.
_TOO_DEEP = re.compile(r"(\.[^.,=\n]*+){33}|([\[{][^][{}]*+){33}")
_CURES = {
    r"=\s*[+-]?\d+,\d": "Write numbers with a decimal point, and no commas.",
    "[\u2018\u2019\u201c-\u201e]": "Write straight quotes.",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
}


def read_toml(path: Path) -> dict[str, Any]:
    text = _text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        cure = next((cure for fault, cure in _CURES.items() if re.search(fault, line)), "")
        raise UserError(f"{path} is not valid TOML: {error}. {cure}".rstrip()) from error


def line_of(path: Path, key: str) -> int | None:
    """tomllib keeps no places, so this finds the mention whose renaming makes the key vanish."""
    text, parts = _text(path), key.split(".")
    name = re.compile(rf"(?<![\w-]){re.escape(parts[-1])}(?=[\"']?[ \t]*[=.\]])")
    ends = [mention.end() for mention in name.finditer(text)]

    def vanishes(renamed: int) -> bool:
        try:
            node: Any = tomllib.loads(name.sub(r"\g<0>--", text, renamed) if renamed else text)
            for part in parts:
                node = node[int(part) if isinstance(node, list) else part]
        except (LookupError, TypeError, ValueError, RecursionError):
            return True
        return False

    renamed = bisect_left(range(len(ends) + 1), True, key=vanishes)
    return text.count("\n", 0, ends[renamed - 1]) + 1 if 0 < renamed <= len(ends) else None


def _text(path: Path) -> str:
    with explained("read", path):
        if path.stat().st_size > MOST_BYTES:
            raise UserError(
                f"{path} is too long for a config, whose limit is {MOST_BYTES >> 20} MiB. "
                "`hpcdl init mlp` prints one."
            )
    with open_text(path) as file:
        # As class names are stored: text that was pasted often has other spaces and accents.
        text = unicodedata.normalize("NFC", file.read()).replace("\xa0", " ")
    if deep := _TOO_DEEP.search(_STRING_OR_COMMENT.sub("", text)):
        line = deep.string.count("\n", 0, deep.start()) + 1
        raise UserError(f"{path}: line {line} nests over the limit of {MOST_NESTING} levels.")
    return text
