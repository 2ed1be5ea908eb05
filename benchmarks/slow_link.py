"""Accuracy against time for `mlp` on Fashion-MNIST, on two hosts joined by a 1 Gbit link.

The hosts are network namespaces, so this needs root. Each point is the mean of whole runs of so
many epochs, one for each seed. The time to the target is interpolated between two points.
"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from against_ddp import fastest_options
from common import FASHION_MNIST, import_fashion_mnist, processor
from matplotlib.figure import Figure

from hpcdl.mpi.launcher import hpcdl_command

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import succeeded
from tests.testbed import Hosts, three_hosts

TARGET = 0.885
VARIANTS = {"hpcdl": (), "hpcdl, 8-bit, tau 8": ("easgd.wire=int8", "easgd.tau=8")}


def ours(
    hosts: Hosts, train: Path, test: Path, epochs: int, seed: int, keys: tuple[str, ...]
) -> dict[str, Any]:
    """The server shares the first host with a worker."""
    run = Path(tempfile.mkdtemp(dir=hosts.folder))
    settings = f"epochs={epochs}", f"seed={seed}", "device=cpu", "threads=1"
    keys += tuple(f"train.{each}" for each in settings)
    options = f"--data={train}", f"--test={test}", f"--out={run}"
    command = hpcdl_command("train", "mlp", *options, *(f"--set={each}" for each in keys))
    succeeded(hosts.run(*hosts.mpiexec(3, hosts=2), *command, timeout=3600))
    return json.loads((run / "summary.json").read_text())


def ddp(
    hosts: Hosts, train: Path, test: Path, epochs: int, seed: int, options: list[str]
) -> dict[str, Any]:
    rendezvous = Path(tempfile.mkdtemp(dir=hosts.folder), "rendezvous")
    variables = "GLOO_SOCKET_IFNAME=eth0", f"DDP_OPTIONS={','.join(options)}"
    peer = "env", *variables, sys.executable, Path(__file__).with_name("ddp_peer.py")

    def rank(number: int) -> str:
        arguments = train, test, seed, epochs, rendezvous, number
        return succeeded(hosts.run(*peer, *arguments, on=number, timeout=3600))

    with ThreadPoolExecutor(2) as pool:
        return json.loads("".join(pool.map(rank, range(2))))


def time_to_target(points: list[tuple[float, float]]) -> float:
    seconds, scores = np.transpose(points)
    return float(np.interp(TARGET, np.maximum.accumulate(scores), seconds, right=np.inf))


def draw(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    axes = Figure(figsize=(6, 3.5), layout="constrained").subplots()
    axes.axhline(TARGET, color="grey", linestyle=":")
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.set(xlabel="seconds of training", ylabel="test accuracy", xlim=0)
    axes.legend(frameon=False)
    axes.figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.option("--data", type=Path, default=FASHION_MNIST, help="The folder of the four IDX files.")
@click.option("--epochs", default=4, help="Of the longest run.")
@click.option("--seeds", default=3)
@click.option("--plot", type=Path, help="A picture to write.")
def main(data: Path, epochs: int, seeds: int, plot: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch, three_hosts(Path(scratch)) as hosts:
        hosts.limit_links(gigabits=1)
        datasets = import_fashion_mnist(data, Path(scratch))
        options = fastest_options(partial(ddp, hosts, *datasets, 1, 0))
        sides = {"DDP": partial(ddp, options=options)}
        sides |= {name: partial(ours, keys=keys) for name, keys in VARIANTS.items()}
        curves: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
        for count in range(1, epochs + 1):
            for name, side in sides.items():
                runs = [side(hosts, *datasets, count, seed) for seed in range(seeds)]
                points = [(run["train_seconds"], run["test"]["accuracy"]) for run in runs]
                curves[name].append(tuple(np.mean(points, axis=0)))
    print(f"{processor()}; seconds and accuracy of runs of 1 to {epochs} epochs")
    for name, points in curves.items():
        line = "  ".join(f"{time:.1f} {score:.4f}" for time, score in points)
        print(f"{name:22}{line}  to {TARGET}: {time_to_target(points):.1f} s")
    if plot:
        draw(curves, plot)


if __name__ == "__main__":
    main()
