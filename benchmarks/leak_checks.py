"""Times the search for copies, beside one plain read of the same table."""

import resource
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from hpcdl import ShardWriter
from hpcdl.data.dataset import Dataset
from hpcdl.data.splitting import hold_out

PIECE = 100_000


@click.command()
@click.argument("rows", type=int)
def main(rows: int) -> None:
    """Holds out a tenth of ROWS rows of 16 columns, of which one in a hundred is a copy."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with ShardWriter(path := Path(folder, "table")) as writer:
            for _ in range(rows // PIECE):
                x = random.normal(size=(PIECE, 16)).astype(np.float32)
                x[1::100] = x[::100]
                writer.append(x, np.arange(PIECE) % 2)
        with Dataset(path) as dataset:
            began = time.perf_counter()
            for start in range(0, len(dataset), PIECE):
                dataset.inputs(np.arange(start, start + PIECE))
            read = time.perf_counter()
            hold_out(dataset, 0.1, seed=0)
            split = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    click.echo(f"read {read - began:.2f} s, split {split - read:.2f} s, peak {peak:.0f} MiB")


if __name__ == "__main__":
    main()
