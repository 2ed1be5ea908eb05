"""Workers that are groups of ranks: beside PyTorch's hybrid sharding, in memory, with faults."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
from common import processor, spread
from torch_models import dictionary, slow_link

from hpcdl.easgd.compression import Int4Codec
from hpcdl.easgd.held import HeldRounds
from hpcdl.easgd.rounds import Rounds
from hpcdl.launch.cores import limit_threads
from hpcdl.mpi.launcher import hpcdl_command, mpi_vendor, mpiexec_command
from hpcdl.native.backends import host_backend

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import run, succeeded, summary
from tests.testbed import Hosts
from tests.trials import group_trial

RANK = Path(__file__).with_name("group_rank.py")
LARGE = {"WIDTH": 1024, "HEADS": 8, "DEPTH": 8}  # 101 million weights


def results_in(printed: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in printed.splitlines() if line.startswith("{")]


def on_two_hosts(side: str, hosts: Hosts, **options: Any) -> dict[str, Any]:
    """Two ranks on each. The seconds are those of the slowest."""

    def one_rank(rank: int) -> str:
        command = "env", "GLOO_SOCKET_IFNAME=eth0", sys.executable, RANK
        own = json.dumps(options | {"rank": rank})
        return succeeded(hosts.run(*command, own, on=rank // 2, timeout=3600))

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(4) as pool:
        if side == "HSDP":
            printed = "".join(pool.map(one_rank, range(4)))
        else:
            own = json.dumps(options | {"out": f"{scratch}/run"})
            command = hpcdl_command("run", "--group-size=2", str(RANK), own)
            printed = succeeded(hosts.run(*hosts.mpiexec(5, hosts=2), *command, timeout=3600))
            side += " ({mode}, {wire})".format_map(summary(Path(scratch, "run")))
    result = max(results_in(printed), key=lambda each: each["seconds"])
    shown = {key: value for key, value in options.items() if key != "data"}
    print(f"  {side} {shown}: {result['seconds']:.1f} s, loss {result['loss']:.4f}", flush=True)
    return result


@click.group(help=__doc__)
def main() -> None:
    print(processor())


@main.command()
@click.option("--windows", default=1920, help="On which HSDP sets the loss to reach.")
@click.option("--share", default=0.875, help="Of those, that hpcdl trains on.")
@click.option("--gain", default=1.0, help="Of the learning rate, on both sides.")
@click.option("--narrow/--wide", default=True, help="Whether HSDP sends 16 bits.")
@click.option("--seeds", default=3)
@click.option("--side", "names", multiple=True, default=["HSDP", "hpcdl", "hpcdl, no limit"])
def link(
    windows: int, share: float, gain: float, narrow: bool, seeds: int, names: tuple[str, ...]
) -> None:
    """The GPT of the examples on two groups of two, with 100 Mbit between the groups."""
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    with dictionary() as text:
        for seed, name in ((seed, name) for seed in range(seeds) for name in names):
            own = {"narrow": narrow} if name == "HSDP" else {}
            own |= {"windows": windows if name == "HSDP" else int(windows * share) // 32 * 32}
            with slow_link(100_000 if "no limit" in name else 100) as hosts:
                assert hosts
                options = {"data": text, "seed": seed, "gain": gain, **own}
                results[name].append(on_two_hosts(name, hosts, **options))
    for name, runs in results.items():
        seconds, losses = ([each[key] for each in runs] for key in ("seconds", "loss"))
        print(f"{name:16} {spread(seconds, '.1f')} s, loss {spread(losses, '.4f')}")


@main.command()
@click.option("--ranks", "only", multiple=True, type=int, help="Only the jobs with so many.")
def memory(only: tuple[int, ...]) -> None:
    """Each process's peak with 101 million weights and AdamW, with checkpoints during training."""
    # The server of a job with groups runs no script, so each rank reports its own peak at exit.
    report = "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:], close_fds="
    report += "False); print('peak', resource.getrusage(-1).ru_maxrss >> 10); sys.exit(status)"
    for title, ranks, size, mode in [
        ("one unsharded process", 1, 0, "auto"),
        ("one group of 4", 5, 4, "auto"),
        ("two unsharded workers, rounds", 3, 0, "rounds"),
        ("two groups of 4, rounds", 9, 4, "rounds"),
    ]:
        if only and ranks not in only:
            continue
        with dictionary() as text, tempfile.TemporaryDirectory() as scratch:
            keys = {"easgd.mode": mode, "easgd.tau": 1, "checkpoint.every_seconds": 1}
            options = {"data": text, "out": f"{scratch}/run", "seed": 0, "gain": 1, "keys": keys}
            options |= {"sizes": LARGE, "sharded": bool(size), "batch": 4, "scored": 1}
            options["windows"] = 3 * 4 * max((ranks - 1) // (size or 1), 1)
            starter = hpcdl_command("run", f"--group-size={size}") if size else [sys.executable]
            command = [sys.executable, "-c", report, *starter, RANK, json.dumps(options)]
            printed = succeeded(run([*mpiexec_command(ranks), *command], timeout=3600))
        peaks = sorted(int(line.split()[1]) for line in printed.splitlines() if line[:4] == "peak")
        print(f"{title}: {peaks} MiB", flush=True)


class Echo:
    """Stands in for 63 peers, whose payloads are copies of this one's."""

    rank, size = 0, 64

    def levels(self) -> tuple[None, "Echo"]:
        return None, self

    def transpose(self, rows: np.ndarray) -> np.ndarray:
        return rows.copy()

    def gather(self, row: np.ndarray) -> np.ndarray:
        return np.tile(row, (self.size, 1))


@main.command()
@click.option("--millions", default=50, help="Of weights in the rank's shard.")
def costs(millions: int) -> None:
    """What one rank's core spends on a round in 4 bits, and on writing a shard."""
    import torch

    import hpcdl.torch
    from hpcdl.torch.groups.group import own_group
    from hpcdl.torch.groups.storage import Part, write_shards
    from hpcdl.torch.replica import ModuleReplica
    from hpcdl.torch.tensors import ModuleTensors

    torch.set_num_threads(1)
    tensors = ModuleTensors(torch.nn.Linear(1024, millions * 1000, bias=False))
    size, ops, times = tensors.layout.size, host_backend(), []
    replica = ModuleReplica(tensors, outbox := ops.zeros((size,)))
    member = HeldRounds(replica, Int4Codec(ops, size, size), outbox, Rounds())
    member.join(Echo())
    with limit_threads(1):
        for _ in range(4):
            began = time.perf_counter()
            member.end_round(1, lambda total: None)
            member.commit()
            member.begin_round()
            times.append(1e9 * (time.perf_counter() - began) / size)
    print(f"a round without equalising: {spread(times[1:], '.1f')} ns a weight")
    print(f"sent and received: {member.take_sent_bytes() / 4 / size:.2f} bytes a weight")
    hpcdl.torch.group()
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        write_shards(Path(scratch, "shards"), {"all": Part(member.held, size)}, own_group())
        print(f"writing and hashing: {4 * size / (time.perf_counter() - began) / 1e6:.0f} MB/s")


@main.command()
@click.option("--faults", "wanted", default=200, show_default=True)
@click.option("--first-seed", default=0)
@click.option("--at-once", default=2, show_default=True)
def faults(wanted: int, first_seed: int, at_once: int) -> None:
    """Kills or freezes up to three random ranks in each of many jobs, under the MPI in use."""
    scratch, counts = Path(tempfile.mkdtemp()), Counter[str]()
    seeds = iter(range(first_seed, sys.maxsize))

    def work(_: int) -> None:
        while counts["KILL"] + counts["STOP"] < wanted:
            (folder := scratch / str(seed := next(seeds))).mkdir()
            try:
                mode, hits, has_restarted = group_trial(seed, folder)
                counts.update([mode, *hits, "restarted" if has_restarted else "continued"])
                shutil.rmtree(folder)
            except (AssertionError, subprocess.TimeoutExpired) as error:
                counts["failed" if isinstance(error, AssertionError) else "hung"] += 1
                print(f"{folder}: {str(error)[-300:]}", flush=True)
            print(mpi_vendor(), dict(counts), flush=True)

    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(work, range(at_once)))
    sys.exit(bool(counts["failed"] + counts["hung"]))


if __name__ == "__main__":
    main()
