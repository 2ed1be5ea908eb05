"""Tells whether two ranks, or two starts of a run, have built the same model and data."""

from typing import TypeAlias

# By what it describes: a text, some sums, or the checksum of a frozen tensor. None is for what
# changes with every reading.
Fingerprint: TypeAlias = dict[str, str | list[float] | int | None]

FINGERPRINT = "fingerprint"  # its key in a run's identity
FROZEN = "the frozen "  # before a frozen tensor's name
IF_RECORDED = "all of "  # before the name of a fact that earlier releases did not record
TOLERANCE = 1e-3  # other processors, and other numbers of threads, round differently


def first_difference(ours: Fingerprint, theirs: Fingerprint) -> str | None:
    for name in ours | theirs:
        one, other = ours.get(name, "missing"), theirs.get(name, "missing")
        if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            limit = TOLERANCE * max(map(abs, one + other), default=0)
            if any(abs(a - b) > limit for a, b in zip(one, other, strict=True)):
                return f"{name} has other values"
        elif isinstance(one, int) and isinstance(other, int) and one != other:
            return f"{name} has other values"
        elif one != other and None not in (one, other):
            both_text = isinstance(one, str) and isinstance(other, str)
            return f"{name} is {one}, against {other}" if both_text else f"{name} is another"
    return None
