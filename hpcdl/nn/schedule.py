"""The learning rate, as a function of how far the whole run has come."""

import math

from hpcdl.config import ScheduleSettings


def rate_factor(settings: ScheduleSettings, progress: float) -> float:
    """The share of the peak rate at `progress`, which runs from 0 to 1."""
    factor = min(1.0, progress / settings.warmup) if settings.warmup else 1.0
    if settings.kind == "step":
        factor *= settings.factor ** sum(progress >= step for step in settings.steps)
    elif settings.kind == "cosine" and progress > settings.warmup:
        factor *= (1 + math.cos(math.pi * (progress - settings.warmup) / (1 - settings.warmup))) / 2
    return factor
