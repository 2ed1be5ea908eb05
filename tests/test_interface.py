"""Nothing of the released interface may go. Never regenerate released/interface.json."""

import json

import pytest

from tests.released.interface import interface
from tests.support import ROOT


def still_takes(released, now):
    """Whether every call with the released parameters means the same now."""
    positional = [each for each in released if not each.startswith("*")]
    kept = all(old in (new, new.rstrip("=")) for old, new in zip(positional, now, strict=False))
    named = {each.removeprefix("*, ") for each in now}
    given = {each.removeprefix("*, ") for each in released}
    is_there = all(each in named or f"{each}=" in named for each in given)
    return kept and is_there and all(each.endswith("=") for each in named - given)


def test_the_released_interface_is_all_there():
    released, now = json.loads((ROOT / "tests/released/interface.json").read_text()), interface()
    assert [name for name in released if name not in now] == []
    assert [name for name in released if not still_takes(released[name], now[name])] == []


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("a|b=|*, c=", True),
        ("a=|b=|d=|c=", True),
        ("a|b|*, c=", False),
        ("a|d=|b=|*, c=", False),
        ("a|b=", False),
        ("a|*, b=|*, c=", False),
        ("a|b=|*, c=|*, d", False),
    ],
)
def test_only_compatible_parameters_count_as_kept(now, is_kept):
    assert still_takes(["a", "b=", "*, c="], now.split("|")) == is_kept
