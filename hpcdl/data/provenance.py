"""Records what a model was trained on, so that scoring it on the same data is noticed."""

from collections import Counter

import numpy as np
from msgspec import Struct

from hpcdl.data.checksums import HASH
from hpcdl.data.dataset import Dataset
from hpcdl.data.fitting import sampled_pieces
from hpcdl.data.plans import ranges
from hpcdl.data.splitting import hashes_of_rows, row_hashes

STRETCHES, STRETCH_ROWS, SAMPLE_BYTES = 256, 8, 32 << 20


class Seen(Struct, frozen=True):
    """The groups, and a sample of the rows, that one run trained on."""

    groups: tuple[str, ...]
    rows: bytes  # hashes of some rows' inputs, evenly spread
    share: float = 1.0  # of all its rows that those are

    @classmethod
    def of(cls, dataset: Dataset) -> "Seen":
        count = min(STRETCHES * STRETCH_ROWS, max(SAMPLE_BYTES // dataset.store.row_bytes, 1))
        length = min(-(-count // STRETCHES), dataset.rows)
        starts = np.linspace(0, dataset.rows - length, count // length).astype(np.int64)
        rows = np.unique(ranges(starts, np.full(len(starts), length)))
        # A row that occurs twice, such as silence, does not identify its dataset.
        counts = Counter(row_hashes(dataset.inputs(rows)))
        distinct = np.array([key for key, count in counts.items() if count == 1], HASH)
        return cls(tuple(dataset.group_names()), distinct.tobytes(), len(rows) / dataset.rows)

    @property
    def row_count(self) -> int:
        return len(self.rows) // HASH.itemsize

    def is_all_in(self, dataset: Dataset) -> bool:
        """Return whether this is the dataset that the run trained on, or took its data from."""
        return {*self.groups} <= {*dataset.group_names()} and bool(
            np.isin(np.frombuffer(self.rows, HASH), hashes_of_rows(dataset)).all()
        )

    def rows_in(self, dataset: Dataset) -> int:
        """Return a lower bound on the number of the dataset's rows that were trained on."""
        known = set(np.frombuffer(self.rows, HASH).tolist())
        pieces = sampled_pieces(dataset, dataset.inputs)
        return len({each for piece in pieces for each in row_hashes(piece) if each in known})
