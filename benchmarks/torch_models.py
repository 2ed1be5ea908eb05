"""PyTorch models under `hpcdl.torch.elastic`, beside DDP or the bare loop.

A slow link joins two network namespaces, and needs root. The server shares the first with a worker.
"""

import gzip
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import click
import numpy as np
from common import processor, spread
from faults import kill_ranks
from matplotlib.figure import Figure

from hpcdl.easgd.scaling_rules import round_tau
from hpcdl.mpi.launcher import hpcdl_command, mpiexec_command

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import run, succeeded
from tests.testbed import Hosts, three_hosts

GCIDE = Path("/usr/share/dictd/gcide.dict.dz")  # Debian's dict-gcide
# Each one's program, the share of DDP's samples to try first, and its options.
SIDES: dict[str, tuple[str, float, dict[str, Any]]] = {
    "hpcdl": ("elastic", 0.75, {}),
    "hpcdl on one host": ("elastic", 0.75, {"hosts": None}),
    "hpcdl with Muon": ("elastic", 0.4, {"muon": True, "gain": 2}),
    "DDP with PowerSGD": ("ddp", 1.0, {"powersgd": 8}),
    "DDP with Muon": ("ddp", 0.4, {"muon": True, "gain": 2}),
}
STATE_BYTES = 16 * 2795 * 2796 * 4
RANK = Path(__file__).with_name("torch_rank.py")


def train(side: str, hosts: Hosts | None = None, ranks: int = 3, **options: Any) -> dict[str, Any]:
    """Rank 0's result, with the peak memory of the others in "peaks"."""
    with tempfile.TemporaryDirectory() as scratch:
        options = {"side": side, "out": f"{scratch}/run", "seed": 0, **options}

        def start(launcher: list[Any], rank: int = 0) -> str:
            command = [*launcher, sys.executable, RANK, json.dumps(options | {"rank": rank})]
            if not hosts:
                return succeeded(run(command, timeout=3600))
            command = ["env", "GLOO_SOCKET_IFNAME=eth0", *command]
            return succeeded(hosts.run(*command, on=rank, timeout=3600))

        if side == "ddp":
            with ThreadPoolExecutor(2) as pool:
                printed = "".join(pool.map(start, [[], []], range(2)))
        elif hosts:
            printed = start(hosts.mpiexec(ranks, hosts=2))
        else:
            printed = start(mpiexec_command(ranks) if ranks > 1 and side != "bare" else [])
    lines = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    result = next(each for each in lines if "seconds" in each)
    shown = {key: options[key] for key in ("seed", "batch", "windows") if key in options}
    name = result.get("mode", side)
    print(f"  {name} {shown}: {result['seconds']:.1f} s, score {result['score']:.4f}", flush=True)
    return result | {"peaks": [each["peak"] for each in lines if each is not result]}


@contextmanager
def dictionary() -> Iterator[str]:
    """The path of its unpacked text."""
    with tempfile.NamedTemporaryFile() as text:
        Path(text.name).write_bytes(gzip.decompress(GCIDE.read_bytes()))
        yield text.name


@contextmanager
def slow_link(megabits: int) -> Iterator[Hosts | None]:
    if not megabits:
        yield None
        return
    with tempfile.TemporaryDirectory() as scratch, three_hosts(Path(scratch)) as hosts:
        hosts.limit_links(gigabits=megabits / 1000)
        yield hosts


