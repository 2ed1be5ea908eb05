"""Compares a tuned op with its plain form, the first time that it meets a shape."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from hpcdl.backends.base import Array, Backend, HostArray
from hpcdl.backends.cuda.libraries import Refusal
from hpcdl.backends.reference.functions import wide


def difference(ours: Sequence[HostArray], true: Sequence[HostArray]) -> float:
    """The largest, as a share of the largest true value. Of integers, the share that differ."""
    first, second = (np.concatenate([wide(each).ravel() for each in side]) for side in (ours, true))
    if first.dtype.kind == "i":
        return float((first != second).mean())
    if (np.isfinite(first) != (finite := np.isfinite(second))).any():
        return np.inf
    first, second = first[finite], second[finite]
    return float(np.abs(first - second).max(initial=0) / np.abs(second).max(initial=1e-30))


class FirstUse:
    def __init__(self, ops: Backend) -> None:
        self._ops = ops
        self._is_trusted: dict[Hashable, bool] = {}
        self._reported: set[str] = set()

    def run(
        self,
        name: str,
        shape: Hashable,
        tuned: Callable[[], None],
        plain: Callable[[], None],
        outputs: Sequence[Sequence[Array | None]],
        tolerance: float,
    ) -> None:
        """`outputs` is all that either form changes and others read, in groups of one magnitude."""
        if (name, shape) in self._is_trusted:
            tuned() if self._is_trusted[name, shape] else plain()
            return
        groups = [[self._ops.mirror(a) for a in group if a is not None] for group in outputs]
        groups = list(filter(None, groups))
        mirrors = [mirror for group in groups for mirror in group]
        before = [mirror.read().copy() for mirror in mirrors]

        def results(form: Callable[[], None]) -> list[list[HostArray]]:
            for mirror, values in zip(mirrors, before, strict=True):
                mirror.write(values)
            form()
            return [[mirror.read().copy() for mirror in group] for group in groups]

        # The form that is kept runs last, so that a first step has the same bits as a later one.
        true = results(plain)
        try:
            worst = max(map(difference, results(tuned), true))
            problem = f"differs from the plain one by {worst:.1e}" if worst > tolerance else ""
        except Refusal as refusal:
            problem = f"was refused ({refusal})"
        self._is_trusted[name, shape] = not problem
        if problem:
            results(plain)
        if problem and name not in self._reported:
            self._reported.add(name)
            self._ops.notices.append(
                f"the tuned {name} {problem} for {shape}, so the slower plain one is used. "
                "Please send us what `hpcdl doctor --gpu` prints."
            )
