"""Which items each fold trains on and tests, and splits.json, which docs/studies.md describes."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct, json

from hpcdl.data.dataset import Dataset
from hpcdl.data.splitting import ALLOW_LEAKS, Copies, not_copied
from hpcdl.engine.protocol.messages import Split
from hpcdl.errors import UserError, suggest
from hpcdl.files import written_whole
from hpcdl.native.backends.base import HostArray
from hpcdl.study.records import Record, read_record
from hpcdl.training.request import Fold

TARGET_STRATA = 10

MAX_CELLS = 1 << 28  # of the table of folds by units


class Side(IntEnum):
    UNUSED, TRAIN, VALID, TEST = range(4)


class Units:
    """What a split never divides: a dataset's groups, or else its items."""

    def __init__(self, dataset: Dataset, allow_leaks: bool = False) -> None:
        self.dataset, groups = dataset, dataset.manifest.groups
        self._allows_leaks = allow_leaks
        self.are_groups = bool(groups)
        self.noun = "groups" if groups else dataset.schema.kind
        self.names: Sequence[str | int] = groups or range(len(dataset))
        self.of_items = dataset.groups() if groups else np.arange(len(dataset))

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def copies(self) -> Copies | None:
        return None if self._allows_leaks else Copies(self.dataset)

    @cached_property
    def leaders(self) -> HostArray:
        """For each unit, the first of those that must stay on one side with it."""
        return self.copies.leaders() if self.copies else np.arange(len(self))

    @cached_property
    def strata(self) -> HostArray:
        """Each unit's most common class, or the decile of its first target or rarest label."""
        dataset, strata = self.dataset, np.zeros(len(self), np.int64)
        if dataset.schema.task == "transcribe" or dataset.schema.target_shape:
            return strata
        labels = np.asarray(dataset.all_labels())
        units = dataset.per_sample(self.of_items).astype(np.int64)
        if dataset.schema.has_targets:
            is_labels = dataset.schema.task == "multilabel"
            values = labels[:, (labels == 1).sum(axis=0).argmin() if is_labels else 0]
            known = np.bincount(units, ~np.isnan(values))
            means = np.bincount(units, np.nan_to_num(values)) / np.maximum(known, 1)
            if is_labels and not self.are_groups:
                return np.asarray(means > 0, np.int64)
            return np.asarray(means.argsort().argsort() * TARGET_STRATA // len(self))
        width = len(dataset.schema.classes)
        pairs, counts = np.unique((units * width + labels)[labels >= 0], return_counts=True)
        owners, classes = np.divmod(pairs[np.argsort(-counts, kind="stable")], width)
        owners, commonest = np.unique(owners, return_index=True)
        strata[owners] = classes[commonest]
        return strata

    def shuffled(self, chosen: HostArray, random: np.random.Generator) -> HostArray:
        """Shuffles within each stratum, so that any evenly spaced selection is stratified."""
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
        items = {k: np.flatnonzero(sides == side) for k, side in scored.items() if side in sides}
        used = train = np.flatnonzero(sides == Side.TRAIN)
        if copies := self.units.copies:
            for name, own in items.items():
                place = f"the {name} side of fold {index}"
                items[name] = not_copied(own, copies.of_items(own, used), place)
                used = np.append(used, own)
        return Fold(train, items)

    def with_validation(self, fraction: float, seed: int) -> "Splits":
        """Each fold that has no validation side takes `fraction` of its training side for one."""
        sides, random = self.sides.copy(), np.random.default_rng([seed, 1])
        for index, fold in enumerate(sides):
            if not fraction or Side.VALID in fold:
                continue
            leaders = self.units.leaders
            train = self.units.shuffled(np.unique(leaders[fold == Side.TRAIN]), random)
            count = max(1, round(fraction * len(train)))
            if count >= len(train):
                raise UserError(
                    f"validation.fraction = {fraction} leaves fold {index} nothing to train on, as "
                    f"its training side has {len(train)} {self.units.noun}. Lower it."
                )
            places = (np.arange(count) + random.random()) * len(train) / count
            fold[(fold == Side.TRAIN) & np.isin(leaders, train[places.astype(int)])] = Side.VALID
        return Splits(self.units, sides)


def deal(units: Units, folds: int, seed: int) -> Splits:
    """Each unit is tested in one fold. Within each stratum, folds differ by at most one unit."""
    leaders = np.unique(units.leaders)
    if not 2 <= folds <= len(leaders):
        raise UserError(
            f"{units.dataset.path} has {len(leaders)} {units.noun}, which cannot make {folds} "
            "folds. There must be two folds or more, and each needs one of them to test."
        )
    order = units.shuffled(leaders, np.random.default_rng([seed, 0]))
    _check_size(folds, units)
    sides = np.full((folds, len(units)), Side.TRAIN, np.int8)
    sides[np.arange(len(order)) % folds, order] = Side.TEST
    return Splits(units, sides[:, units.leaders])


def _check_size(folds: int, units: Units) -> None:
    if folds * len(units) > MAX_CELLS:
        raise UserError(
            f"{folds:,} folds of {len(units):,} {units.noun} are over the limit of "
            f"{MAX_CELLS:,} for their product. Use fewer folds."
        )


class _Fold(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    train: list[str | int] | None = None  # None means everything that is not validated or tested
    valid: tuple[str | int, ...] = ()
    test: list[str | int]


class _File(Record, frozen=True, kw_only=True, tag="hpcdl-splits", forbid_unknown_fields=True):
    version: int = 1
    by: Literal["group", "item"] = "group"
    folds: Annotated[list[_Fold], Meta(min_length=1)]


def write_splits(splits: Splits, path: Path) -> None:
    units, folds = splits.units, []
    for sides in splits.sides:
        unused, train, valid, test = (
            [units.names[each] for each in np.flatnonzero(sides == side).tolist()] for side in Side
        )
        is_listed = units.are_groups or unused  # items are many, and nobody reads them
        folds.append(_Fold(train=train if is_listed else None, valid=tuple(valid), test=test))
    record = _File(by="group" if units.are_groups else "item", folds=folds)
    text = json.format(json.encode(record), indent=2 if units.are_groups else 0)
    with written_whole(path) as draft:  # it has no checksum, since people edit it
        draft.write_bytes(text + b"\n")


def read_splits(path: Path, units: Units) -> Splits:
    record = read_record(_File, path, 'It must look like {"folds": [{"test": ["ann", "bob"]}]}.')
    data = units.dataset.path
    if record.by == "item" and units.are_groups:
        raise UserError(
            f"{path} splits by item, which could put a group of {data} on both sides. Name groups."
        )
    if record.by == "group" and not units.are_groups:
        raise UserError(f"{path} splits by group, but {data} has none. Import it with --group.")

    numbers = {_tidy(name): number for number, name in enumerate(units.names)}
    numbers |= {str(name): number for number, name in enumerate(units.names)}
    _check_size(len(record.folds), units)
    sides = np.full((len(record.folds), len(units)), Side.UNUSED, np.int8)
    for index, (fold, row) in enumerate(zip(record.folds, sides, strict=True)):
        listed = {Side.TEST: fold.test, Side.VALID: fold.valid, Side.TRAIN: fold.train or ()}
        for side, names in listed.items():
            for name in names:
                place = f"{path}, fold {index}: the {record.by} {name!r}"
                number = numbers.get(str(name), numbers.get(_tidy(name)))
                if number is None:
                    cure = f"Its items are 0 to {len(units) - 1}."
                    cure = suggest(str(name), numbers) if units.are_groups else cure
                    raise UserError(f"{place} is not in {data}. {cure}")
                if row[number] not in (Side.UNUSED, side):
                    both = f"{Side(row[number]).name} and {side.name}".lower()
                    raise UserError(
                        f"{place} is on both sides, {both}. Remove it from one of them."
                    )
                if side == Side.TEST and Side.TEST in sides[:index, number]:
                    raise UserError(f"{place} is tested in an earlier fold too. Test it once.")
                row[number] = side
        if fold.train is None:
            row[row == Side.UNUSED] = Side.TRAIN
        if Side.TRAIN not in row or Side.TEST not in row:
            raise UserError(f"{path}, fold {index}: it needs something to train on and to test.")
        for unit in np.flatnonzero(row != row[units.leaders]).tolist() if units.are_groups else ():
            if Side.UNUSED not in (row[unit], row[leader := units.leaders[unit]]):
                raise UserError(
                    f"{path}, fold {index}: {units.names[unit]!r} and {units.names[leader]!r} are "
                    f"one subject, by their names or rows. Put them on one side. {ALLOW_LEAKS}"
                )
    return Splits(units, sides)


def _tidy(name: str | int) -> str:
    return unicodedata.normalize("NFC", str(name).strip())
