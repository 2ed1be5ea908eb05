"""What an import read, and what it left out or changed. A dataset's manifest keeps it."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from hpcdl.text import storable

MOST_PLACES, PLACES_SHOWN = 1000, 4

Outcome = Literal["left out", "changed", "warning"]


class Entry(Struct, omit_defaults=True):
    outcome: Outcome
    what: str  # a plural, with the reason
    count: int
    places: list[str]  # such as files, lines or columns
    cure: str = ""

    def __str__(self) -> str:
        distinct = [*dict.fromkeys(self.places)]
        places = ", ".join(distinct[:PLACES_SHOWN] + ["..."] * (len(distinct) > PLACES_SHOWN))
        text = f"{self.what}: {self.count:,}" + f" ({places})" * bool(places)
        return f"{text}. {self.cure}" if self.cure else text


class Account(Struct):
    """A warning is for what may spoil a score. The rest is what was asked for, or harmless."""

    read: dict[str, int] = {}  # such as {"rows": 150}
    entries: list[Entry] = []

    def count(self, what: str, count: int = 1) -> None:
        self.read[what] = self.read.get(what, 0) + count

    def left_out(self, what: str, *places: object, count: int | None = None) -> None:
        """Without a `count`, there is one at each place."""
        self._add("left out", what, places, count)

    def changed(self, what: str, *places: object, count: int | None = None) -> None:
        self._add("changed", what, places, count)

    def warn(self, what: str, *places: object, count: int | None = None, cure: str) -> None:
        self._add("warning", what, places, count, cure)

    def warnings(self) -> list[str]:
        return [str(each) for each in self.entries if each.outcome == "warning"]

    def lines(self) -> list[str]:
        titles = {"left out": "left out", "changed": "changed", "warning": "Warning"}
        return [
            f"{v}: {each}" for k, v in titles.items() for each in self.entries if each.outcome == k
        ]

    def mark(self) -> Callable[[], None]:
        """Gives a function that takes back all that is added from now on."""
        read, sizes = dict(self.read), [(each.count, len(each.places)) for each in self.entries]

        def take_back() -> None:
            self.read = read
            del self.entries[len(sizes) :]
            for entry, (count, places) in zip(self.entries, sizes, strict=True):
                entry.count = count
                del entry.places[places:]

        return take_back

    def _add(
        self,
        outcome: Outcome,
        what: str,
        places: tuple[object, ...],
        count: int | None,
        cure: str = "",
    ) -> None:
        if not (count := len(places) if count is None else int(count)):
            return
        what = storable(what)
        entry = next((e for e in self.entries if (e.outcome, e.what) == (outcome, what)), None)
        if entry is None:
            self.entries.append(entry := Entry(outcome, what, 0, [], storable(cure)))
        entry.count += count
        entry.places += [storable(str(each)) for each in places[: MOST_PLACES - len(entry.places)]]
