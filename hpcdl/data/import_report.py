"""The report of what an import read, left out or changed. It is stored in the manifest."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Literal

from msgspec import Struct

from hpcdl.errors import UserError
from hpcdl.text import storable

MOST_PLACES, PLACES_SHOWN = 1000, 4

Outcome = Literal["left out", "changed", "warning"]

accepts_warnings = ContextVar("accepts_warnings", default=False)


class Entry(Struct, omit_defaults=True):
    """One line of the report."""

    outcome: Outcome
    what: str  # a plural noun with the reason, such as "files mixed to mono"
    count: int
    places: list[str]  # such as files, lines or columns
    cure: str = ""

    def __str__(self) -> str:
        text = f"{self.what}: {self.count:,}"
        if places := list(dict.fromkeys(self.places)):
            more = ", ..." if len(places) > PLACES_SHOWN else ""
            text += f" ({', '.join(places[:PLACES_SHOWN])}{more})"
        return f"{text}. {self.cure}" if self.cure else text


class ImportReport(Struct):
    """Counts of what an import read, and entries for whatever it did not store unchanged.

    A warning marks something that may distort a score. The other entries are harmless or were
    requested. An entry's count defaults to the number of its places, and a count of 0 adds nothing.
    """

    read: dict[str, int] = {}  # such as {"rows": 150}
    entries: list[Entry] = []

    def count(self, what: str, count: int = 1) -> None:
        self.read[what] = self.read.get(what, 0) + count

    def left_out(self, what: str, *places: object, count: int | None = None) -> None:
        self._add("left out", what, places, count)

    def changed(self, what: str, *places: object, count: int | None = None) -> None:
        self._add("changed", what, places, count)

    def warn(self, what: str, *places: object, count: int | None = None, cure: str) -> None:
        """Refuse the import, unless the user has accepted warnings."""
        report = self if accepts_warnings.get() else ImportReport()
        report._add("warning", what, places, count, cure)
        if report is not self and report.entries:
            raise UserError(
                f"{report.entries[0]} If it is right as it is, import it with --accept-warnings."
            )

    def warn_of_letter_case(self, noun: str, names: Iterable[str]) -> None:
        cases = defaultdict(list)
        for name in sorted(names):
            cases[name.casefold()].append(name)
        self.warn(
            f"{noun} that differ only in letter case",
            *(" and ".join(map(repr, alike)) for alike in cases.values() if alike[1:]),
            cure="If they are the same, spell them one way.",
        )

    def warnings(self) -> list[str]:
        return [str(each) for each in self.entries if each.outcome == "warning"]

    def lines(self) -> list[str]:
        titles = {"left out": "left out", "changed": "changed", "warning": "Warning"}
        return [
            f"{title}: {entry}"
            for outcome, title in titles.items()
            for entry in self.entries
            if entry.outcome == outcome
        ]

    def savepoint(self) -> Callable[[], None]:
        """Return a function that removes everything added to the report after this call."""
        read, sizes = dict(self.read), [(each.count, len(each.places)) for each in self.entries]

        def roll_back() -> None:
            self.read = read
            del self.entries[len(sizes) :]
            for entry, (count, places) in zip(self.entries, sizes, strict=True):
                entry.count = count
                del entry.places[places:]

        return roll_back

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
