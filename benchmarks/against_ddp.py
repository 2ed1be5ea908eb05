"""Trains `mlp` on Fashion-MNIST with two workers, in turn under hpcdl and under PyTorch DDP."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
from common import FASHION_MNIST, hpcdl, import_fashion_mnist, processor, spread


def speed(result: dict[str, Any]) -> float:
    return result["samples"] / result["train_seconds"]


@click.command(help=__doc__)
@click.option("--data", type=Path, default=FASHION_MNIST, help="The folder of the four IDX files.")
@click.option("--seeds", default=5, help="Pairs of runs.")
def main(data: Path, seeds: int) -> None:
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as scratch:
        train, test = import_fashion_mnist(data, Path(scratch))
        for seed in range(seeds):
            run = Path(scratch, f"run{seed}")
            settings = [
                f"--set=train.{each}" for each in (f"seed={seed}", "device=cpu", "threads=1")
            ]
            hpcdl("train", "mlp", "--data", train, "--test", test, "--out", run, "-n", 3, *settings)
            ours.append(json.loads((run / "summary.json").read_text()))
            peer = [sys.executable, Path(__file__).with_name("ddp_peer.py"), train, test]
            peer += [str(seed), str(round(ours[-1]["epochs"]))]
            theirs.append(json.loads(subprocess.check_output(peer, timeout=3600)))

    print(f"{processor()}; median (range) over {seeds} seeds")
    for name, results in ("hpcdl", ours), ("DDP", theirs):
        accuracy = spread([each["test"]["accuracy"] for each in results], ".4f")
        samples = {each["samples"] for each in results}
        rate = spread(list(map(speed, results)), ",.0f")
        print(f"{name:6} {rate} samples/s, accuracy {accuracy}, samples {samples}")
    ratios = [speed(a) / speed(b) for a, b in zip(ours, theirs, strict=True)]
    print(f"ratio  {spread(ratios, '.2f')}")


if __name__ == "__main__":
    main()
