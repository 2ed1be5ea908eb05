"""The rule that suits rate, warm-up and tau to the workers and the length of the run.

More workers act like a larger batch: each takes fewer steps, and their mean has less noise. The
link has its say in scheduler.py, which raises tau as far as this rule allows.
"""

import math
from typing import NamedTuple

from hpcdl.config import Config, EasgdSettings, ScheduleSettings
from hpcdl.easgd.centre import elastic_strength

USUAL_TAU, LONGEST_LONE_TAU = 4, 4096
MOST_GROWTH = 8  # each worker must still be stable at the rate on its own
LONGEST_WARMUP = 0.4
MOST_OUTER_GAIN = 5
MOST_OVERLAPPED_ALPHA = 0.5
ENOUGH_STEPS = 100  # for each worker; below that, no rate makes up for the steps that are lost


class Exchanges(NamedTuple):
    """How many each worker needs over the whole run."""

    wanted: int
    least: int  # on a slow link
    longest_tau: int


ELASTIC = Exchanges(100, 100, 32)  # with fewer, workers end too far apart to be averaged
AUTO_ELASTIC = Exchanges(1000, 100, 32)  # CTC gains from every one that the link can spare
OUTER = Exchanges(32, 16, 128)
# A PyTorch model is most often large, or pretrained, and both bear rarer exchanges.
MODULE_EXCHANGES, LONGEST_MODULE_TAU = 8, 128


class Outer(NamedTuple):
    """The settings of the centre's optimiser."""

    lr: float
    momentum: float


class ScaledSettings(NamedTuple):
    lr: float
    warmup: float
    tau: int
    exchanges: int  # for each worker, over the whole run
    longest_tau: int  # to which it may grow while workers wait for their exchanges
    overlap: bool | None  # None is once they do
    steps: int  # for each worker
    outer: Outer | None


def has_outer(easgd: EasgdSettings, workers: int) -> bool:
    """Whether the centre has an optimiser. A lone worker is only copied."""
    return workers > 1 and (easgd.outer_lr is not None or easgd.outer_momentum is not None)


def _outer(easgd: EasgdSettings, workers: int, steps: int, tau: int) -> Outer:
    """Momentum lengthens the centre's step by 1 / (1 - momentum), and takes as many rounds to turn.

    Averaging the workers' noise shortens it by up to the root of their number. A short run has no
    time to turn.
    """
    gain = max(min(math.sqrt(workers), MOST_OUTER_GAIN, steps / 16, steps / tau / 3), 1)
    momentum = 1 - 1 / gain if easgd.outer_momentum is None else easgd.outer_momentum
    return Outer(easgd.outer_lr or 1.0, momentum)


def scale_schedule(schedule: ScheduleSettings, workers: int) -> tuple[float, float]:
    """The rate's factor, and the warm-up, which keeps its number of steps on each worker."""
    growth = min(max(workers / (schedule.tuned_for or workers), 1), MOST_GROWTH)
    return math.sqrt(growth), max(schedule.warmup, min(schedule.warmup * growth, LONGEST_WARMUP))


def scale_settings(
    config: Config,
    workers: int,
    batches_per_epoch: int,
    targets: int = 0,  # of a regression
    is_module: bool = False,
) -> ScaledSettings:
    steps = config.train.epochs * batches_per_epoch // workers
    gain, warmup = scale_schedule(config.schedule, workers)
    # On a squared error SGD diverges above a fixed rate, however little noise there is.
    optimizer = config.optimizer
    lr = optimizer.lr * gain
    if targets and optimizer.name == "sgd":
        lr = min(optimizer.lr, targets * optimizer.lr_per_target or math.inf)

    given, is_outer = config.easgd.tau, has_outer(config.easgd, workers)
    needs = OUTER if is_outer else AUTO_ELASTIC if given == "auto" else ELASTIC
    lowered = min(max(steps // needs.wanted, 1), USUAL_TAU)
    tau = given if isinstance(given, int) else lowered if workers > 2 else USUAL_TAU
    longest = min(steps // needs.least, needs.longest_tau) if workers > 1 else tau
    if is_module and workers > 1:
        longest = min(steps // MODULE_EXCHANGES, LONGEST_MODULE_TAU)
    elif is_module and not config.validation.every:  # which counts exchanges
        longest = LONGEST_LONE_TAU
    if isinstance(given, int) or config.train.repeatable or config.easgd.mode == "sync":
        longest = tau
    overlap = _overlap(config, workers, tau)
    outer = _outer(config.easgd, workers, steps, tau) if is_outer else None
    return ScaledSettings(lr, warmup, tau, steps // tau, max(longest, tau), overlap, steps, outer)


def _overlap(config: Config, workers: int, tau: int) -> bool | None:
    """A pull that comes a lease late acts like a longer tau, and a strong one overshoots."""
    easgd = config.easgd
    if workers == 1 or easgd.mode == "sync":
        return False
    if easgd.overlap is not None:
        return easgd.overlap
    is_safe = tau >= USUAL_TAU and elastic_strength(easgd, workers) <= MOST_OVERLAPPED_ALPHA
    return None if is_safe and not config.train.repeatable else False


def shortage(scaled: ScaledSettings, workers: int) -> str | None:
    """What to tell a user whose run is too short for its workers, or for its tau."""
    if workers == 1:
        return None
    if scaled.steps < ENOUGH_STEPS:
        most = max(scaled.steps * workers // ENOUGH_STEPS, 1)
        return (
            f"This run is too short for {workers} workers: each gets only about {scaled.steps} "
            f"steps. With more than {most}, they cost accuracy. Use fewer workers, lower "
            "batch.size, or raise train.epochs."
        )
    if scaled.exchanges < (least := (OUTER if scaled.outer else ELASTIC).least):
        return (
            f"Each worker gets only about {scaled.exchanges} exchanges, and below {least} the "
            "centre tends to lag. Lower easgd.tau or batch.size, raise train.epochs, or use fewer "
            "workers."
        )
    return None
