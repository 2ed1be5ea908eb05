"""Compares a tuned op with its plain form on a sample, the first time that it meets a shape."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from hpcdl.native.backends.base import Array, Backend, HostArray
from hpcdl.native.backends.cuda.libraries import Refusal
from hpcdl.native.backends.reference.functions import wide


def difference(ours: Sequence[HostArray], true: Sequence[HostArray]) -> float:
    """The largest, as a share of the largest true value. Of integers, the share that differ."""
    first, second = (np.concatenate([wide(each).ravel() for each in side]) for side in (ours, true))
    if first.dtype.kind == "i":
        return float((first != second).mean())
    if (np.isfinite(first) != (finite := np.isfinite(second))).any():
        return np.inf
    first, second = first[finite], second[finite]
    return float(np.abs(first - second).max(initial=0) / np.abs(second).max(initial=1e-30))


class Forms(NamedTuple):
    """One call of an op, in both of its forms."""

    tuned: Callable[[], None]
    plain: Callable[[], None]
    # All that either form changes and other ops read, in groups of one magnitude.
    outputs: Sequence[Sequence[Array | None]]


class FirstUse:
    def __init__(self, ops: Backend) -> None:
        self._ops = ops
        self._is_trusted: dict[Hashable, bool] = {}
        self._reported: set[str] = set()

    def run(
        self,
        name: str,
        shape: Hashable,
        whole: Forms,
        sample: Callable[[], Forms],
        tolerance: float,
    ) -> None:
        """Runs `whole` in its tuned form, unless that has failed on the sample of this shape."""
        if (name, shape) in self._is_trusted:
            return whole.tuned() if self._is_trusted[name, shape] else whole.plain()
        try:
            worst = self._compare(sample())
            problem = f"differs from the plain one by {worst:.1e}" if worst > tolerance else ""
            if not problem:
                whole.tuned()  # a library may accept the sample and still refuse this
        except Refusal as refusal:
            problem = f"was refused ({refusal})"
        self._is_trusted[name, shape] = not problem
        if problem:
            whole.plain()
        if problem and name not in self._reported:
            self._reported.add(name)
            self._ops.notices.append(
                f"the tuned {name} {problem} for {shape}, so the slower plain one is used. "
                "Please send us what `hpcdl doctor --gpu` prints."
            )

    def _compare(self, forms: Forms) -> float:
        """The largest difference between the forms. It leaves the outputs as they were."""
        groups = [[self._ops.mirror(a) for a in group if a is not None] for group in forms.outputs]
        groups = list(filter(None, groups))
        before = [(mirror, mirror.read().copy()) for group in groups for mirror in group]

        def results(form: Callable[[], None]) -> list[list[HostArray]]:
            try:
                form()
                return [[mirror.read().copy() for mirror in group] for group in groups]
            finally:
                for mirror, values in before:
                    mirror.write(values)

        return max(map(difference, results(forms.tuned), results(forms.plain)))
