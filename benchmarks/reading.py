"""Reads a dataset of several pools into normalised batches: in order, then shuffled."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import h5py
import numpy as np
from common import processor, spread

from hpcdl import ShardWriter
from hpcdl.config import AugmentSettings
from hpcdl.data.batchers import Picks, SampleBatcher
from hpcdl.data.dataset import Dataset
from hpcdl.data.plans import SamplePlan
from hpcdl.data.scaling import Scaling

ROW_BYTES, BATCH = 3072, 128


def in_order(folder: Path) -> None:
    for path in sorted(folder.glob("*.h5")):
        with h5py.File(path) as file:
            x, y = file["x"], file["y"]
            for start in range(0, len(x), BATCH):
                rows = np.arange(len(y[start : start + BATCH]))
                Picks.of(x[start : start + BATCH], rows, [Scaling.identity()]).gathered()


def shuffled(folder: Path) -> None:
    with Dataset(folder) as dataset:
        plan = SamplePlan(len(dataset), ROW_BYTES, BATCH, seed=0)
        batcher = SampleBatcher(dataset, plan, Scaling.identity(), AugmentSettings())
        for span in plan.spans(0):
            batcher.prefetch(0, span.start)
            if span.stop < plan.batches:
                batcher.prefetch(0, span.stop)
            for index in span:
                batcher.batch(0, index)
        batcher.close()


def seconds(read: Callable[[Path], None], folder: Path, cold: bool) -> float:
    for path in folder.iterdir() if cold else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    read(folder)
    return time.perf_counter() - start


@click.command(help=__doc__)
@click.option("--megabytes", default=1000)
def main(megabytes: int) -> None:
    print(f"{processor()}; {megabytes} MB; median (range) of 5")
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch, "set"), 10**6 // ROW_BYTES
        with ShardWriter(folder) as writer:
            for _ in range(megabytes):
                writer.append(np.ones((rows, ROW_BYTES), np.uint8), np.arange(rows) % 10)
        for source, cold in ("disk", True), ("page cache", False):
            times = [
                [seconds(read, folder, cold) for read in (in_order, shuffled)] for _ in range(5)
            ]
            ordered, mixed = megabytes / np.transpose(times)
            print(
                f"{source}: in order {spread(ordered, ',.0f')} MB/s, shuffled "
                f"{spread(mixed, ',.0f')} MB/s, ratio {spread(mixed / ordered, '.2f')}"
            )


if __name__ == "__main__":
    main()
