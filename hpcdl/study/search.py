"""Chooses the settings that a sweep tries next, and the trials that it prunes.

Optuna decides both, from a study that is rebuilt from the trials' files each time. Run groups
therefore need no database, and those files are all the state that a sweep resumes from.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from hpcdl.errors import import_extra
from hpcdl.study.space import Range, grid_point, grid_size
from hpcdl.study.trials import Sweep, Trial

CURVE_STEPS = 20  # trials are compared at equal fractions of their runs
FIRST_PRUNED, LAST_PRUNED = 6, 17  # the steps at which a trial may be pruned
KEPT_PERCENT, MIN_FINISHED = 75, 3
DRAWS = 10  # attempts to draw settings that have not been tried
DIGITS = 3  # significant digits of a value from a range


def load_optuna() -> Any:
    optuna = import_extra("optuna", "sweep")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna


def next_settings(sweep: Sweep, number: int, trials: Sequence[Trial]) -> dict[str, Any]:
    if sweep.is_grid:
        return grid_point(sweep.space, number)
    tried, size = [each.settings for each in trials], grid_size(sweep.space)
    has_history = sum(each.state != "unfinished" for each in trials) >= _random_trials(sweep)
    for point in _draws(sweep, number, trials) if has_history or not size else ():
        if point not in tried:
            return point
    if not size:
        return point  # a narrow range has run out
    # Groups that start together cannot see each other's draws, so each number has its own point.
    stride = next(each for each in count(round(0.618 * size)) if math.gcd(each, size) == 1)
    places = ((sweep.seed + at * stride) % size for at in range(number, number + size))
    points = (grid_point(sweep.space, place) for place in places)
    return next((each for each in points if each not in tried), grid_point(sweep.space, number))


def is_hopeless(sweep: Sweep, trial: Trial, trials: Sequence[Trial]) -> bool:
    """Whether the trial's best score is worse than most finished trials had at the same point."""
    if not (sweep.prunes and FIRST_PRUNED <= max(trial.curve, default=0) <= LAST_PRUNED):
        return False
    optuna = load_optuna()
    pruner = optuna.pruners.PercentilePruner(KEPT_PERCENT, n_startup_trials=MIN_FINISHED)
    return bool(pruner.prune(_study(sweep, trials), _optuna_trial(sweep, trial)))


def _random_trials(sweep: Sweep) -> int:
    return min(max(sweep.trials // 3, 4), 10)


def _draws(sweep: Sweep, number: int, trials: Sequence[Trial]) -> Iterator[dict[str, Any]]:
    with warnings.catch_warnings(action="ignore"):  # that these options are experimental
        sampler = load_optuna().samplers.TPESampler(
            seed=(sweep.seed * 100_003 + number) % 2**32,
            n_startup_trials=_random_trials(sweep),
            multivariate=True,
            constant_liar=True,  # avoids the settings that other groups are training
        )
    study = _study(sweep, trials, sampler)
    for _ in range(DRAWS):
        drawn = study.ask(_distributions(sweep)).params
        yield {key: _value(values, drawn[key]) for key, values in sweep.space.items()}


def _value(values: list[Any] | Range, drawn: Any) -> Any:
    if isinstance(values, list):
        return values[drawn]
    rounded = float(f"{drawn:.{DIGITS}g}")
    return rounded if not values.is_whole and values.low < rounded < values.high else drawn


def _distributions(sweep: Sweep) -> dict[str, Any]:
    """Optuna picks an index into each list, because the values may be lists or tables."""
    kinds = load_optuna().distributions

    def of(values: list[Any] | Range) -> Any:
        if isinstance(values, list):
            return kinds.CategoricalDistribution(range(len(values)))
        kind = kinds.IntDistribution if values.is_whole else kinds.FloatDistribution
        return kind(values.low, values.high, log=values.log)

    return {key: of(values) for key, values in sweep.space.items()}


def _study(sweep: Sweep, trials: Sequence[Trial], sampler: Any = None) -> Any:
    study = load_optuna().create_study(direction=f"{sweep.mode}imize", sampler=sampler)
    study.add_trials([_optuna_trial(sweep, each) for each in trials])
    return study


def _optuna_trial(sweep: Sweep, trial: Trial) -> Any:
    """A diverged trial counts as pruned before its first score, which Optuna ranks last."""
    kinds = load_optuna().trial
    state = {"unfinished": "RUNNING", "finished": "COMPLETE"}.get(trial.state, "PRUNED")
    places = {k: v.index(trial.settings[k]) for k, v in sweep.space.items() if isinstance(v, list)}
    return kinds.create_trial(
        state=kinds.TrialState[state],
        value=trial.value if trial.state == "finished" else None,
        params=trial.settings | places,
        distributions=_distributions(sweep),
        intermediate_values={} if trial.error else trial.curve,
    )
