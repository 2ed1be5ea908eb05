"""The classes in a table's column. They keep their spelling: 345.1 and 345.10 are two codes."""

import re
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from hpcdl.data.account import Account
from hpcdl.data.labels import MOST_CLASSES
from hpcdl.native.backends.base import HostArray
from hpcdl.text import tidy

_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+")


class ClassNames:
    """Undoes only what a spreadsheet does to a whole column: 3 as 3.0, and 0.5 as 0,5."""

    def __init__(
        self, cells: Collection[str], mark: str | None, account: Account, noun: str = "classes"
    ) -> None:
        names = {
            text: text.replace(",", ".") if mark == "," and _DECIMAL_COMMA.fullmatch(text) else text
            for text in map(tidy, cells)
        }
        wholes = {text: found for text, name in names.items() if (found := _WHOLE.fullmatch(name))}
        endings = {found[2] for found in wholes.values() if found[2]}
        self._are_numbers = (
            len(wholes) == len(names) and len(cells) <= MOST_CLASSES and len(endings) < 2
        )
        self._names = {k: found[1] for k, found in wholes.items()} if self._are_numbers else names

        spellings = defaultdict(set)
        for cell in cells:
            spellings[self._names[tidy(cell)]].add(cell.strip())
        for name, written in sorted(spellings.items()):
            if written != {name}:
                place = f"{' and '.join(map(repr, sorted(written)))} as {name!r}"
                account.changed(f"{noun} {'merged' if len(written) > 1 else 'respelt'}", place)

    def name(self, text: str) -> str:
        return self._names.get(text, text)

    def labels(self, texts: list[str | None]) -> HostArray:
        """Masked where one is None."""
        names = np.array(["0" if text is None else self.name(text) for text in texts])
        labels = names.astype(np.int64) if self._are_numbers else names
        return np.ma.masked_array(labels, [text is None for text in texts])
