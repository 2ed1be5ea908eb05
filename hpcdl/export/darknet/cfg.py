"""The text of a .cfg file: sections in brackets, each with lines of key=value."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from hpcdl.errors import UserError, suggest
from hpcdl.files import open_text

MOST_CHARACTERS = 1 << 20
MOST_SECTIONS = 1000
LARGEST_NUMBER = 2**31 - 1
ALIASES = {
    "network": "net",
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "local_avg": "local_avgpool",
    "soft": "softmax",
}
DIVISOR = "input_divisor"  # our own key in [net], which other readers ignore

Number = TypeVar("Number", int, float)


@dataclass
class Section:
    path: Path
    name: str
    line: int
    entries: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # lines and values
    _asked: list[str] = field(default_factory=list)

    def refusal(self, problem: str, key: str | None = None) -> UserError:
        line, subject = self.line, f"[{self.name[:40]}]"
        if key in self.entries:
            line, value = self.entries[key][0]
            subject = f"{key[:40]}={value[:40]} in {subject}"
        return UserError(f"{self.path}, line {line}: {subject} {problem}")

    def text(self, key: str, default: str) -> str:
        self._asked.append(key)
        (_, first), *others = self.entries.get(key, [(self.line, default)])
        for line, value in others:
            if value != first:  # Darknet would take the first, and OpenCV the last
                raise self.refusal(f"has another value on line {line}. Remove one.", key)
        return first

    def number(self, key: str, default: Number, least: int = 1) -> Number:
        try:
            value = type(default)(self.text(key, str(default)))
            if least <= value <= LARGEST_NUMBER or key not in self.entries:
                return value
        except ValueError:
            pass
        kind = "a whole number" if isinstance(default, int) else "a number, with a decimal point,"
        raise self.refusal(f"must be {kind} from {least} to {LARGEST_NUMBER:,}.", key)

    def refuse_others(self, neutral: Mapping[str, float | None]) -> None:
        """Rejects each unread key, unless it has its `neutral` value. None allows any value."""
        for key in [key for key in self.entries if key not in self._asked]:
            if key not in neutral:
                known = suggest(key, [*self._asked, *neutral])
                raise self.refusal(f"is not an option that hpcdl knows. {known}", key)
            if neutral[key] is not None and self.number(key, 0.0, least=0) != neutral[key]:
                raise self.refusal(f"is not supported: hpcdl has only {key}={neutral[key]}.", key)


def read_lines(path: Path) -> list[str]:
    with open_text(path) as file:
        text = file.read(MOST_CHARACTERS + 1)
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"{path} is over the limit of {MOST_CHARACTERS:,} characters.")
    return text.split("\n")


def read_sections(path: Path) -> list[Section]:
    """Parses a cfg, which starts with [net]. Spaces are ignored, and # and ; start comments."""
    sections: list[Section] = []
    for number, line in enumerate(read_lines(path), 1):
        text = re.sub(r"[#;].*|\s", "", line).lower()
        key, equals, value = text.partition("=")
        if text.startswith("[") and text.endswith("]"):
            sections.append(Section(path, ALIASES.get(text[1:-1], text[1:-1]), number))
        elif sections and key and equals:
            sections[-1].entries.setdefault(key, []).append((number, value))
        elif text:
            wanted = "a [section] or key=value" if sections else "the [net] that starts a cfg"
            raise UserError(f"{path}, line {number}: {line.strip()[:40]!r} is not {wanted}.")
        if len(sections) > MOST_SECTIONS:
            raise sections[-1].refusal(f"is past the limit of {MOST_SECTIONS:,} sections.")
    if not sections:
        raise UserError(f"{path} has no sections. A Darknet cfg starts with [net].")
    if sections[0].name != "net":
        raise sections[0].refusal("comes first, but a Darknet cfg starts with [net].")
    return sections


def section_text(name: str, options: Mapping[str, object]) -> str:
    return "".join([f"[{name}]\n", *(f"{key}={value}\n" for key, value in options.items())])
