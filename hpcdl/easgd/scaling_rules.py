"""Suits the rate, warm-up, tau and the strategy's settings to the workers and the run's length.

More workers act like a larger batch: each takes fewer steps, and their mean has less noise. The
link has its say in the engine's scheduler, which raises tau as far as these rules allow.
"""

import math
from functools import partial
from typing import NamedTuple

from hpcdl.config import Config, EasgdSettings, ScheduleSettings, SettingError
from hpcdl.easgd.elastic import Elastic, elastic_strength
from hpcdl.easgd.equalising import Matrix
from hpcdl.easgd.gradients import Gradients
from hpcdl.easgd.outer import Outer
from hpcdl.easgd.rounds import MOMENTUM, ElasticRounds, Rounds
from hpcdl.easgd.strategy import Strategy

USUAL_TAU, LONGEST_LONE_TAU = 4, 4096
LONGEST_ROUND = 64
LONGEST_GRADIENT_LEASE, REPEATABLE_GRADIENT_LEASE = 256, 16  # steps
MOST_GROWTH = 8  # each worker must still be stable at the rate on its own
LONGEST_WARMUP = 0.4
MOST_OUTER_GAIN = 5
MOST_OVERLAPPED_ALPHA = 0.5
ENOUGH_STEPS = 100  # for each worker; below that, no rate makes up for the steps that are lost


class Exchanges(NamedTuple):
    """How many exchanges each worker needs over the whole run."""

    wanted: int
    least: int  # on a slow link
    longest_tau: int


# With under 100, workers end too far apart to be averaged. CTC gains from many more.
ELASTIC = Exchanges(1000, 100, 32)
OUTER = Exchanges(32, 16, 128)
# A PyTorch model is most often large or pretrained, and both tolerate rarer exchanges.
MODULE_EXCHANGES, LONGEST_MODULE_TAU = 8, 128


class ScaledSettings(NamedTuple):
    lr: float
    warmup: float
    tau: int
    exchanges: int  # for each worker, over the whole run
    longest_tau: int  # to which it may grow while workers wait for their exchanges
    overlap: bool | None  # None means as soon as they wait
    steps: int  # for each worker
    strategy: Strategy


def scale_schedule(schedule: ScheduleSettings, workers: int) -> tuple[float, float]:
    """The rate's factor, and the warm-up, which keeps its number of steps on each worker."""
    growth = min(max(workers / (schedule.tuned_for or workers), 1), MOST_GROWTH)
    return math.sqrt(growth), max(schedule.warmup, min(schedule.warmup * growth, LONGEST_WARMUP))


def round_tau(steps: int, workers: int, has_slow_link: bool = False) -> int:
    """A longer run bears longer rounds, and still gets more of them.

    So do few workers. On a slow link, most of the lead over averaged gradients is spent on time.
    """
    stretch = max(8 / workers, 1.5) if has_slow_link else max(math.sqrt(8 / workers), 1)
    return min(max(round(0.21 * math.sqrt(steps) * stretch), 1), LONGEST_ROUND)


