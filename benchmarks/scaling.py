"""How `cifar` scales from 4 to 256 workers. Simulated, with costs measured on this machine.

Efficiency is the share of the run's time that the workers spend on training steps. `--check`
compares the simulator with real runs on three hosts, which are network namespaces and need root.
"""

import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
from cluster_costs import Costs, Measured, Mode
from common import processor
from matplotlib.figure import Figure

from hpcdl import ShardWriter
from hpcdl.checkpoint.model import ModelSpec
from hpcdl.config import Config, load_config
from hpcdl.data.manifest import Schema
from hpcdl.data.plans import SamplePlan
from hpcdl.data.scaling import Scaling
from hpcdl.easgd.scaling_rules import scale_settings
from hpcdl.mpi.launcher import hpcdl_command
from hpcdl.native.stored import architecture_of
from hpcdl.recipes import recipe_path

sys.path.append(str(Path(__file__).parents[1]))
from tests.simulator import steps_in
from tests.support import succeeded
from tests.testbed import Hosts, three_hosts

IMAGES, SHAPE, CLASSES = 50_000, (32, 32, 3), 10  # CIFAR-10's
WORKERS = 4, 16, 64, 256
MODES = {
    "flat": Mode("async"),
    "flat, 8-bit": Mode("async", "int8"),
    "rounds, 4-bit": Mode("rounds", "int4"),
    "hierarchical": Mode("hierarchical"),
    "outer, 4-bit": Mode("hierarchical", "int4", has_outer=True),
}
TAU = 10
OUTER = {"easgd.outer_lr": 1.0}
CHECK_STEP, CHECK_GIGABITS = 0.02, 2

# Two cores cannot compute for many workers, but can carry their exchanges.
SLEEPING_STEPS = f"""
import time
from hpcdl.engine.protocol.worker import BatchResult
from hpcdl.native.learner import NativeLearner

taken = []

def train(self, step):
    time.sleep({CHECK_STEP})
    taken.append(BatchResult(1, 0.0, 0.0))

def results(self):
    reported, taken[:] = taken[:], []
    return reported

NativeLearner.batches = lambda self, lease, step: []
NativeLearner.train, NativeLearner.results = train, results
"""


def settings(mode: Mode, epochs: int) -> dict[str, Any]:
    keys = {"easgd.mode": mode.name, "easgd.wire": mode.wire, "train.epochs": epochs}
    return keys | (OUTER if mode.has_outer else {"easgd.tau": TAU})


def cifar(overrides: dict[str, Any]) -> tuple[Config, SamplePlan]:
    config = load_config(recipe_path("cifar"), overrides)
    return config, SamplePlan(IMAGES, math.prod(SHAPE), config.batch.size, seed=0)


def state_size() -> int:
    schema, scaling = Schema(SHAPE, "classify", tuple(map(str, range(CLASSES)))), Scaling.identity()
    return architecture_of(ModelSpec(cifar({})[0].layers, schema, scaling, scaling)).layout.size


def simulated(costs: Costs, step: float, epochs: int) -> float:
    config, plan = cifar(settings(costs.mode, epochs))
    scaled = scale_settings(config, costs.workers, plan.batches)

    def delay(rank: int, order: Any) -> float:
        return step * steps_in(order)

    options = {"tau": scaled.tau, "longest_tau": scaled.longest_tau, "overlap": scaled.overlap}
    cluster = costs.mode.simulation(plan, costs.workers, costs.per_node, epochs=epochs, **options)
    seconds = cluster.run(delay, costs=costs).server.train_seconds
    return float(epochs * plan.batches * step / costs.workers / seconds)


def real(hosts: Hosts, mode: Mode, per_node: int) -> float:
    folder, ranks = hosts.folder, 1 + 3 * (per_node + (mode.name == "hierarchical"))
    run = Path(tempfile.mkdtemp(dir=folder))
    keys = settings(mode, 1) | {"train.device": "cpu", "train.threads": 1}
    options = f"--data={folder}/images", f"--out={run}", f"--plugin={folder}/sleeping.py"
    command = hpcdl_command("train", "cifar", *options, *(f"--set={k}={keys[k]}" for k in keys))
    succeeded(hosts.run(*hosts.mpiexec(ranks), *command, timeout=600))
    summary = json.loads((run / "summary.json").read_text())
    return float(cifar({})[1].batches * CHECK_STEP / summary["workers"] / summary["train_seconds"])


