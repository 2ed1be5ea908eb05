"""What a user's loop did with each batch that it was given."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from hpcdl.engine.protocol.worker import BatchResult
from hpcdl.torch.devices import read_later, scalar
from hpcdl.torch.tensors import ModuleTensors, watch_gradient

WATCHED = 8  # parameters; a hook on each would slow a GPU's step


@dataclass
class _Batch:
    samples: int
    ends_step: bool
    has_gradients: bool = False
    has_stepped: bool = False
    early_reads: set[str] = field(default_factory=set)  # of the run, before the optimiser's step
    logged: dict[str, Tensor | float] = field(default_factory=dict)


class StepLog:
    """A batch counts as trained if a backward pass or an optimiser step followed it."""

    def __init__(
        self, tensors: ModuleTensors, optimizers: Sequence[Optimizer], cleanup: ExitStack
    ) -> None:
        self._optimizers = optimizers
        self.rates: dict[str, Tensor | float] = {}  # of each group, at its last step
        self.has_stepped = False  # ever, and on gradients
        self._steps: list[list[_Batch]] = []  # of this lease
        stepped = {id(p) for each in optimizers for g in each.param_groups for p in g["params"]}
        trained = [tensors[name] for name in tensors.parameter_names]
        trained = [each for each in trained if id(each) in stepped]
        for index in {*np.linspace(0, len(trained) - 1, WATCHED).round()} if trained else ():
            watch_gradient(trained[int(index)], self.note_gradient, cleanup)
        for optimizer in optimizers:
            cleanup.callback(optimizer.register_step_post_hook(self._note_step).remove)

    def begin_batch(self, samples: int, begins_step: bool, ends_step: bool) -> None:
        if begins_step:
            self._steps.append([])
        self._steps[-1].append(_Batch(samples, ends_step))

    def log(self, values: dict[str, Tensor | float]) -> None:
        if self._steps:
            self._steps[-1][-1].logged |= values

    def note_read(self, name: str) -> None:
        if self._steps and not (batch := self._steps[-1][-1]).has_stepped:
            batch.early_reads.add(name)

    def last_step(self) -> tuple[bool, set[str]]:
        """Whether an optimiser stepped in it, and what the loop had read of the run by then."""
        batches = self._steps[-1] if self._steps else []
        reads = {name for each in batches for name in each.early_reads}
        return any(each.has_stepped for each in batches), reads

    def cut_step_short(self) -> bool:
        """Drops the step that the loop has left, unless the optimiser had taken it already."""
        batch = self._steps[-1][-1]
        if not (is_taken := batch.ends_step and batch.has_stepped):
            self._steps.pop()
        return is_taken

    def results(self) -> Iterator[BatchResult]:
        """Those since the last call. Reading them waits for the device."""
        batches, self._steps = [batch for step in self._steps for batch in step], []
        rate = self._optimizers[0].param_groups[0].get("lr")
        rate = 0.0 if rate is None else scalar(rate)
        read = read_later([rate, *(value for each in batches for value in each.logged.values())])

        def with_values() -> Iterator[BatchResult]:
            values = iter(read())
            rate = next(values)
            for batch in batches:
                logged = {name: next(values) for name in batch.logged}
                loss = logged.pop("loss", None)
                # GradScaler skips such a step. If the weights did take it, the push is refused.
                if (batch.has_gradients or batch.has_stepped) and math.isfinite(loss or 0):
                    finite = {name: each for name, each in logged.items() if math.isfinite(each)}
                    yield BatchResult(batch.samples, loss, rate, logged=finite)
                else:
                    yield BatchResult(0, None, rate, skipped=batch.samples)

        return with_values()

    def note_gradient(self, *_: object) -> None:
        if self._steps:
            self._steps[-1][-1].has_gradients = True

    def _note_step(self, optimizer: Optimizer, *_: object) -> None:
        number = self._optimizers.index(optimizer)
        title = f" of optimiser {number}" if len(self._optimizers) > 1 else ""
        for index, group in enumerate(optimizer.param_groups):
            self.rates[f"group {index}{title}"] = group.get("lr") or 0.0
            self.has_stepped = self.has_stepped or any(p.grad is not None for p in group["params"])
        if self._steps:
            self._steps[-1][-1].has_stepped = True