def scale_settings(
    config: Config,
    workers: int,
    steps_per_epoch: int,
    targets: int = 0,
    is_module: bool = False,
    matrices: tuple[Matrix, ...] = (),
    has_slow_link: bool = False,
    has_groups: bool = False,
) -> ScaledSettings:
    """The settings that a run really uses.

    Args:
        config: The settings, with an `easgd.mode` other than "auto".
        workers: How many ranks train.
        steps_per_epoch: The optimiser steps of all workers together.
        targets: The number of targets, if it is a regression.
        is_module: Whether the model is PyTorch's.
        matrices: The model's, for rounds to equalise.
        has_slow_link: Whether rounds should be as long as their quality allows.
        has_groups: Whether each worker is a group of ranks.

    Raises:
        SettingError: If the exchange settings contradict each other, or would diverge.
    """
    sharing = 1 if config.batch.total else workers  # with a fixed batch, workers change nothing
    steps = config.train.steps or config.train.epochs * steps_per_epoch // sharing
    gain, warmup = scale_schedule(config.schedule, sharing)
    # On a squared error SGD diverges above a fixed rate, however little noise there is.
    optimizer, easgd = config.optimizer, config.easgd
    lr = optimizer.lr * gain
    if targets and optimizer.name == "sgd":
        lr = min(optimizer.lr, targets * optimizer.lr_per_target or math.inf)

    has_outer = easgd.outer_lr is not None or easgd.outer_momentum is not None
    if has_outer and easgd.alpha:
        raise SettingError(
            "easgd.alpha",
            "is the elastic's strength, but easgd.outer_lr or outer_momentum gives the centre an "
            "optimiser in place of the elastic. Remove one or the other.",
        )
    has_outer = has_outer and workers > 1  # a lone worker is only copied
    tau, longest_tau = _taus(config, workers, steps, OUTER if has_outer else ELASTIC, is_module)
    strategy: Strategy
    if (workers > 1 or has_groups) and easgd.mode == "gradients":
        if easgd.tau == "auto":
            is_fixed = config.train.repeatable
            tau = REPEATABLE_GRADIENT_LEASE if is_fixed else 1
            longest_tau = tau if is_fixed else LONGEST_GRADIENT_LEASE
        return ScaledSettings(lr, warmup, tau, steps, longest_tau, False, steps, Gradients())
    if workers > 1 and easgd.mode == "rounds":
        if easgd.tau == "auto":
            is_stretched = has_slow_link and not config.train.repeatable
            tau = longest_tau = round_tau(steps, workers, is_stretched)
            if has_groups:  # whose rounds grow only as far as the link is seen to need
                tau = round_tau(steps, workers)
        momentum = MOMENTUM if easgd.outer_momentum is None else easgd.outer_momentum
        strategy = Rounds(lr=easgd.outer_lr, momentum=momentum, matrices=matrices)
    elif has_outer:
        kind = partial(Rounds, is_paced=False) if easgd.mode == "sync" else Outer
        strategy = kind(lr=easgd.outer_lr or 1.0, momentum=_momentum(easgd, workers, steps, tau))
    elif workers > 1 and easgd.mode == "sync":
        strategy = ElasticRounds(alpha=elastic_strength(easgd, workers))
    else:
        strategy = Elastic(alpha=elastic_strength(easgd, workers))
    overlap = False if has_groups else _overlap(config, workers, tau)
    return ScaledSettings(lr, warmup, tau, steps // tau, longest_tau, overlap, steps, strategy)


def _momentum(easgd: EasgdSettings, workers: int, steps: int, tau: int) -> float:
    """Momentum lengthens the centre's step by 1 / (1 - momentum), and takes as many rounds to turn.

    Averaging the workers' noise shortens it by up to the root of their number. A short run has no
    time to turn.
    """
    gain = max(min(math.sqrt(workers), MOST_OUTER_GAIN, steps / 16, steps / tau / 3), 1)
    return 1 - 1 / gain if easgd.outer_momentum is None else easgd.outer_momentum


def _taus(
    config: Config, workers: int, steps: int, needs: Exchanges, is_module: bool
) -> tuple[int, int]:
    """The first tau, and the longest that it may grow to."""
    if config.easgd.tau != "auto":
        return config.easgd.tau, config.easgd.tau
    tau = min(max(steps // needs.wanted, 1), USUAL_TAU) if workers > 2 else USUAL_TAU
    if config.train.repeatable or config.easgd.mode == "sync":
        longest = tau
    elif workers == 1:
        counts_exchanges = config.validation.every and not config.train.steps
        longest = LONGEST_LONE_TAU if is_module and not counts_exchanges else tau
    elif is_module:
        longest = min(steps // MODULE_EXCHANGES, LONGEST_MODULE_TAU)
    else:
        longest = min(steps // needs.least, needs.longest_tau)
    return tau, max(longest, tau)


def _overlap(config: Config, workers: int, tau: int) -> bool | None:
    """A pull that comes a lease late acts like a longer tau, and a strong one overshoots."""
    easgd = config.easgd
    if workers == 1 or easgd.mode in ("sync", "rounds"):
        return False
    if easgd.overlap is not None:
        return easgd.overlap
    is_safe = tau >= USUAL_TAU and elastic_strength(easgd, workers) <= MOST_OVERLAPPED_ALPHA
    return None if is_safe and not config.train.repeatable else False


def shortage(scaled: ScaledSettings, workers: int) -> str | None:
    """What to tell a user whose run is too short for its workers, or for its tau."""
    if workers == 1 or isinstance(scaled.strategy, Gradients):
        return None
    if scaled.steps < ENOUGH_STEPS:
        most = max(scaled.steps * workers // ENOUGH_STEPS, 1)
        return (
            f"This run is too short for {workers} workers: each gets only about {scaled.steps} "
            f"steps. With more than {most}, they cost accuracy. Use fewer workers, lower "
            "batch.size, or raise train.epochs."
        )
    least = (ELASTIC if isinstance(scaled.strategy, Elastic | ElasticRounds) else OUTER).least
    if scaled.exchanges < least:
        return (
            f"Each worker gets only about {scaled.exchanges} exchanges, and below {least} the "
            "centre tends to lag. Lower easgd.tau or batch.size, raise train.epochs, or use fewer "
            "workers."
        )
    return None
