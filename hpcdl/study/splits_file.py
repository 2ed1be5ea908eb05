"""splits.json, which people may also write themselves. docs/studies.md describes it."""

import unicodedata
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from hpcdl.errors import UserError, suggest
from hpcdl.study.records import Record, read_record, write_record
from hpcdl.study.splits import Side, Splits, Units


class _Fold(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    train: list[str | int] | None = None  # None is all the rest
    valid: tuple[str | int, ...] = ()
    test: list[str | int]


class _File(Record, frozen=True, kw_only=True, tag="hpcdl-splits", forbid_unknown_fields=True):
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
    write_record(record, path, indent=2 if units.are_groups else 0)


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
                    raise UserError(f"{place} is on both sides, {both}. Take it off one.")
                if side == Side.TEST and Side.TEST in sides[:index, number]:
                    raise UserError(f"{place} is tested in an earlier fold too. Test it once.")
                row[number] = side
        if fold.train is None:
            row[row == Side.UNUSED] = Side.TRAIN
        if Side.TRAIN not in row or Side.TEST not in row:
            raise UserError(f"{path}, fold {index}: it needs something to train on and to test.")
    return Splits(units, sides)


def _tidy(name: str | int) -> str:
    return unicodedata.normalize("NFC", str(name).strip())
