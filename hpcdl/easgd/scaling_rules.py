"""The rate, warm-up and tau that suit the number of workers.

An exchange conserves the sum of worker and centre, so the centre moves at the workers' mean pace.
More workers thus act like a larger batch: each takes fewer steps, and their mean has less noise.
"""

import math
from typing import NamedTuple

from hpcdl.config import Config
from hpcdl.easgd.centre import elastic_strength

USUAL_TAU, LONGEST_TAU = 4, 32
ENOUGH_EXCHANGES = 100  # for each worker; with fewer, they end too far apart to be averaged
# A PyTorch model is most often large, or pretrained, and both bear rarer exchanges.
MODULE_EXCHANGES, LONGEST_MODULE_TAU, LONGEST_LONE_TAU = 8, 128, 4096
MOST_GROWTH = 8  # each worker must still be stable at the rate on its own
LONGEST_WARMUP = 0.4
MOST_OVERLAPPED_ALPHA = 0.5


class ScaledSettings(NamedTuple):
    lr: float
    warmup: float
    tau: int
    exchanges: int  # for each worker, over the whole run
    longest_tau: int  # to which it may grow while workers wait for their exchanges
    overlap: bool | None  # None is once they do


def scale_settings(
    config: Config,
    workers: int,
    batches_per_epoch: int,
    regresses: bool = False,
    is_module: bool = False,
) -> ScaledSettings:
    schedule, steps = config.schedule, config.train.epochs * batches_per_epoch // workers
    growth = min(max(workers / (schedule.tuned_for or workers), 1), MOST_GROWTH)
    # So the warm-up keeps its number of steps on each worker.
    warmup = max(schedule.warmup, min(schedule.warmup * growth, LONGEST_WARMUP))
    lowered = min(max(steps // ENOUGH_EXCHANGES, 1), USUAL_TAU)
    tau = config.easgd.tau or (lowered if workers > 2 else USUAL_TAU)
    # On a squared error SGD diverges above a fixed rate, however little noise there is.
    is_capped = regresses and config.optimizer.name == "sgd"
    lr = config.optimizer.lr * (1 if is_capped else math.sqrt(growth))
    is_fixed = config.easgd.tau or config.train.repeatable or config.easgd.mode == "sync"
    longest = min(steps // ENOUGH_EXCHANGES, LONGEST_TAU) if workers > 1 else tau
    if is_module and workers > 1:
        longest = min(steps // MODULE_EXCHANGES, LONGEST_MODULE_TAU)
    elif is_module and not config.validation.every:  # which counts exchanges
        longest = LONGEST_LONE_TAU
    longest = tau if is_fixed else longest
    return ScaledSettings(
        lr, warmup, tau, steps // tau, max(longest, tau), _overlap(config, workers, tau)
    )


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
    """What to tell a user whose settings leave too few exchanges."""
    if workers == 1 or scaled.exchanges >= ENOUGH_EXCHANGES:
        return None
    return (
        f"Each worker gets only about {scaled.exchanges} exchanges, and below {ENOUGH_EXCHANGES} "
        f"the centre tends to lag. Lower {'easgd.tau or ' * (scaled.tau > 1)}batch.size, raise "
        "train.epochs, or use fewer workers."
    )
