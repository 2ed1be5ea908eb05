"""Keeps equal rows, and each subject however it is spelt, on one side of a split."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from hpcdl.data import HostArray
from hpcdl.data.checksums import HASH
from hpcdl.data.dataset import Dataset
from hpcdl.data.fitting import even_sample
from hpcdl.data.shards import PIECE_BYTES
from hpcdl.errors import UserError

ALLOW_LEAKS = "If you mean it, set data.allow_leaks = true."
COMMON_COUNT, COMMON_SHARE = 20, 0.01  # a row that occurs so often is a value, and not a copy
CHANCE_BITS = 3  # rows repeat by chance if one in 2 ** 3 would, with independent columns


def group_key(name: str) -> tuple[str, ...]:
    """Return a key under which "P-07", "p7" and "p 7.0" are one subject."""
    text = unicodedata.normalize("NFKC", name).casefold().strip().removesuffix(".0")
    return tuple(part.lstrip("0") for part in re.findall(r"\d+|[^\d\s_.,/-]+", text))


def shared_groups(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """Return the `names` that are among `others`, in any spelling."""
    known = set(map(group_key, others))
    return [name for name in names if group_key(name) in known]


def row_hashes(x: HostArray) -> Iterator[int]:
    return map(xxh3_64_intdigest, np.ascontiguousarray(x, np.float32))


def hashes_of_rows(dataset: Dataset, signed_zeros: bool = True) -> HostArray:
    hashes, step = np.empty(dataset.rows, HASH), max(1, PIECE_BYTES // dataset.store.row_bytes)
    for start in range(0, dataset.rows, step):
        x = dataset.inputs(np.arange(start, min(start + step, dataset.rows)))
        hashes[start : start + step] = np.fromiter(row_hashes(x if signed_zeros else x + 0), HASH)
    return hashes


def item_hashes(dataset: Dataset) -> HostArray:
    """Return a hash of the inputs of each sample, recording or utterance."""
    hashes = hashes_of_rows(dataset, signed_zeros=False)
    if not dataset.is_sequences:
        return hashes
    items = np.split(hashes, dataset.starts[1:-1])
    return np.fromiter((xxh3_64_intdigest(each.data) for each in items), HASH)


class _Distinct(NamedTuple):
    hashes: HostArray  # ascending
    first: HostArray  # the first item that has each
    kinds: HostArray  # the place of each item's hash
    counts: HostArray


class Copies:
    """Finds the items that are copies of a dataset's. Those that repeat by chance are not.

    It reads the dataset once, when it is first asked.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    @cached_property
    def _distinct(self) -> _Distinct:
        hashes = item_hashes(self.dataset)
        return _Distinct(
            *np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
        )

    def in_other(self, other: "Copies") -> HostArray:
        """Return whether each item of `other` is a copy of one here."""
        own, theirs = self._distinct.hashes, other._distinct
        places = np.searchsorted(own, theirs.hashes).clip(max=len(own) - 1)
        if (found := own[places] == theirs.hashes).any():
            found &= self._is_telling[places]
        return np.asarray(found[theirs.kinds])

    def of_items(self, items: HostArray, sources: HostArray) -> HostArray:
        """Return whether each of `items` is a copy of one of `sources`."""
        hashes, _, kinds, _ = self._distinct
        found = (np.bincount(kinds[sources], minlength=len(hashes)) > 0)[kinds[items]]
        return np.asarray(found & self._is_telling[kinds[items]] if found.any() else found)

    def leaders(self) -> HostArray:
        """Return, for each group or else each item, the first one that it must stay with.

        A group stays with its other spellings, and with a group of which half of it is a copy.
        """
        names, (_, first, kinds, _) = self.dataset.manifest.groups, self._distinct
        units = self.dataset.groups() if names else np.arange(len(self.dataset))
        originals, count = units[first[kinds]], len(names) or len(units)
        if (is_copy := originals != units).any():
            is_copy &= self._is_telling[kinds]
        if not names:
            return np.where(is_copy, originals, units)
        from scipy.sparse import coo_array, csgraph

        links = units[is_copy].astype(np.int64) * count + originals[is_copy]
        links, shared = np.unique(links, return_counts=True)
        links = links[2 * shared >= np.bincount(units, minlength=count)[links // count]]
        spelt: dict[tuple[str, ...], int] = {}
        alike = [at * count + spelt.setdefault(group_key(e), at) for at, e in enumerate(names)]
        ends = np.divmod(np.append(links, alike), count)
        graph = coo_array((np.ones(len(ends[0])), ends), (count, count))
        parts = csgraph.connected_components(graph, directed=False)[1]
        return np.asarray(np.unique(parts, return_index=True)[1][parts])

    @cached_property
    def _is_telling(self) -> HostArray:
        """Whether each distinct item is too rare to occur again by chance."""
        items, counts = len(self.dataset), self._distinct.counts
        if len(counts) * COMMON_COUNT <= items or repeats_by_chance(self.dataset):
            return np.zeros(len(counts), bool)
        return np.asarray(counts < max(COMMON_COUNT, COMMON_SHARE * items))


def repeats_by_chance(dataset: Dataset) -> bool:
    """Return whether the columns' entropy allows so few items that new ones often equal old."""
    x = even_sample(dataset)
    bits_left = (math.log2(len(dataset)) + CHANCE_BITS) * len(dataset) / dataset.rows
    for column in x.reshape(len(x), -1).T:
        shares = np.unique(column, return_counts=True)[1] / len(x)
        if (bits_left := bits_left + float(shares @ np.log2(shares))) < 0:
            return False
    return True


def hold_out(
    dataset: Dataset,
    fraction: float,
    seed: int,
    allow_leaks: bool = False,
    copies: Copies | None = None,
) -> tuple[Dataset, Dataset]:
    """Split off a random fraction of the groups, or of the items if there are no groups.

    `copies` are the dataset's, if the caller has them already.
    """
    grouped = bool(dataset.manifest.groups)
    copies = None if allow_leaks else copies or Copies(dataset)
    own = dataset.groups() if grouped else np.arange(len(dataset))
    units = copies.leaders()[own] if copies else own
    distinct = np.flatnonzero(np.bincount(units))
    count = max(1, round(fraction * len(distinct)))
    if count >= len(distinct):
        raise UserError(
            f"validation.fraction = {fraction} leaves nothing to train on, as {dataset.path} has "
            f"{len(distinct)} {'groups' if grouped else dataset.schema.kind} that differ. "
            "Lower it, or use --valid."
        )
    is_held = np.isin(units, np.random.default_rng(seed).choice(distinct, count, replace=False))
    kept, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    valid = dataset.select(held)
    if copies:
        valid = without(valid, copies.of_items(held, kept), "the held-out data")
    return dataset.select(kept), valid


def without(dataset: Dataset, is_copy: HostArray, name: object) -> Dataset:
    """Return the items that may be scored."""
    if not is_copy.any():
        return dataset
    return dataset.select(not_copied(np.arange(len(dataset)), is_copy, name))


def not_copied(items: HostArray, is_copy: HostArray, name: object) -> HostArray:
    if is_copy.all():
        raise UserError(
            f"{name} holds only copies of data that the model learns from or is chosen on, so its "
            f"score would be too good. Score other data. {ALLOW_LEAKS}"
        )
    return np.asarray(items[~is_copy])
