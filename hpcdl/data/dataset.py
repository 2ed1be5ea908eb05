"""A dataset, or a part of one, as a model sees it."""

import copy
from pathlib import Path
from typing import Self

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.manifest import Schema
from hpcdl.data.shards import ShardStore
from hpcdl.errors import UserError, some
from hpcdl.files import PathLike


class Dataset:
    """Samples are addressed by position, and positions given to any method must ascend."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.store = ShardStore(self.path)
        self.manifest = self.store.manifest
        self.schema = self.manifest.schema
        self.selection: HostArray | None = None  # the stored samples in this part; None is all
        self._class_numbers: HostArray | None = None
        self._feature_order: list[int] | None = None

    def __len__(self) -> int:
        return self.manifest.samples if self.selection is None else len(self.selection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.close()

    def select(self, positions: HostArray) -> Self:
        part = copy.copy(self)
        part.selection = self._stored(positions)
        return part

    def inputs(self, positions: HostArray, out: HostArray | None = None) -> HostArray:
        """`out` is an earlier result, at least as long, whose memory may be used again."""
        if self._feature_order is None:
            return self.store.read("x", self._stored(positions), out)
        return self.store.read("x", self._stored(positions))[:, self._feature_order]

    def labels(self, positions: HostArray) -> HostArray:
        y = self.store.read("y", self._stored(positions))
        return y if self._class_numbers is None else self._class_numbers[y]

    def groups(self) -> HostArray:
        """Each sample's index into the manifest's groups."""
        return self.store.read("group", self._stored(np.arange(len(self))))

    def conformed(self, schema: Schema, labelled: bool = True) -> Self:
        """This dataset with the class numbers and column order of a model's `schema`."""
        mine, part = self.schema, copy.copy(self)
        if schema.features and mine.features and mine.features != schema.features:
            place = {name.casefold(): index for index, name in enumerate(mine.features)}
            if missing := [name for name in schema.features if name.casefold() not in place]:
                raise UserError(f"{self.path} lacks columns that the model takes: {some(missing)}.")
            part._feature_order = [place[name.casefold()] for name in schema.features]
        elif mine.shape != schema.shape:
            raise UserError(
                f"{self.path} has inputs of shape {list(mine.shape)}, but the model takes "
                f"{list(schema.shape)}. Import it as the training data was."
            )
        if labelled:
            self._check_labels(schema)
            if mine.classes != schema.classes:
                number = {name: index for index, name in enumerate(schema.classes)}
                part._class_numbers = np.array([number.get(c, -1) for c in mine.classes], np.int32)
        part.schema = schema
        return part

    def _check_labels(self, schema: Schema) -> None:
        mine = self.schema
        if mine.task is None:
            raise UserError(f"{self.path} has no labels, so it serves only `hpcdl predict`.")
        if mine.task != schema.task:
            raise UserError(
                f"{self.path} is a dataset to {mine.task}, but the model's task is to "
                f"{schema.task}. Import it with --task {schema.task}."
            )
        if len(mine.targets) != len(schema.targets) or (
            mine.targets != schema.targets and set(mine.targets) == set(schema.targets)
        ):
            raise UserError(
                f"{self.path} has the targets {some(mine.targets)}, but the model has "
                f"{some(schema.targets)}. Import it as the training data was."
            )
        counts = zip(mine.classes, self.manifest.class_counts, strict=True)
        known = set(schema.classes)
        if unknown := [name for name, count in counts if count and name not in known]:
            raise UserError(
                f"{self.path} has classes that the training data lacks: {some(unknown)}. "
                f"The model knows {some(schema.classes)}."
            )

    def _stored(self, positions: HostArray) -> HostArray:
        return positions if self.selection is None else self.selection[positions]


def hold_out(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """Splits off a random `fraction`: of the groups where there are some, else of the samples."""
    grouped = bool(dataset.manifest.groups)
    units = dataset.groups() if grouped else np.arange(len(dataset))
    distinct = np.unique(units)
    count = max(1, round(fraction * len(distinct)))
    if count >= len(distinct):
        raise UserError(
            f"validation.fraction = {fraction} leaves nothing to train on, as {dataset.path} has "
            f"{len(distinct)} {'group' if grouped else 'sample'}(s). Lower it, or use --valid."
        )
    held = np.isin(units, np.random.default_rng(seed).choice(distinct, count, replace=False))
    return dataset.select(np.flatnonzero(~held)), dataset.select(np.flatnonzero(held))
