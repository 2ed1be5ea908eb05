"""Counts a run's optimiser steps as DDP would: in one step, every worker trains on one batch."""

import math
from fractions import Fraction
from typing import NamedTuple


class Position(NamedTuple):
    """Where a run stands as it starts or resumes."""

    epoch: int = 0
    batch: int = 0  # the first of that epoch that is left
    step: int = 0
    steps: int = 0  # in all
    steps_left_in_epoch: int = 0
    fresh_steps: int = 0  # that the whole run would take on today's workers


class Clock:
    """Workers that exchange in their own time move it by fractions of a step.

    Args:
        budget: The steps after which the run ends, if it is not counted in epochs.
        every: The steps between validations. No lease reaches past one.
        is_shared: Whether workers take each step together. Their server then counts the steps,
            since even a short one is whole.
        fixed_width: The batches in a step, if that does not depend on the workers.
    """

    def __init__(
        self,
        budget: int | None = None,
        every: int = 0,
        is_shared: bool = False,
        fixed_width: int | None = None,
    ) -> None:
        self.budget, self.every = budget, every
        self.is_shared, self.fixed_width = is_shared, fixed_width
        self.width = self.per_worker = 1  # batches in a step
        self.total = budget or 0  # the steps of the whole run, on the present workers
        self.committed = Fraction(0)
        self.batches_out = self.shared_steps_out = 0

    @property
    def leased(self) -> Fraction:
        out = self.shared_steps_out if self.is_shared else Fraction(self.batches_out, self.width)
        return self.committed + out

    @property
    def step(self) -> int:
        """The committed steps. The last counts even if some workers had no batch for it."""
        return math.ceil(self.committed)

    @property
    def room(self) -> float:
        """The batches that may be leased before a validation is due, or the budget is spent."""
        mark = (self.leased // self.every + 1) * self.every if self.every else None
        limit = min(filter(None, [mark, self.budget]), default=None)
        return math.inf if limit is None else math.ceil((limit - self.leased) * self.width)

    def commit(self, batches: int, unused: int = 0) -> None:
        self.batches_out -= batches + unused
        if not self.is_shared:
            self.committed += Fraction(batches, self.width)

    def commit_shared(self, steps: int) -> None:
        """The other shared steps that were out are taken back."""
        self.committed, self.shared_steps_out = self.committed + steps, 0
