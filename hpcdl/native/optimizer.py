"""SGD, Adam, AdamW and Muon over a flat parameter buffer, and the learning rate's schedule."""

import math
from collections.abc import Sequence

from hpcdl.config import OptimizerSettings, ScheduleSettings
from hpcdl.native.backends.base import Array, Backend, Shape, StepScalars
from hpcdl.native.muon import Muon
from hpcdl.state import padded


class Optimizer:
    """Before each `step`, write `next_scalars(rate)` to `scalars`, or to an array like it.

    They are an array so that `step` queues the same ops each time, and can be replayed.
    """

    def __init__(
        self,
        settings: OptimizerSettings,
        ops: Backend,
        parameters: Array,
        gradients: Array,
        rounded: Array | None = None,
        matrices: Sequence[tuple[int, Shape]] = (),
        frozen: Sequence[tuple[int, Shape]] = (),
    ) -> None:
        """Muon trains the `matrices`, each an offset and a shape, and AdamW trains the rest."""
        self._settings, self._ops, self._rounded = settings, ops, rounded
        self._parameters, self._gradients = parameters, gradients
        self.moments = [
            ops.zeros(parameters.shape) for _ in range(1 if settings.name == "sgd" else 2)
        ]
        self.steps = 0
        self.scalars = ops.zeros((len(StepScalars._fields),))
        matrices = sorted({*matrices} - {*frozen}) if settings.name == "muon" else []
        dtype = None if rounded is None else rounded.dtype
        self._muon = Muon(ops, matrices, dtype) if matrices else None
        others = sorted([*matrices, *frozen])
        starts = [0, *(start + padded(math.prod(shape)) for start, shape in others)]
        stops = [*(start for start, _ in others), parameters.size]
        self._parts = [
            slice(*each) for each in zip(starts, stops, strict=True) if each[0] < each[1]
        ]

    def next_scalars(self, rate: float) -> StepScalars:
        self.steps += 1
        first, second = self._settings.betas
        return StepScalars(rate, 1 - first**self.steps, 1 - second**self.steps)

    def step(self, scalars: Array | None = None) -> None:
        scalars = self.scalars if scalars is None else scalars
        settings, arrays = self._settings, (self._parameters, self._gradients)
        if settings.clip_norm:
            self._ops.clip_norm(self._gradients, scalars, settings.clip_norm)
        if self._muon:
            rates = settings.momentum, settings.weight_decay
            self._muon.step(*arrays, self.moments[0], scalars, *rates, self._rounded)
        for part in self._parts:
            values, gradients, *moments = (each[part] for each in (*arrays, *self.moments))
            decay = settings.weight_decay
            rounded = None if self._rounded is None else self._rounded[part]
            if settings.name == "sgd":
                rule = settings.momentum, settings.nesterov, decay
                self._ops.sgd_step(values, gradients, moments[0], scalars, *rule, rounded)
            else:
                adam = settings.betas, settings.epsilon, decay, settings.name != "adam"
                self._ops.adam_step(
                    values, gradients, (moments[0], moments[1]), scalars, *adam, rounded
                )


def rate_factor(settings: ScheduleSettings, progress: float) -> float:
    """Returns the fraction of the peak learning rate at `progress`, which runs from 0 to 1."""
    factor = min(1.0, progress / settings.warmup) if settings.warmup else 1.0
    if settings.kind == "step":
        factor *= settings.factor ** sum(progress >= step for step in settings.steps)
    elif settings.kind == "cosine" and progress > settings.warmup:
        factor *= (1 + math.cos(math.pi * (progress - settings.warmup) / (1 - settings.warmup))) / 2
    elif settings.kind == "linear" and progress > settings.warmup:
        factor *= (1 - progress) / (1 - settings.warmup)
    return factor
