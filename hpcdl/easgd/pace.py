"""The rate, warm-up and tau that suit the number of workers.

An exchange conserves the sum of worker and centre, so the centre moves at the workers' mean pace.
More workers thus act like a larger batch: each takes fewer steps, and their mean has less noise.
"""

import math
from typing import NamedTuple

from hpcdl.config import Config

USUAL_TAU = 4
ENOUGH_EXCHANGES = 100  # for each worker; with fewer, they end too far apart to be averaged
MOST_GROWTH = 8  # each worker must still be stable at the rate on its own
LONGEST_WARMUP = 0.4


class Pace(NamedTuple):
    lr: float
    warmup: float
    tau: int
    exchanges: int  # for each worker, over the whole run


def pace_for(config: Config, workers: int, batches_per_epoch: int, regresses: bool = False) -> Pace:
    schedule, steps = config.schedule, config.train.epochs * batches_per_epoch // workers
    growth = min(max(workers / (schedule.tuned_for or workers), 1), MOST_GROWTH)
    # So the warm-up keeps its number of steps on each worker.
    warmup = max(schedule.warmup, min(schedule.warmup * growth, LONGEST_WARMUP))
    lowered = min(max(steps // ENOUGH_EXCHANGES, 1), USUAL_TAU)
    tau = config.easgd.tau or (lowered if workers > 2 else USUAL_TAU)
    # On a squared error SGD diverges above a fixed rate, however little noise there is.
    is_capped = regresses and config.optimizer.name == "sgd"
    return Pace(
        config.optimizer.lr * (1 if is_capped else math.sqrt(growth)), warmup, tau, steps // tau
    )


def shortage(pace: Pace, workers: int) -> str | None:
    """What to tell a user whose settings leave too few exchanges."""
    if workers == 1 or pace.exchanges >= ENOUGH_EXCHANGES:
        return None
    return (
        f"Each worker gets only about {pace.exchanges} exchanges, and below {ENOUGH_EXCHANGES} the "
        f"centre tends to lag. Lower {'easgd.tau or ' * (pace.tau > 1)}batch.size, raise "
        "train.epochs, or use fewer workers."
    )
