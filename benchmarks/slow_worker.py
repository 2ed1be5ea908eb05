"""Trains `mlp` on Fashion-MNIST with one of two workers slowed to a quarter, and each alone."""

import json
import tempfile
from pathlib import Path

import click
from common import FASHION_MNIST, hpcdl, import_fashion_mnist, processor, spread

SLOWED = """
import time
from hpcdl.mpi.launcher import current_launch
from hpcdl.native.learner import NativeLearner

def slowed(plain):
    def call(*arguments):
        began = time.perf_counter()
        result = plain(*arguments)
        time.sleep(3 * (time.perf_counter() - began))
        return result
    return call

if current_launch().rank == {rank}:
    for name in "batches", "train", "results":  # `results` runs the steps that are still queued
        setattr(NativeLearner, name, slowed(getattr(NativeLearner, name)))
"""


@click.command(help=__doc__)
@click.option("--data", type=Path, default=FASHION_MNIST, help="The folder of the four IDX files.")
@click.option("--rounds", default=3)
def main(data: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        train, _ = import_fashion_mnist(data, Path(scratch))

        def speed(ranks: int, slowed: int | None) -> float:
            run, plugin = Path(tempfile.mkdtemp(dir=scratch)), Path(scratch, "slowed.py")
            plugin.write_text(SLOWED.format(rank=slowed))
            settings = (f"--set=train.{each}" for each in ("epochs=1", "device=cpu", "threads=1"))
            options = f"--data={train}", f"--out={run}", f"-n{ranks}", f"--plugin={plugin}"
            hpcdl("train", "mlp", *options, *settings)
            return json.loads((run / "summary.json").read_text())["samples_per_second"]

        speeds = [(speed(1, None), speed(1, 0), speed(3, 2)) for _ in range(rounds)]
    print(f"{processor()}; samples a second, median (range) of {rounds}")
    for name, column in zip(("fast", "slow", "together"), zip(*speeds, strict=True), strict=True):
        print(f"{name:9}{spread(column, ',.0f')}")
    print(
        f"share of the sum {spread([both / (fast + slow) for fast, slow, both in speeds], '.2f')}"
    )


if __name__ == "__main__":
    main()
