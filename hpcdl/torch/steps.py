"""What a user's loop did with each batch that it was given."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from hpcdl.engine.protocol.worker import Step
from hpcdl.torch.devices import read_later, scalar
from hpcdl.torch.tensors import ModuleTensors

WATCHED = 8  # parameters; a hook on each would slow a GPU's step


class Witness:
    """Counts optimiser steps, and gradients that reach some of the parameters."""

    def __init__(
        self, tensors: ModuleTensors, optimizers: Sequence[Optimizer], cleanup: ExitStack
    ) -> None:
        self.gradients = self.steps = 0
        trained = [tensors[name] for name in tensors.parameter_names]
        stepped = {id(p) for each in optimizers for g in each.param_groups for p in g["params"]}
        trained = [each for each in trained if id(each) in stepped]
        for index in {*np.linspace(0, len(trained) - 1, WATCHED).round()} if trained else ():
            hook = trained[int(index)].register_post_accumulate_grad_hook(self._note_gradient)
            cleanup.callback(hook.remove)
        for optimizer in optimizers:
            cleanup.callback(optimizer.register_step_post_hook(self._note_step).remove)

    def _note_gradient(self, parameter: Tensor) -> None:
        self.gradients += 1

    def _note_step(self, *_: object) -> None:
        self.steps += 1


@dataclass
class _Batch:
    samples: int
    ends_step: bool
    data_seconds: float
    seen: tuple[int, int]  # the witness's counts before it
    is_trained: bool | None = None  # None while the loop has it
    logged: dict[str, Tensor | float] = field(default_factory=dict)


class StepLog:
    """Of one lease. A batch is trained if a backward pass or an optimiser step followed it."""

    def __init__(self, witness: Witness, optimizer: Optimizer) -> None:
        self._witness, self._optimizer = witness, optimizer
        self._steps: list[list[_Batch]] = []
        self._waited = 0.0

    def begin_step(self, data_seconds: float) -> None:
        self._steps.append([])
        self._waited = data_seconds

    def begin_batch(self, samples: int, ends_step: bool) -> None:
        self._steps[-1].append(_Batch(samples, ends_step, self._waited, self._counts()))
        self._waited = 0.0

    def log(self, values: dict[str, Tensor | float]) -> None:
        if self._steps:
            self._steps[-1][-1].logged |= values

    def end_batch(self) -> None:
        batch = self._steps[-1][-1]
        batch.is_trained = self._counts() != batch.seen

    def cut_short(self) -> int:
        """Drops the step that the loop left unfinished, and returns how many remain."""
        if self._steps and (batch := self._steps[-1][-1]).is_trained is None:
            batch.is_trained = batch.ends_step and self._witness.steps > batch.seen[1]
            if not batch.is_trained:
                self._steps.pop()
        return len(self._steps)

    def results(self) -> Iterator[Step]:
        """Reading them waits for the device."""
        batches = [batch for step in self._steps for batch in step]
        rate = self._optimizer.param_groups[0].get("lr")
        rate = 0.0 if rate is None else scalar(rate)
        read = read_later([rate, *(value for each in batches for value in each.logged.values())])

        def steps() -> Iterator[Step]:
            values = iter(read())
            rate = next(values)
            for batch in batches:
                logged = {name: next(values) for name in batch.logged}
                loss = logged.pop("loss", None)
                # GradScaler skips such a step. If the weights did take it, the push is refused.
                counts = batch.is_trained and math.isfinite(loss or 0)
                finite = {name: value for name, value in logged.items() if math.isfinite(value)}
                if counts:
                    yield Step(batch.samples, loss, rate, batch.data_seconds, logged=finite)
                else:
                    yield Step(0, None, rate, batch.data_seconds, skipped=batch.samples)

        return steps()

    def _counts(self) -> tuple[int, int]:
        return self._witness.gradients, self._witness.steps
