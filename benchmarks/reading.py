"""Reads a dataset of several pools in order, then as an epoch's shuffled batches."""

import tempfile
import time
from pathlib import Path

import click
import h5py
import numpy as np
from common import processor, spread

from hpcdl import ShardWriter
from hpcdl.data.batcher import SampleBatcher
from hpcdl.data.dataset import Dataset
from hpcdl.data.plan import SamplePlan

ROW_BYTES, BATCH = 3072, 128


def in_order(folder: Path) -> None:
    for path in sorted(folder.glob("*.h5")):
        with h5py.File(path) as file:
            x, y = file["x"], file["y"]
            for start in range(0, len(x), BATCH):
                x[start : start + BATCH], y[start : start + BATCH]


def shuffled(folder: Path) -> None:
    with Dataset(folder) as dataset:
        plan = SamplePlan(len(dataset), ROW_BYTES, BATCH, seed=0)
        batcher = SampleBatcher(dataset, plan)
        for span in plan.spans(0):
            batcher.prefetch(0, span.start)
            if span.stop < plan.batches:
                batcher.prefetch(0, span.stop)
            for index in span:
                batcher.batch(0, index)
        batcher.close()


@click.command(help=__doc__)
@click.option("--megabytes", default=1000)
def main(megabytes: int) -> None:
    rates: dict[str, list[float]] = {"in_order": [], "shuffled": []}
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch, "set"), 10**6 // ROW_BYTES
        with ShardWriter(folder) as writer:
            for _ in range(megabytes):
                writer.append(np.ones((rows, ROW_BYTES), np.uint8), np.arange(rows) % 10)
        for read in (in_order, shuffled) * 5:
            start = time.perf_counter()
            read(folder)
            rates[read.__name__].append(megabytes / (time.perf_counter() - start))
    print(f"{processor()}; {megabytes} MB in the page cache; median (range) of 5")
    for name, values in rates.items():
        print(f"{name}  {spread(values, ',.0f')} MB/s")
    print(f"ratio     {spread(np.divide(rates['shuffled'], rates['in_order']).tolist(), '.2f')}")


if __name__ == "__main__":
    main()
