"""The score at equal samples as workers are added, under simulated asynchrony.

The real server and workers run in one process and take strict turns, so a seed gives one result
and a laptop can stand in for a cluster. It says nothing about speed.

    python benchmarks/many_workers.py mlp --data train --set validation.fraction=0.15
    python benchmarks/many_workers.py mlp --data train --test test --workers 8 --seeds 1
"""

import statistics
import tempfile
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from hpcdl.cli.options import PATH, set_option
from hpcdl.easgd.actions import Broadcast, Send
from hpcdl.easgd.messages import Gathered
from hpcdl.easgd.server import Server
from hpcdl.easgd.worker import Worker
from hpcdl.run.job import Request
from hpcdl.run.origin import with_origin
from hpcdl.run.placement import place_worker
from hpcdl.run.preparation import prepare
from hpcdl.run.serving import new_server
from hpcdl.run.training import config_source

FINAL_SCORE_ONLY = {"validation.every": 10**9}


def take_turns(server: Server, workers: dict[int, Worker]) -> None:
    """Answers reach the server in the order in which it asked for them."""
    waiting: deque[tuple[Any, list[Any]]] = deque()
    actions = server.start()
    while not server.done:
        for action in (each for each in actions if isinstance(each, Send | Broadcast)):
            asked = [workers[action.rank]] if isinstance(action, Send) else list(workers.values())
            if action.payload is not None:
                for worker in asked:
                    worker.inbox[...] = action.payload
            if answers := [answer for each in asked if (answer := each.handle(action.order))]:
                replies = [each.reply for each in answers]
                payloads = [each.payload for each in answers if each.payload is not None]
                message = replies[0] if isinstance(action, Send) else Gathered(replies)
                waiting.append((message, payloads))
        message, payloads = waiting.popleft()
        if payloads:
            server.centre.inbox[...] = sum(payloads[1:], payloads[0])
        actions = server.handle(message, now=0.0)
    if server.failure:
        raise server.failure.error()


def final_scores(request: Request, workers: int) -> dict[str, float]:
    """The final centre's loss and main metric, on each split that there is."""
    job, origin = with_origin(request, prepare(request, ranks=workers + 1))
    server = new_server(job, origin)
    with ExitStack() as cleanup:
        crew = {rank: place_worker(job, rank, {rank: [0]}, cleanup)[0] for rank in job.workers}
        take_turns(server, crew)
    return {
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
@click.option("--seeds", default=3, show_default=True)
@set_option
def main(
    config: str, teams: tuple[int, ...], seeds: int, overrides: dict[str, Any], **data: Any
) -> None:
    with tempfile.TemporaryDirectory() as unused:
        for workers in teams:
            runs = []
            for seed in range(seeds):
                keys = FINAL_SCORE_ONLY | overrides | {"train.seed": seed}
                request = Request(config_source(config), out=Path(unused), overrides=keys, **data)
                runs.append(final_scores(request, workers))
            for name in runs[0]:
                scores = [run[name] for run in runs]
                each = " ".join(f"{score:.4f}" for score in scores)
                print(f"{workers} workers, {name}: {statistics.mean(scores):.4f} ({each})")


if __name__ == "__main__":
    main()