def check(measured: Measured) -> None:
    print(f"Three hosts at {CHECK_GIGABITS} Gbit; a step sleeps for {1000 * CHECK_STEP:g} ms")
    with tempfile.TemporaryDirectory() as scratch, three_hosts(Path(scratch)) as hosts:
        hosts.limit_links(CHECK_GIGABITS)
        Path(scratch, "sleeping.py").write_text(SLEEPING_STEPS)
        with ShardWriter(Path(scratch, "images")) as writer:
            images = np.random.default_rng(0).integers(256, size=(IMAGES, *SHAPE), dtype=np.uint8)
            writer.append(images, np.arange(IMAGES) % CLASSES)
        for name, mode in MODES.items():
            for per_node in 1, 2, 4:
                costs = Costs(measured, mode, 3 * per_node, per_node, CHECK_GIGABITS)
                print(
                    f"{name:14}{costs.workers:3} workers: real {real(hosts, mode, per_node):.2f}, "
                    f"simulated {simulated(costs, CHECK_STEP, 1):.2f}",
                    flush=True,
                )


def draw(studies: dict[float, dict[str, list[float]]], path: Path) -> None:
    figure = Figure(figsize=(4 * len(studies), 3.4), layout="constrained")
    panels = figure.subplots(1, len(studies), sharey=True, squeeze=False)[0]
    for axes, (milliseconds, curves) in zip(panels, studies.items(), strict=True):
        for name, efficiencies in curves.items():
            axes.semilogx(WORKERS, efficiencies, marker=".", label=name, base=2)
        axes.set(title=f"a step of {milliseconds:g} ms", xlabel="workers", ylim=(0, 1.03))
        axes.set_xticks(WORKERS, map(str, WORKERS))
    panels[0].set_ylabel("efficiency, simulated")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.option(
    "--step-ms", "steps", type=float, multiple=True, default=(400, 20, 5), show_default=True
)
@click.option("--gigabits", default=100.0, show_default=True, help="Of each node's link.")
@click.option("--per-node", default=8, show_default=True, help="Workers.")
@click.option("--leases", default=100, show_default=True, help="For each worker, at least.")
@click.option("--check", "checks", is_flag=True)
@click.option("--plot", type=Path, help="A picture to write.")
def main(
    steps: tuple[float, ...],
    gigabits: float,
    per_node: int,
    leases: int,
    checks: bool,
    plot: Path | None,
) -> None:
    (_, plan), measured = cifar({}), Measured.here(state_size(), [*MODES.values()])
    print(f"{processor()}; a state of {4e-6 * measured.floats:.1f} MB. Measured, in ms:")
    print(f"{'bookkeeping':14}{1000 * measured.bookkeeping:.3f} a lease")
    for name, mode in MODES.items():
        large = [(key, each) for key, each in measured.seconds[mode].items() if each > 2e-4]
        times = (f"{role} {kind.__name__} {1000 * each:.1f}" for (role, kind), each in large)
        print(f"{name:14}{', '.join(times)}")
    if checks:
        return check(measured)

    def efficiency(mode: Mode, workers: int, milliseconds: float) -> float:
        costs = Costs(measured, mode, workers, per_node, gigabits)
        epochs = math.ceil(workers * leases * TAU / plan.batches)
        return simulated(costs, milliseconds / 1000, epochs)

    studies: dict[float, dict[str, list[float]]] = {each: {} for each in steps}
    for milliseconds, curves in studies.items():
        print(f"\nSimulated efficiency, with a step of {milliseconds:g} ms")
        print(f"{'workers':14}{''.join(f'{each:6}' for each in WORKERS)}")
        for name, mode in MODES.items():
            curves[name] = [efficiency(mode, workers, milliseconds) for workers in WORKERS]
            print(f"{name:14}{''.join(f'{each:6.2f}' for each in curves[name])}", flush=True)
    if plot:
        draw(studies, plot)


if __name__ == "__main__":
    main()
