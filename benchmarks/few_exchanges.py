"""The test accuracy of `mlp-muon` on Fashion-MNIST, against workers and against bytes. Simulated.

Averaged gradients, as in DDP, are one process with the batch of all the workers together.
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from common import FASHION_MNIST, import_fashion_mnist
from many_workers import FINAL_SCORE_ONLY, final_scores
from matplotlib.figure import Figure

from hpcdl.recipes import recipe_path
from hpcdl.training.request import Request

# The best rates on validation data, by workers.
AVERAGED_RATES = {2: 0.008, 16: 0.015, 64: 0.03}
SAVING, ACCURACY = "DDP's bytes over ours", "test accuracy"


class Case(NamedTuple):
    name: str
    workers: int = 16
    settings: dict[str, Any] = {}  # noqa: RUF012
    nodes: int = 0
    slow: int = 0


def averaged(workers: int) -> Case:
    settings = {"batch.size": 128 * workers, "optimizer.lr": AVERAGED_RATES[workers]}
    return Case(f"averaged gradients of {workers}", 1, settings | {"schedule.warmup": 0.1})


OURS = [Case(f"{workers} workers", workers) for workers in AVERAGED_RATES]
THEIRS = list(map(averaged, AVERAGED_RATES))
RARER = [Case(f"tau {tau}", settings={"easgd.tau": tau}) for tau in (10, 20)]
ELASTIC = [
    Case(f"elastic, tau {tau}", settings={"easgd.tau": tau, "easgd.alpha": 0.5}) for tau in (4, 10)
]
OTHERS = [
    Case("four slow workers", slow=4),
    Case("four nodes", settings={"easgd.mode": "hierarchical"}, nodes=4),
    Case("rounds, tau 10", settings={"easgd.mode": "sync", "easgd.tau": 10}),
    Case("float32", settings={"easgd.wire": "float32"}),
]


def scores(train: Path, test: Path, case: Case, seed: int) -> tuple[float, float]:
    keys = FINAL_SCORE_ONLY | case.settings | {"train.seed": seed, "train.threads": 1}
    request = Request(recipe_path("mlp-muon"), train, train.parent / "unused", None, test, keys)
    result = final_scores(request, case.workers, case.nodes, case.slow)
    return result[ACCURACY], 1 / result[SAVING] if case.workers > 1 else 1.0


def draw(means: dict[str, np.ndarray], path: Path) -> None:
    def curve(cases: list[Case]) -> np.ndarray:
        return np.transpose([means[case.name] for case in cases])

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_workers, by_bytes = figure.subplots(1, 2, sharey=True)
    for label, cases in ("hpcdl", OURS), ("averaged gradients", THEIRS):
        by_workers.semilogx([*AVERAGED_RATES], curve(cases)[0], "o-", label=label, base=2)
    by_workers.set_xticks([*AVERAGED_RATES], map(str, AVERAGED_RATES))
    by_workers.set(xlabel="workers", ylabel="test accuracy, simulated")
    by_bytes.semilogx(*curve([OTHERS[-1], OURS[1], *RARER])[::-1], "o-", label="hpcdl")
    by_bytes.semilogx(1, curve(THEIRS)[0, 1], "o", label="averaged gradients")
    by_bytes.semilogx(*curve(ELASTIC)[::-1], "o-", label="hpcdl with the elastic")
    by_bytes.set(xlabel="bytes, as a share of DDP's, with 16 workers")
    by_bytes.legend(frameon=False)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.option("--data", type=Path, default=FASHION_MNIST, help="The folder of the four IDX files.")
@click.option("--seeds", default=3, show_default=True)
@click.option("--plot", type=Path, help="A picture to write.")
def main(data: Path, seeds: int, plot: Path | None) -> None:
    cases, means = [*OURS, *THEIRS, *RARER, *ELASTIC, *OTHERS], {}
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor() as pool:
        datasets = import_fashion_mnist(data, Path(scratch))
        runs = (pool.submit(scores, *datasets, *each) for each in product(cases, range(seeds)))
        for case, own in zip(cases, np.reshape([*runs], (-1, seeds)), strict=True):
            results = np.array([each.result() for each in own])
            means[case.name] = accuracy, share = results.mean(axis=0)
            each = " ".join(f"{score:.4f}" for score in results[:, 0])
            print(
                f"{case.name:26}{accuracy:.4f} ({each}), 1/{1 / share:.1f} of DDP's bytes",
                flush=True,
            )
    if plot:
        draw(means, plot)


if __name__ == "__main__":
    main()
