"""Trains a recipe with two workers, in turn under hpcdl and under PyTorch DDP."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
from common import FASHION_MNIST, hpcdl, import_fashion_mnist, processor, spread

from hpcdl.native.backends import host_backend


def speed(result: dict[str, Any]) -> float:
    return result["samples"] / result["train_seconds"]


def ddp(
    train: Path, test: Path, seed: int, epochs: int, options: list[str], **variables: str
) -> dict[str, Any]:
    peer = sys.executable, Path(__file__).with_name("ddp_peer.py"), train, test, seed, epochs
    env = os.environ | {"DDP_OPTIONS": ",".join(options), **variables}
    return json.loads(subprocess.check_output(list(map(str, peer)), env=env, timeout=3600))


def fastest_options(one_epoch: Callable[[list[str]], dict[str, Any]]) -> list[str]:
    """Each is kept if it makes the better of two epochs faster."""

    def trial(options: list[str]) -> float:
        fastest = max(speed(one_epoch(options)) for _ in range(2))
        print(f"DDP with {options}: {fastest:,.0f} samples/s", flush=True)
        return fastest

    kept: list[str] = []
    best = trial(kept)
    narrow = ["autocast"] if host_backend().has_bfloat16 else []
    for option in [*narrow, "compress", "compile"]:
        if (tried := trial([*kept, option])) > best:
            kept, best = [*kept, option], tried
    return kept


@click.command(help=__doc__)
@click.option("--data", type=Path, default=FASHION_MNIST, help="The folder of the four IDX files.")
@click.option("--seeds", default=5, help="Pairs of runs.")
@click.option("--recipe", default="mlp")
@click.option("--datasets", type=Path, nargs=2, help="To train and test on, in place of --data.")
@click.option("--epochs", type=int, help="In place of the recipe's.")
def main(
    data: Path, seeds: int, recipe: str, datasets: tuple[Path, Path] | None, epochs: int | None
) -> None:
    ours, theirs, os.environ["DDP_RECIPE"] = [], [], recipe
    with tempfile.TemporaryDirectory() as scratch:
        train, test = datasets or import_fashion_mnist(data, Path(scratch))
        options = fastest_options(partial(ddp, train, test, 0, 1))
        for seed in range(seeds):
            run = Path(scratch, f"run{seed}")
            settings = [
                f"--set=train.{each}" for each in (f"seed={seed}", "device=cpu", "threads=1")
            ]
            settings += [f"--set=train.epochs={epochs}"] if epochs else []
            hpcdl(
                "train", recipe, "--data", train, "--test", test, "--out", run, "-n", 3, *settings
            )
            ours.append(json.loads((run / "summary.json").read_text()))
            theirs.append(ddp(train, test, seed, round(ours[-1]["epochs"]), options))

    print(f"{processor()}; {ours[0]['precision']}; DDP with {options}; over {seeds} seeds")
    for name, results in ("hpcdl", ours), ("DDP", theirs):
        accuracy = spread([each["test"]["accuracy"] for each in results], ".4f")
        samples = {each["samples"] for each in results}
        rate = spread(list(map(speed, results)), ",.0f")
        print(f"{name:6} {rate} samples/s, accuracy {accuracy}, samples {samples}")
    ratios = [speed(a) / speed(b) for a, b in zip(ours, theirs, strict=True)]
    print(f"ratio  {spread(ratios, '.2f')}")


if __name__ == "__main__":
    main()
