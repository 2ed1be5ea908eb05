"""Which side of each fold each group, or each item where there are no groups, is on."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.dataset import Dataset
from hpcdl.easgd.messages import Split
from hpcdl.errors import UserError
from hpcdl.training.job import Fold

TARGET_STRATA = 10


class Side(IntEnum):
    UNUSED, TRAIN, VALID, TEST = range(4)


class Units:
    """What a split never divides: a dataset's groups, or else its items."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, groups = dataset, dataset.manifest.groups
        self.are_groups = bool(groups)
        self.noun = "groups" if groups else dataset.schema.kind
        self.names: Sequence[str | int] = groups or range(len(dataset))
        self.of_items = dataset.groups() if groups else np.arange(len(dataset))

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def strata(self) -> HostArray:
        """Each one's commonest class, or the decile of its first target."""
        dataset, strata = self.dataset, np.zeros(len(self), np.int64)
        if dataset.schema.task == "transcribe":
            return strata
        labels = np.asarray(dataset.all_labels())
        units = dataset.per_sample(self.of_items).astype(np.int64)
        if dataset.schema.task == "regress":
            means = np.bincount(units, labels[:, 0]) / np.bincount(units)
            return np.asarray(means.argsort().argsort() * TARGET_STRATA // len(self))
        width = len(dataset.schema.classes)
        pairs, counts = np.unique((units * width + labels)[labels >= 0], return_counts=True)
        owners, classes = np.divmod(pairs[np.argsort(-counts, kind="stable")], width)
        owners, commonest = np.unique(owners, return_index=True)
        strata[owners] = classes[commonest]
        return strata

    def shuffled(self, chosen: HostArray, random: np.random.Generator) -> HostArray:
        """Stratum after stratum, so that any even pick from them is stratified."""
        chosen = random.permutation(chosen)
        return chosen[np.argsort(self.strata[chosen], kind="stable")]


@dataclass(frozen=True)
class Splits:
    units: Units
    sides: HostArray  # [fold][unit]

    def __len__(self) -> int:
        return len(self.sides)

    def fold(self, index: int) -> Fold:
        sides = self.sides[index][self.units.of_items]
        scored: dict[Split, Side] = {"valid": Side.VALID, "test": Side.TEST}
        return Fold(
            np.flatnonzero(sides == Side.TRAIN),
            {name: np.flatnonzero(sides == side) for name, side in scored.items() if side in sides},
        )

    def with_validation(self, fraction: float, seed: int) -> "Splits":
        """Each fold that has no validation side takes `fraction` of its training side for one."""
        sides, random = self.sides.copy(), np.random.default_rng([seed, 1])
        for index, fold in enumerate(sides):
            if not fraction or Side.VALID in fold:
                continue
            train = self.units.shuffled(np.flatnonzero(fold == Side.TRAIN), random)
            count = max(1, round(fraction * len(train)))
            if count >= len(train):
                raise UserError(
                    f"validation.fraction = {fraction} leaves fold {index} nothing to train on, as "
                    f"its training side has {len(train)} {self.units.noun}. Lower it."
                )
            places = (np.arange(count) + random.random()) * len(train) / count
            fold[train[places.astype(int)]] = Side.VALID
        return Splits(self.units, sides)


def deal(units: Units, folds: int, seed: int) -> Splits:
    """Each unit is tested in one fold. Within each stratum, folds differ by at most one unit."""
    if not 2 <= folds <= len(units):
        raise UserError(
            f"{units.dataset.path} has {len(units)} {units.noun}, which cannot make {folds} folds. "
            "There must be two folds or more, and each needs one of them to test."
        )
    order = units.shuffled(np.arange(len(units)), np.random.default_rng([seed, 0]))
    sides = np.full((folds, len(units)), Side.TRAIN, np.int8)
    sides[np.arange(len(units)) % folds, order] = Side.TEST
    return Splits(units, sides)
