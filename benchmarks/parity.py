"""The validation loss of a script under hpcdl, against DDP's arithmetic on the same samples.

\b
    python benchmarks/parity.py --workers 8
    python benchmarks/parity.py transformer recurrent --workers 8 --set easgd.wire=int4

DDP is one process that adds up the gradients of each worker's batch. This says nothing of speed.
"""

import math
import statistics
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import click
import torch
from parity_tasks import TASKS, Task

import hpcdl.torch
from hpcdl.cli.options import set_option
from hpcdl.monitor.records import read_summary
from hpcdl.mpi.launcher import current_launch, mpiexec_command

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import run, succeeded


def begin(name: str, seed: int) -> tuple[Task, torch.optim.Optimizer]:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    task = TASKS[name]()
    parameters = [each for each in task.model.parameters() if each.requires_grad]
    if task.optimizer == "sgd":
        return task, torch.optim.SGD(parameters, momentum=0.9)
    if task.optimizer == "sparse_adam":
        return task, torch.optim.SparseAdam(parameters)
    return task, torch.optim.AdamW(parameters, betas=(0.9, 0.95), fused=True)


def step(task: Task, optimizer: Any, batches: Iterable[torch.Tensor], progress: float) -> None:
    batches = [*batches]
    optimizer.zero_grad()
    for rows in batches:
        (task.model(rows) * len(rows) / sum(map(len, batches))).backward()
    if task.optimizer != "sparse_adam":
        torch.nn.utils.clip_grad_norm_(task.model.parameters(), 1.0)
    decay = (1 + math.cos(math.pi * progress)) / 2
    optimizer.param_groups[0]["lr"] = task.rate * min(progress / 0.1, 1) * decay
    optimizer.step()


@torch.no_grad()
def loss(task: Task) -> float:
    return float(task.model.eval()(task.valid))


def ddp(name: str, seed: int, workers: int) -> float:
    task, optimizer = begin(name, seed)
    orders = (torch.randperm(len(task.train)) for _ in range(task.epochs))
    steps = [each for order in orders for each in order.split(workers * task.batch)]
    # Only batchnorm can tell the workers' batches from one large one.
    parts = workers if [*task.model.buffers()] else 1
    for number, rows in enumerate(steps):
        step(task, optimizer, task.train[rows].tensor_split(parts), (number + 0.5) / len(steps))
    return loss(task)


def on_rank(name: str, seed: int, out: Path, overrides: dict[str, Any]) -> None:
    task, optimizer = begin(name, seed)
    sizes, keys = (task.train, task.batch, task.epochs), overrides | {"train.seed": seed}
    with hpcdl.torch.elastic(task.model, optimizer, *sizes, out, overrides=keys, quiet=True) as run:
        for rows in run:
            step(task, optimizer, [rows], run.progress)
    if run.is_main:
        weights = sum(each.numel() for each in optimizer.param_groups[0]["params"])
        ddp_bytes = 2 * 4 * weights * run.summary["samples"] / task.batch
        (out / "result").write_text(f"{loss(task)} {ddp_bytes / run.summary['exchanged_bytes']}")


@click.command(help=__doc__)
@click.argument("names", type=click.Choice(list(TASKS)), nargs=-1)
@click.option("--workers", default=8, show_default=True)
@click.option("--seeds", default=3, show_default=True)
@click.option("--folder", type=Path, hidden=True)
@set_option
def main(
    names: tuple[str, ...], workers: int, seeds: int, folder: Path, overrides: dict[str, Any]
) -> None:
    runs = list(product(names or TASKS, range(seeds)))
    if current_launch().size != 1:  # one job has all runs, as importing PyTorch takes so long
        for name, seed in runs:
            on_rank(name, seed, folder / f"{name}-{seed}", overrides)
        return
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor() as pool:
        command = *mpiexec_command(workers + 1), sys.executable, *sys.argv, f"--folder={scratch}"
        peers = {each: pool.submit(ddp, *each, workers) for each in runs}
        succeeded(run(command, timeout=7200))
        for name in names or TASKS:
            outs = [Path(scratch, f"{name}-{seed}") for seed in range(seeds)]
            ours, savings = zip(*((o / "result").read_text().split() for o in outs), strict=True)
            losses = [*map(float, ours)], [peers[name, seed].result() for seed in range(seeds)]
            mean, peer = map(statistics.mean, losses)
            print(
                f"{name:12}{workers} workers, {(read_summary(outs[0]) or {})['mode']:10}"
                f"{mean:.4f} against {peer:.4f}, {mean / peer - 1:+.1%}, on "
                f"1/{float(savings[0]):.0f} of the bytes;",
                *(f"{a:.4f}:{b:.4f}" for a, b in zip(*losses, strict=True)),
            )


if __name__ == "__main__":
    main()
