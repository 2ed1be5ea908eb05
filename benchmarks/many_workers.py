"""The score at equal samples as workers are added, under simulated asynchrony.

The real server, leaders and workers run in one process on a simulated clock, on which a lease's
time varies by a tenth. So a seed gives one result, and a laptop can stand in for a cluster. It says
nothing about speed.

    python benchmarks/many_workers.py mlp --data train --set validation.fraction=0.15
    python benchmarks/many_workers.py mlp --data train --test test --workers 8 --seeds 1
"""

import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import numpy as np

from hpcdl.cli.options import PATH, set_option
from hpcdl.engine.program import new_leader, new_worker
from hpcdl.engine.protocol.messages import Lease, Order
from hpcdl.engine.server_loop import new_server
from hpcdl.training.api import config_source
from hpcdl.training.definitions import definition_of
from hpcdl.training.request import Request
from hpcdl.training.setup import prepare, starting_point

sys.path.append(str(Path(__file__).parents[1]))
from tests.simulator import Cluster

FINAL_SCORE_ONLY = {"validation.every": 10**9}


def final_scores(request: Request, workers: int, nodes: int = 0, slow: int = 0) -> dict[str, float]:
    """The final centre's loss and main metric on each split, and how the workers exchanged."""
    ranks = 1 + workers + nodes
    layout = [range(first, ranks, nodes or 1) for first in range(nodes or 1)]
    job, start = starting_point(request, prepare(request, ranks, layout))
    server, random = new_server(job, start), np.random.default_rng(job.config.train.seed)

    def delay(rank: int, order: Order) -> float:
        steps = order.stop - order.start if isinstance(order, Lease) else 0
        return steps * (4 if rank in job.workers[:slow] else 1) * random.lognormal(sigma=0.1)

    with ExitStack() as cleanup:
        new_learner = definition_of(job.spec).new_learner
        members: dict[int, Any] = {}
        learners: dict[int, Any] = {}
        for rank in job.workers:
            members[rank], learners[rank], _ = new_worker(
                job, new_learner, rank, {rank: [0]}, cleanup
            )
        leaders = {rank: new_leader(job, rank) for rank in job.node_workers}
        cluster = Cluster(
            server, members, leaders, train=lambda rank, step: learners[rank].train(step)
        )
        cluster.run(delay)
    if server.failure:
        raise server.failure.error()
    steps = job.config.train.epochs * job.plan().spans(0)[-1].stop
    ddp_bytes = 2 * 4 * job.layout.parameter_size * steps  # each gradient out, and their mean in
    return {
        "tau": server.ledger.tau,
        "DDP's bytes over ours": ddp_bytes / server.exchanged_bytes,
    } | {
        f"{split} {metric}": result.metrics[metric]
        for split, result in server.scoring.latest.items()
        for metric in (str(job.config.validation.metric), "loss")
    }


@click.command(help=__doc__)
@click.argument("config")
@click.option("--data", type=PATH, required=True)
@click.option("--valid", type=PATH)
@click.option("--test", type=PATH)
@click.option("--workers", "teams", type=int, multiple=True, default=(8, 16), show_default=True)
@click.option("--nodes", default=0, help="Trains hierarchically, with so many leaders.")
@click.option("--slow", default=0, help="So many workers run at a quarter of the speed.")
@click.option("--seeds", default=3, show_default=True)
@set_option
def main(
    config: str,
    teams: tuple[int, ...],
    nodes: int,
    slow: int,
    seeds: int,
    overrides: dict[str, Any],
    **data: Any,
) -> None:
    overrides = {"easgd.mode": "hierarchical"} | overrides if nodes else overrides
    with tempfile.TemporaryDirectory() as unused:
        for workers in teams:
            runs = []
            for seed in range(seeds):
                keys = FINAL_SCORE_ONLY | overrides | {"train.seed": seed}
                request = Request(config_source(config), out=Path(unused), overrides=keys, **data)
                runs.append(final_scores(request, workers, nodes, slow))
            for name in runs[0]:
                scores = [run[name] for run in runs]
                each = " ".join(f"{score:.4f}" for score in scores)
                print(f"{workers} workers, {name}: {statistics.mean(scores):.4f} ({each})")


if __name__ == "__main__":
    main()
