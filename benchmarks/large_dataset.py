"""One epoch of `mlp` with two workers, from disk, on datasets far larger than a rank's memory."""

import json
import os
import tempfile
from pathlib import Path

import click
import numpy as np
from common import hpcdl, processor

from hpcdl import ShardWriter
from hpcdl.monitor.records import read_events

FEATURES = 784
RECORD_USE = """
import atexit, json, os, pathlib, re, time
from hpcdl.data.batchers import Batcher
from hpcdl.data.checksums import CheckedFile
from hpcdl.mpi.launcher import current_launch

use = {"stalled": 0.0, "checking": 0.0}

def batch(self, epoch, index, plain=Batcher.batch):
    began = time.perf_counter()
    self.prefetch(epoch, index).result()
    use["stalled"] += time.perf_counter() - began
    return plain(self, epoch, index)

def timed(function, sign):
    def call(*arguments):
        began, result = time.thread_time(), function(*arguments)
        use["checking"] += sign * (time.thread_time() - began)
        return result
    return call

Batcher.batch, CheckedFile.read, os.preadv = batch, timed(CheckedFile.read, 1), timed(os.preadv, -1)

def count(file, name):
    return int(re.search(name + r":\\s+(\\d+)", pathlib.Path("/proc/self", file).read_text())[1])

@atexit.register
def record():
    use["processor"] = time.process_time()
    use.update(resident=1024 * count("status", "VmHWM"), read=count("io", "rchar"))
    pathlib.Path(__file__).with_name(f"use{current_launch().rank}").write_text(json.dumps(use))

if current_launch().size == 1:
    atexit.unregister(record)
"""


def measure(megabytes: int, folder: Path) -> str:
    rows = 10**7 // (4 * FEATURES)
    x = np.random.default_rng(0).normal(size=(rows, FEATURES)).astype(np.float32)
    with ShardWriter(folder / "set") as writer:
        for _ in range(megabytes // 10):
            writer.append(x, np.arange(rows) % 10)
    for shard in (folder / "set").iterdir():
        with shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    (folder / "record.py").write_text(RECORD_USE)
    options = f"--data={folder}/set", f"--out={folder}/run", f"--plugin={folder}/record.py"
    hpcdl("train", "mlp", *options, "-n3", "--set=train.epochs=1", "--set=train.device=cpu")

    uses = [json.loads(path.read_text()) for path in sorted(folder.glob("use*"))]
    loads = [each for each in read_events(folder / "run") if each["event"] == "load"]
    waited = sum(worker["data_seconds"] for each in loads for worker in each["workers"])
    seconds = 2 * sum(each["interval"] for each in loads)
    checking, processor_seconds = (sum(each[k] for each in uses) for k in ("checking", "processor"))
    return (
        f"{megabytes:6,} MB: resident MB by rank {[each['resident'] // 10**6 for each in uses]}, "
        f"waiting for reads {sum(each['stalled'] for each in uses) / seconds:.1%} of the time, "
        f"getting batches {waited / seconds:.1%} in all, "
        f"checksums {checking / processor_seconds:.1%} of the processor's time, "
        f"read {sum(each['read'] for each in uses) / 1e6 / megabytes:.2f} times its size"
    )


@click.command(help=__doc__)
@click.argument("megabytes", nargs=-1, type=int)
def main(megabytes: tuple[int, ...]) -> None:
    print(processor())
    for size in megabytes or (1000, 3000):
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(size, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