def compare(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> None:
    for name, results in ("hpcdl", ours), ("peer", theirs):
        seconds, scores = ([each[key] for each in results] for key in ("seconds", "score"))
        print(f"{name:6} {spread(seconds, '.1f')} s, score {spread(scores, '.4f')}")
    ratios = [b["seconds"] / a["seconds"] for a, b in zip(ours, theirs, strict=True)]
    print(f"times the peer's speed: {spread(ratios, '.3f')}")


@click.group(help=__doc__)
def main() -> None:
    print(processor())


@main.command()
@click.argument("cifar", type=Path)
@click.option("--megabits", default=0, help="Of a slow link, on which DDP sends 16 bits.")
@click.option("--pairs", default=3)
def resnet(cifar: Path, megabits: int, pairs: int) -> None:
    """One epoch of the ResNet example. CIFAR has the folders train and test."""
    options = {"work": "resnet", "data": str(cifar.absolute()), "batch": 32}
    options |= {"compress": bool(megabits)}
    with slow_link(megabits) as hosts:
        sides = ("elastic", "ddp")
        runs = [[train(s, hosts, seed=seed, **options) for s in sides] for seed in range(pairs)]
    compare(*map(list, zip(*runs, strict=True)))


@main.command()
@click.option("--megabits", default=100, help="Of the link. With 0, there is one host.")
@click.option("--slowness", default=1.0, help="Of the second worker.")
@click.option("--windows", default=3200, help="On which plain DDP sets the loss to reach.")
@click.option("--side", "names", type=click.Choice(list(SIDES)), multiple=True, default=list(SIDES))
@click.option("--plot", type=Path, help="A picture to write.")
def transformer(
    megabits: int, slowness: float, windows: int, names: tuple[str, ...], plot: Path | None
) -> None:
    """The time to DDP's final loss, between two whole runs that end on either side of it."""
    with dictionary() as text, slow_link(megabits) as hosts:
        usual = {"work": "transformer", "data": text, "batch": 8, "slowness": slowness}
        usual |= {"compress": bool(megabits), "hosts": hosts}
        goal = train("ddp", windows=windows, **usual)
        curves = {"DDP": [goal]}
        for name in names:
            side, share, options = SIDES[name]
            curves[name] = around(goal["score"], side, int(share * windows), usual | options)
            ends = sorted((each["score"], each["seconds"]) for each in curves[name][-2:])
            seconds = np.interp(goal["score"], *np.transpose(ends))
            print(f"{name}: {seconds:.1f} s, {goal['seconds'] / seconds:.2f} times sooner than DDP")
    if plot:
        draw(curves, plot)


def around(loss: float, side: str, windows: int, options: dict[str, Any]) -> list[dict[str, Any]]:
    runs: list[dict[str, Any]] = []
    while len({each["score"] <= loss for each in runs}) < 2:
        runs.append(train(side, windows=windows, **options))
        windows = windows * 3 // 4 if runs[-1]["score"] <= loss else windows * 4 // 3
    return runs


def draw(curves: dict[str, list[dict[str, Any]]], path: Path) -> None:
    axes = Figure(figsize=(6, 3.5), layout="constrained").subplots()
    axes.axhline(curves["DDP"][0]["score"], color="grey", linestyle=":")
    for name, runs in curves.items():
        axes.plot(*([each[key] for each in runs] for key in ("seconds", "score")), "o-", label=name)
    axes.set(xlabel="seconds of a whole run", ylabel="final validation loss", xlim=0)
    axes.legend(frameon=False)
    axes.figure.savefig(path, dpi=110)


@main.command()
@click.option("--work", type=click.Choice(["small", "transformer"]), default="transformer")
@click.option("--pairs", default=5)
def gradients(work: str, pairs: int) -> None:
    """Averaged gradients on one host, beside DDP, whose arithmetic they share."""
    with dictionary() as text:
        options = {"work": work, "data": text, "windows": 3200}
        options |= {"batch": 32 if work == "small" else 8, "overrides": {"easgd.mode": "gradients"}}
        runs = [[train(side, **options) for side in ("elastic", "ddp")] for _ in range(pairs)]
    compare(*map(list, zip(*runs, strict=True)))


@main.command()
@click.option("--work", type=click.Choice(["small", "transformer"]), default="transformer")
@click.option("--pairs", default=5)
def lone(work: str, pairs: int) -> None:
    """One process, beside the same loop over a DataLoader."""
    with dictionary() as text:
        options = {"work": work, "data": text, "windows": 1000}
        options["batch"] = 32 if work == "small" else 8
        runs = [[train(s, ranks=1, **options) for s in ("elastic", "bare")] for _ in range(pairs)]
    compare(*map(list, zip(*runs, strict=True)))


@main.command()
@click.option("--runs", default=3)
def habits(runs: int) -> None:
    """All that hpcdl does between the steps of a loop with a stream, a scheduler and an average."""
    with dictionary() as text:
        options = {"work": "deep", "data": text, "windows": 640, "batch": 8}
        results = [train("habits", ranks=1, **options) for _ in range(runs)]
    print("seconds a step", spread([each["step_seconds"] for each in results], ".3f"))
    print("share of the time between steps", spread([each["outside"] for each in results], ".2%"))


@main.command()
@click.option("--steps", default=2000, help="For each worker, in the run whose tau is assumed.")
def outer(steps: int) -> None:
    """The time between two rounds, against that of a step, for 3 and 99 million weights."""
    for work in "transformer", "wide":
        with dictionary() as text, tempfile.TemporaryDirectory() as scratch:
            overrides = {"easgd.mode": "rounds", "easgd.tau": 2, "train.trace": True}
            options = {"data": text, "out": f"{scratch}/run", "overrides": overrides}
            train("elastic", work=work, batch=8, windows=6 * 2 * 2 * 8, **options)
            events = json.loads(Path(scratch, "run", "trace.json").read_text())
        leases = sorted((e for e in events if e["name"] == "train"), key=lambda e: e["ts"])
        rounds = [leases[at : at + 2] for at in range(2, len(leases), 2)]  # the first warms up
        gaps = [
            min(e["ts"] for e in after) - max(e["ts"] + e["dur"] for e in before)
            for before, after in pairwise(rounds)
        ]
        gap = np.median(gaps) / 1e6
        step = np.median([8 * e["dur"] / e["args"]["samples"] for e in leases[2:]]) / 1e6
        tau = round_tau(steps, workers=2)
        share = gap / (gap + tau * step)
        print(f"{work}: {gap:.2f} s between rounds, {step:.2f} s a step, {share:.1%} at tau {tau}")


@main.command()
@click.option("--workers", multiple=True, default=(2,))
def memory(workers: tuple[int, ...]) -> None:
    """Peak resident memory with a state of 500 MB, while validating and checkpointing."""
    options = {"work": "large", "batch": 4}
    bare = train("bare", **options)["peak"] / STATE_BYTES
    print(f"the bare loop: {bare:.2f} states")
    often = {"easgd.tau": 2, "checkpoint.every_seconds": 8, "validation.every": 2}
    for count, mode in product(workers, ("gradients", "rounds", "async")):
        overrides = often | {"easgd.mode": mode}
        result = train("elastic", ranks=count + 1, validate=True, overrides=overrides, **options)
        server, worker = (each / STATE_BYTES for each in (result["peak"], max(result["peaks"])))
        print(f"{count} workers, {overrides}: server {server:.2f}, worker {worker - bare:+.2f}")


@main.command()
@click.option("--kills", default=20)
@click.option("--seeds", default=5)
def faults(kills: int, seeds: int) -> None:
    """SIGKILL for random ranks of `hpcdl run`, beside undisturbed runs."""
    options = {"work": "small", "batch": 32}
    scores = [train("elastic", seed=seed, **options)["score"] for seed in range(seeds)]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        options |= {"side": "elastic", "seed": 0, "out": str(out), "pids": scratch}
        flags = "-n3", f"--restarts={kills}", "--set=checkpoint.every_seconds=0.1"
        command = hpcdl_command("run", *flags, str(RANK), json.dumps(options))
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            sent = kill_ranks(job, out, kills, range(3), within=0.5)
            lines = job.communicate(timeout=3600)[0].splitlines()
    result = next(json.loads(line) for line in lines if '"score"' in line)
    print(f"undisturbed: {spread(scores, '.4f')}")
    print(f"{sent} kills: {result['score']:.4f}, {result['samples']:,} samples of 190,000")


if __name__ == "__main__":
    main()
