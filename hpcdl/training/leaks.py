"""Finds what makes a score look better than it is: data that is on both sides."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from hpcdl.data.dataset import Dataset
from hpcdl.data.provenance import Seen, shared_groups
from hpcdl.engine.protocol.messages import Split
from hpcdl.errors import some

TITLES = {"train": "training", "valid": "validation", "test": "test"}
TOO_GOOD = "so the score may be too good"


def between_splits(train: Dataset, given: Mapping[Split, Dataset]) -> Iterator[str]:
    """Of whole datasets. Only warnings, as some official splits share their speakers."""
    for (name, one), (other_name, other) in combinations([("train", train), *given.items()], 2):
        both = f"the {TITLES[name]} and the {TITLES[other_name]} data"
        if one.fingerprint() == other.fingerprint():
            yield f"{both} are the same, {TOO_GOOD}."
        elif shared := shared_groups(other.group_names(), one.group_names()):
            yield f"{both} share {len(shared):,} group(s), {TOO_GOOD}: {some(shared)}."


def with_earlier_training(earlier: Sequence[Seen | None], dataset: Dataset, name: str) -> list[str]:
    """`earlier` are the trainings behind the model that a run starts from."""
    model, known = "the model of --init-from", [each for each in earlier if each]
    data = f"the {TITLES[name]} data"
    if shared := trained_groups(known, dataset):
        return [f"{model} was trained on groups of {data}, {TOO_GOOD}: {some(shared)}."]
    if rows := max((each.rows_in(dataset) for each in known), default=0):
        return [
            f"{model} was trained on at least {rows:,} of the {dataset.rows:,} rows of {data}, "
            f"{TOO_GOOD}. Hold out what that run held out, or give other data."
        ]
    if len(known) < len(earlier) and dataset.selection is not None:
        return [
            f"{model} has no record of what it was trained on. If that was this dataset, {data} "
            "is likely part of it, and the score too good."
        ]
    return []


def trained_groups(trainings: Sequence[Seen | None], dataset: Dataset) -> list[str]:
    groups = (name for each in trainings if each for name in each.groups)
    return shared_groups(dataset.group_names(), groups)
