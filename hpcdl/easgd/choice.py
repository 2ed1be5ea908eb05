"""What `easgd.mode = "auto"` and `easgd.wire = "auto"` mean for a run.

Averaged gradients give DDP's result for any model, so they are the answer unless another strategy
has been measured to lose nothing. docs/benchmarks.md has those measurements.
"""

from typing import NamedTuple

from hpcdl.config import Config, SettingError
from hpcdl.easgd.equalising import Matrix
from hpcdl.easgd.scaling_rules import round_tau

SLOW_GIGABITS = 5.0
NARROWEST_WIRE = {"rounds": "int4", "gradients": "int4"}  # and "int8" for the other modes
# The range in which rounds have been measured.
LEAST_STEPS, MOST_WORKERS, LEAST_MATRICES, LEAST_SIDE = 75, 32, 2, 16
# Rounds fit the training data faster, and so overfit sooner. CTC is slow to fit, and still gains.
MOST_EPOCHS, MOST_CTC_EPOCHS = 3, 30
MOST_OUTER_SHARE = 0.1  # of the training's arithmetic, where the link gives no reason for more
STEP_OVERHEAD_FLOPS = 5e7  # what a core could do in the millisecond that any step takes
LEAST_ELASTIC_STEPS = 1000


class Workload(NamedTuple):
    workers: int
    steps: int  # for each worker
    matrices: tuple[Matrix, ...]
    flops_per_step: float  # at least
    is_native: bool
    caveat: str | None  # what sets the model or its optimiser apart from those measured
    link_gigabits: float
    is_ctc: bool = False
    epochs: float | None = None  # if the config does not give them
    has_groups: bool = False

    @property
    def has_slow_link(self) -> bool:
        return self.link_gigabits < SLOW_GIGABITS

    @property
    def outer_share(self) -> float:
        """The outer step's arithmetic, against that of a round's training."""
        training = (self.flops_per_step + STEP_OVERHEAD_FLOPS) * self.workers
        tau = round_tau(self.steps, self.workers)
        return sum(each.flops for each in self.matrices) / (training * tau)


class Choice(NamedTuple):
    mode: str
    wire: str
    reason: str  # completes "since ...", or is empty if nothing was left to choose


def choose(config: Config, work: Workload) -> Choice:
    """Resolves both keys.

    Raises:
        SettingError: If `batch.total` is set together with a mode that cannot honour it.
    """
    mode, wire = config.easgd.mode, config.easgd.wire
    if config.batch.total and mode not in ("auto", "gradients"):
        raise SettingError(
            "batch.total", f'needs an easgd.mode of "gradients" or "auto", but that is "{mode}".'
        )
    chosen, reason = _auto_mode(config, work) if mode == "auto" else (mode, "")
    if work.has_groups and work.workers == 1:
        return Choice("gradients", "float32", "there is one group")
    if work.has_groups and chosen in ("async", "hierarchical"):  # a group needs no leader
        if wire not in ("auto", "float32") or config.easgd.overlap:
            raise SettingError(
                "easgd.mode",
                'must be "rounds", "sync" or "gradients" for groups to compress or overlap their '
                "exchanges. Change it, or unset easgd.wire and easgd.overlap.",
            )
        return Choice("async", "float32", reason)
    if wire != "auto":
        return Choice(chosen, wire, reason)
    # A measurement could fall on either side of the limit, and rounding depends on the workers.
    is_exact = config.train.repeatable or config.batch.total or work.workers == 1
    if is_exact or not work.has_slow_link:
        return Choice(chosen, "float32", reason)
    reason = ", and ".join(
        filter(None, [reason, f"the link carries {work.link_gigabits:.2g} Gbit/s"])
    )
    return Choice(chosen, NARROWEST_WIRE.get(chosen, "int8"), reason)


def _auto_mode(config: Config, work: Workload) -> tuple[str, str]:
    easgd = config.easgd
    if config.batch.total:
        return "gradients", "batch.total is set"
    if work.workers == 1:
        return "async", "there is one worker"
    if easgd.alpha or easgd.overlap is not None:
        return "async", f"easgd.{'alpha' if easgd.alpha else 'overlap'} is set"
    if easgd.outer_lr or easgd.outer_momentum is not None:
        return "rounds", "the outer optimiser is set"
    caveat, is_costly = _caveat(config, work), work.outer_share > MOST_OUTER_SHARE
    is_long_sgd = config.optimizer.name == "sgd" and work.steps >= LEAST_ELASTIC_STEPS
    if work.workers == 2 and work.is_native and is_long_sgd and is_costly and not caveat:
        return "async", "two workers lose nothing by it in a long run of short SGD steps"
    if easgd.tau != "auto":
        return "rounds", "easgd.tau is set"
    if caveat:
        return "gradients", caveat
    most = MOST_CTC_EPOCHS if work.is_ctc else MOST_EPOCHS
    if (work.epochs or config.train.epochs) > most:
        return "gradients", f"rounds could overfit in more than {most} epochs"
    if is_costly and not work.has_slow_link and easgd.wire in ("auto", "float32"):
        return "gradients", "the link is fast, and an outer step would take long beside these steps"
    return "rounds", f"the model trains from scratch, for {work.steps:,} steps on each worker"


def _caveat(config: Config, work: Workload) -> str | None:
    wide = sum(min(each.rows, each.columns) >= LEAST_SIDE for each in work.matrices)
    cases = [
        (work.caveat, work.caveat),
        (config.optimizer.name == "muon", "the optimiser is Muon"),
        (config.train.freeze, "some layers are frozen"),
        (wide < LEAST_MATRICES, "the model has few hidden matrices"),
        (work.steps < LEAST_STEPS, f"each worker takes only {work.steps} steps"),
        (work.workers > MOST_WORKERS, f"there are more than {MOST_WORKERS} workers"),
    ]
    return next((reason for applies, reason in cases if applies), None)
