"""Notices what a loop changes in its dataset, which other processes would not see."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from torch import Tensor

from hpcdl.errors import UserError
from hpcdl.torch.reach import PLAIN, attributes, reachable

MOST_OBJECTS, DEPTH = 32, 3


class DatasetWatch:
    """Call `settle` after each read, so that what a dataset does to itself does not count."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        objects = (each for each in reachable(roots, DEPTH) if not isinstance(each[1], Tensor))
        holders = ((name, attributes(each)) for name, each in objects if type(each).__dictoffset__)
        self._holders = dict(islice(holders, MOST_OBJECTS))
        self.changed: dict[tuple[str, str], Any] = {}  # numbers and strings, by object and name
        self.settle()

    def settle(self) -> None:
        self._signs = self._current()

    def has_changed(self) -> bool:
        """Since it last settled."""
        before, self._signs = self._signs, self._current()
        changes = [key for key, sign in self._signs.items() if before.get(key) != sign]
        for holder, name in changes:
            if holder.startswith("sampler") and name != "epoch":
                raise UserError(
                    f"the loop has changed the sampler's {name}, but each rank draws an epoch's "
                    "order for itself, ahead of time. Have the sampler change it in `set_epoch`."
                )
            if isinstance(value := self._holders[holder][name], PLAIN):
                self.changed[holder, name] = value
        return any(not holder.startswith("sampler") for holder, _ in changes)

    def adopt(self, changed: Mapping[tuple[str, str], Any]) -> None:
        for (holder, name), value in changed.items():
            if holder in self._holders and not holder.startswith("sampler"):
                self._holders[holder][name] = value

    def _current(self) -> dict[tuple[str, str], Any]:
        holders = self._holders.items()
        return {(name, key): _sign(value) for name, own in holders for key, value in own.items()}


def _sign(value: Any) -> Any:
    """Something that differs once the value has been replaced, or changed in place."""
    if isinstance(value, PLAIN):
        return repr(value) if isinstance(value, float) else value  # NaN equals nothing
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if type(value) in (list, tuple):
        return id(value), len(value), [*map(_sign, value[:1] + value[-1:])]
    if type(value) is dict:
        return id(value), [*map(_sign, islice(value.values(), MOST_OBJECTS))], len(value)
    return id(value)
