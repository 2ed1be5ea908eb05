"""Finds what makes a score look better than it is: data that is on both sides."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from hpcdl.config import Config
from hpcdl.data import HostArray
from hpcdl.data.dataset import Dataset
from hpcdl.data.provenance import Seen
from hpcdl.data.splitting import ALLOW_LEAKS, Copies, repeats_by_chance, shared_groups, without
from hpcdl.engine.protocol.messages import Split
from hpcdl.errors import UserError, some

TITLES = {"train": "training", "valid": "validation", "test": "test"}
SCORED: tuple[Split, ...] = "valid", "test"
TOO_GOOD = "so the score may be too good"
FEW_COPIES = 0.05  # of the scored rows, or of those that a model remembers
ALLOWED = f"data.allow_leaks is set, {TOO_GOOD}."


class Leak(NamedTuple):
    text: str  # completes "the model ..."
    is_slight: bool = False  # a few duplicates, as public datasets have


def separated(
    train: Copies, given: Mapping[Split, Dataset], allow_leaks: bool
) -> tuple[dict[Split, Dataset], list[str]]:
    """Returns what may be scored of each given dataset, and warnings.

    Raises:
        UserError: If two of the datasets share a group, or one is a copy, and that is not allowed.
    """
    leaks = [*_between_splits(train.dataset, given)]
    if allow_leaks:
        return dict(given), leaks or [ALLOWED]
    if leaks:
        raise UserError(f"{leaks[0]} Keep each subject and row on one side. {ALLOW_LEAKS}")
    scored, earlier, warnings = dict(given), [train], []
    for split, dataset in given.items():
        own = Copies(dataset)
        is_copy = np.any([each.in_other(own) for each in earlier], axis=0)
        scored[split] = without(dataset, is_copy, dataset.path)
        earlier.append(own)
        if is_copy.any():
            warnings.append(
                f"{is_copy.sum():,} of the {len(dataset):,} {dataset.schema.kind} of "
                f"{dataset.path} are copies of training or validation data, and are not scored."
            )
    return scored, warnings


def with_stored_leaks(config: Config, stored: Mapping[str, Any], key: str) -> Config:
    """What is resumed keeps its splits. One that does not record `key` allowed leaks."""
    if (allowed := bool(stored.get(key, True))) < config.data.allow_leaks:
        raise UserError("data.allow_leaks was not set at the start. Unset it, or start anew.")
    return replace(config, data=replace(config.data, allow_leaks=allowed))


def scored_test(
    data: Path, paths: Mapping[str, Path | None], allow_leaks: bool, held: ExitStack
) -> tuple[Dataset, HostArray]:
    """Opens the test data among `paths`, and returns it with the items that a run scores."""
    train = held.enter_context(Dataset(data))
    splits: list[Split] = [each for each in SCORED if paths.get(each)]
    given = {each: held.enter_context(Dataset(str(paths[each]))) for each in splits}
    conformed = {split: each.conformed(train.schema, False) for split, each in given.items()}
    items = separated(Copies(train), conformed, allow_leaks)[0]["test"].selection
    return given["test"], np.arange(len(given["test"])) if items is None else items


def _between_splits(train: Dataset, given: Mapping[Split, Dataset]) -> Iterator[str]:
    for (name, one), (other_name, other) in combinations([("train", train), *given.items()], 2):
        both = f"the {TITLES[name]} and the {TITLES[other_name]} data"
        if one.fingerprint() == other.fingerprint():
            yield f"{both} are the same, {TOO_GOOD}."
        elif shared := shared_groups(other.group_names(), one.group_names()):
            yield f"{both} share {len(shared):,} group(s), {TOO_GOOD}: {some(shared)}."


def with_earlier_training(
    earlier: Sequence[Seen | None], dataset: Dataset, name: str, allow_leaks: bool
) -> list[str]:
    """Returns warnings, or refuses. `earlier` are the trainings behind a run's first weights."""
    model, data = "the model of --init-from", f"the {TITLES[name]} data"
    if leak := leak_from(earlier, dataset, data):
        if not (allow_leaks or leak.is_slight):
            cure = "Hold out what that run held out, or give other data."
            raise UserError(f"{model} {leak.text} {cure} {ALLOW_LEAKS}")
        return [f"{model} {leak.text}"]
    if None in earlier and dataset.selection is not None:
        return [
            f"{model} has no record of what it was trained on. If that was this dataset, {data} "
            "is likely part of it, and the score too good."
        ]
    return []


def leak_from(trainings: Sequence[Seen | None], dataset: Dataset, name: object) -> Leak | None:
    """Says what of a dataset a model was trained on, as far as the model's record shows."""
    known = [each for each in trainings if each]
    if shared := shared_groups(dataset.group_names(), (e for each in known for e in each.groups)):
        return Leak(f"was trained on groups of {name}, {TOO_GOOD}: {some(shared)}.")
    found = [(rows, seen) for seen in known if (rows := seen.rows_in(dataset))]
    if not found or repeats_by_chance(dataset):
        return None
    rows, seen = max(found, key=lambda each: each[0] / each[1].share)
    # The model remembers only a sample, so each row that is found stands for several.
    estimate = min(round(rows / seen.share), dataset.rows) if rows > 1 else rows
    count = f"about {estimate:,}" if estimate > rows else f"at least {rows:,}"
    return Leak(
        f"was trained on {count} of the {dataset.rows:,} rows of {name}, {TOO_GOOD}.",
        is_slight=estimate <= FEW_COPIES * dataset.rows and rows <= FEW_COPIES * seen.row_count,
    )
