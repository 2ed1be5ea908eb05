"""Records what a model was trained on, so that scoring it on the same data gives a warning."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from hpcdl.data import HostArray
from hpcdl.data.checksums import HASH
from hpcdl.data.dataset import Dataset
from hpcdl.data.fitting import sampled_pieces
from hpcdl.data.plans import ranges

STRETCHES, STRETCH_ROWS, SAMPLE_BYTES = 256, 8, 32 << 20


class Seen(Struct, frozen=True):
    """The groups, and a sample of the rows, that one run trained on."""

    groups: tuple[str, ...]
    rows: bytes  # hashes of some rows' inputs, evenly spread

    @classmethod
    def of(cls, dataset: Dataset) -> "Seen":
        count = min(STRETCHES * STRETCH_ROWS, max(SAMPLE_BYTES // dataset.store.row_bytes, 1))
        length = min(-(-count // STRETCHES), dataset.rows)
        starts = np.linspace(0, dataset.rows - length, count // length).astype(np.int64)
        rows = np.unique(ranges(starts, np.full(len(starts), length)))
        # A row that occurs twice, such as silence, does not identify its dataset.
        counts = Counter(_hashes(dataset.inputs(rows)))
        distinct = np.array([key for key, count in counts.items() if count == 1], HASH)
        return cls(tuple(dataset.group_names()), distinct.tobytes())

    def rows_in(self, dataset: Dataset) -> int:
        """Return a lower bound on the number of the dataset's rows that were trained on."""
        known = set(np.frombuffer(self.rows, HASH).tolist())
        pieces = sampled_pieces(dataset, dataset.inputs)
        return len({each for piece in pieces for each in _hashes(piece) if each in known})


def shared_groups(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """Return the `names` that are among `others`, even if a spreadsheet turned 007 into 7."""

    def key(name: str) -> str:
        return name.casefold().removesuffix(".0").lstrip("0")

    known = set(map(key, others))
    return [name for name in names if key(name) in known]


def _hashes(x: HostArray) -> Iterator[int]:
    return (xxh3_64_intdigest(row.astype(np.float32).tobytes()) for row in x)
