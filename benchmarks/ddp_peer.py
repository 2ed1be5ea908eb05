"""A recipe for images under PyTorch DistributedDataParallel, at its best settings. Prints JSON.

gloo, one thread a rank, a fused optimiser, and the data standardised in memory beforehand.

    ddp_peer.py TRAIN TEST SEED EPOCHS [RENDEZVOUS RANK]

With the last two it is just that rank, and otherwise it starts both. DDP_OPTIONS may list,
with commas, "autocast" (to bfloat16), "compress" (16-bit gradients) and "compile". DDP_RECIPE
names the recipe, if it is not `mlp`.
"""

import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from step_peer import Reshape, peer_layers, peer_optimizer
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from hpcdl.config import AugmentSettings, load_config
from hpcdl.data.dataset import Dataset
from hpcdl.nn.architecture import Architecture
from hpcdl.nn.optimizer import rate_factor
from hpcdl.recipes import recipe_path

RANKS = 2
OPTIONS = os.environ.get("DDP_OPTIONS", "").split(",")
RECIPE = os.environ.get("DDP_RECIPE", "mlp")


def tensors(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    with Dataset(path) as dataset:
        rows = np.arange(len(dataset))
        x, y = dataset.inputs(rows), dataset.labels(rows)
    return torch.from_numpy(x).float(), torch.from_numpy(y).long()


def augmented(x: torch.Tensor, settings: AugmentSettings) -> torch.Tensor:
    """Of images with their channels last."""
    if not settings.shift:
        return x
    shift, (count, height, width) = settings.shift, x.shape[:3]
    down, right = torch.randint(2 * shift + 1, (2, count, 1))
    rows, columns = down + torch.arange(height), right + torch.arange(width)
    columns = columns.flip(1).where(torch.rand(count, 1) < settings.flip / 2, columns)
    framed = nn.functional.pad(x, (0, 0, *[shift] * 4))
    return framed[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]]


def run(rank: int, rendezvous: str, train: Path, test: Path, seed: int, epochs: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    config = load_config(recipe_path(RECIPE), {})
    (x, y), (test_x, test_y) = tensors(train), tensors(test)
    mean, deviation = x.mean(), x.std()
    x, test_x = (x - mean) / deviation, (test_x - mean) / deviation

    layers = Architecture(config.layers, x.shape[1:], int(y.max()) + 1).layers
    channels_first = [Reshape(lambda x: x.movedim(-1, 1))] * (x.ndim == 4)
    model = nn.Sequential(*channels_first, *peer_layers(layers, config.layers, 1))
    model.to(memory_format=torch.channels_last)
    if "compile" in OPTIONS:
        model.compile()
    parallel = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
    )
    if "compress" in OPTIONS:
        parallel.register_comm_hook(None, fp16_compress_hook)  # the bfloat16 hook needs NCCL
    peak = config.optimizer.lr * math.sqrt(RANKS)  # its batch is that of all ranks together
    optimizer = peer_optimizer(model, config.optimizer)
    steps = epochs * math.ceil(len(x) / RANKS / config.batch.size)

    def backward(rows: torch.Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, "autocast" in OPTIONS):
            scores = parallel(augmented(x[rows], config.augment)).float()
        smoothing = config.loss.label_smoothing
        nn.functional.cross_entropy(scores, y[rows], label_smoothing=smoothing).backward()

    for size in config.batch.size, len(x) // RANKS % config.batch.size or config.batch.size:
        backward(torch.arange(size))  # so that compiling is not timed
    distributed.barrier()
    start, step = time.perf_counter(), 0
    for _ in range(epochs):
        for rows in torch.randperm(len(x))[rank::RANKS].split(config.batch.size):
            optimizer.param_groups[0]["lr"] = peak * rate_factor(
                config.schedule, (step + 0.5) / steps
            )
            backward(rows)
            optimizer.step()
            step += 1
    distributed.barrier()
    seconds = time.perf_counter() - start

    if rank == 0:
        with torch.no_grad():
            accuracy = (
                (torch.cat([*map(model.eval(), test_x.split(500))]).argmax(1) == test_y)
                .float()
                .mean()
                .item()
            )
        samples = epochs * len(x)
        result = {"samples": samples, "train_seconds": seconds, "test": {"accuracy": accuracy}}
        print(json.dumps(result))
    distributed.destroy_process_group()


if __name__ == "__main__":
    arguments = *map(Path, sys.argv[1:3]), *map(int, sys.argv[3:5])
    if sys.argv[5:]:
        run(int(sys.argv[6]), sys.argv[5], *arguments)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.spawn(run, (f"{scratch}/rendezvous", *arguments), nprocs=RANKS)
