"""One worker on the CPU: an epoch of `cnn` against PyTorch's bare step, two threads against one,
and the memory that a step of `cifar` takes."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import torch
from common import hpcdl, processor, random_images, spread
from step import Case, milliseconds
from step_peer import ways

from hpcdl.native.backends import host_backend

IMAGES, PAIRS, PEER_STEPS = 3200, 7, 50

# The growth of a fresh process's peak.
MEMORY = """
import re, sys
from pathlib import Path
import numpy as np
from hpcdl.native.backends.cpu import CpuBackend, bfloat16_build, instruction_sets
from hpcdl.config import load_config
from hpcdl.data.batchers import Batch
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.native.layers.base import Capacity
from hpcdl.recipes import recipe_path
from hpcdl.checkpoint.model import ModelSpec
from hpcdl.native.trainer import Trainer

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

config, identity = load_config(recipe_path("cifar"), {}), Scaling.identity()
schema = Schema((32, 32, 3), "classify", tuple("abcdefghij"))
spec = ModelSpec(config.layers, schema, identity, identity)
batch = Batch(np.ones((32, 32, 32, 3), np.float32), np.zeros(32, int))
ops = CpuBackend(instruction_sets()[-1], bfloat16_build() or "bfloat16_widened")
before = peak()
trainer = Trainer(spec, config.optimizer, ops, Capacity(32), 1, sys.argv[1])
trainer.step(batch, 0.01)
print((peak() - before) / 1e6, 3 * trainer.network.parameters.nbytes / 1e6)
"""


@click.command(help=__doc__)
def main() -> None:
    torch.set_num_threads(1)
    print(f"{processor()}; median (range) of {PAIRS}")
    case = Case.of("cnn")
    peers = list(case.theirs("cpu", ways("cpu", host_backend().has_bfloat16)).values())
    for peer in peers:
        milliseconds(peer, 3)
    with tempfile.TemporaryDirectory() as scratch:
        data = random_images(Path(scratch, "data"), IMAGES, (32, 32, 3))

        def step_milliseconds(threads: int) -> float:
            run = Path(tempfile.mkdtemp(dir=scratch))
            settings = "train.epochs=1", "train.device=cpu", f"train.threads={threads}"
            hpcdl("train", "cnn", "--data", data, "--out", run, *(f"--set={s}" for s in settings))
            summary = json.loads((run / "summary.json").read_text())
            return 1000 * case.capacity.lanes / summary["samples_per_second"]

        def one_round() -> list[float]:
            return [*map(step_milliseconds, (2, 1)), *(milliseconds(p, PEER_STEPS) for p in peers)]

        two, one, *theirs = np.transpose([one_round() for _ in range(PAIRS)])
    bare = min(theirs, key=np.median)
    print(f"a step within an epoch: {spread(one, '.1f')} ms; PyTorch's {spread(bare, '.1f')} ms")
    print(f"times PyTorch's bare step: {spread(bare / one, '.2f')}")
    print(f"two threads, times one: {spread(one / two, '.2f')}")
    for precision in ["float32", "bfloat16"][: 1 + torch.cpu._is_avx512_supported()]:
        printed = subprocess.check_output([sys.executable, "-c", MEMORY, precision])
        peak, fixed = map(float, printed.split())
        print(
            f"{precision}: {peak:.0f} MB, of which weights, gradients and momentum are {fixed:.0f}"
        )


if __name__ == "__main__":
    main()
