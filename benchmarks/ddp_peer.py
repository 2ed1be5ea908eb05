"""A recipe for images under PyTorch DistributedDataParallel, at its best settings. Prints JSON.

One thread a rank, a fused optimiser, and the data standardised on the device beforehand.

    ddp_peer.py TRAIN TEST SEED EPOCHS [RENDEZVOUS RANK]

With the last two it is just that rank, and otherwise it starts both. DDP_OPTIONS may list,
with commas, "autocast" (to bfloat16), "compress" (16-bit gradients), "compile", "cuda" and "graph"
(CUDA graphs of both passes). DDP_RECIPE names the recipe, if it is not `mlp`, and DDP_SETTINGS
gives its overrides as JSON.

NCCL refuses two ranks on one card. There, one process trains on both ranks' batches, without DDP.
"""

import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from step_peer import Reshape, peer_layers, peer_optimizer
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from hpcdl.config import AugmentSettings, load_config
from hpcdl.data.dataset import Dataset
from hpcdl.native.architecture import Architecture
from hpcdl.native.optimizer import rate_factor
from hpcdl.recipes import recipe_path

OPTIONS = os.environ.get("DDP_OPTIONS", "").split(",")
RECIPE = os.environ.get("DDP_RECIPE", "mlp")
DEVICE, WORKERS = "cuda" if "cuda" in OPTIONS else "cpu", 2
RANKS = min(WORKERS, torch.cuda.device_count()) if DEVICE == "cuda" else WORKERS


def tensors(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    with Dataset(path) as dataset:
        rows = np.arange(len(dataset))
        x, y = dataset.inputs(rows), dataset.labels(rows)
    return torch.from_numpy(x).to(DEVICE).float(), torch.from_numpy(y).to(DEVICE).long()


def augmented(x: torch.Tensor, settings: AugmentSettings) -> torch.Tensor:
    """Of images with their channels last."""
    if not settings.shift:
        return x
    shift, (count, height, width) = settings.shift, x.shape[:3]
    arange = partial(torch.arange, device=DEVICE)
    down, right = torch.randint(2 * shift + 1, (2, count, 1), device=DEVICE)
    rows, columns = down + arange(height), right + arange(width)
    is_flipped = torch.rand(count, 1, device=DEVICE) < settings.flip / 2
    columns = columns.flip(1).where(is_flipped, columns)
    framed = nn.functional.pad(x, (0, 0, *[shift] * 4))
    return framed[arange(count)[:, None, None], rows[:, :, None], columns[:, None]]


class Graphed(nn.Module):
    """Replays CUDA graphs for a full batch, and runs a short one as it is."""

    def __init__(self, model: nn.Module, batch: torch.Tensor, autocast: Callable[[], Any]) -> None:
        super().__init__()
        self.model, self._eager, self._size = model, model.forward, len(batch)
        with autocast():
            torch.cuda.make_graphed_callables(model, (batch.clone(),))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x) if len(x) == self._size else self._eager(x)


def finish() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    distributed.barrier()


def run(rank: int, rendezvous: str, train: Path, test: Path, seed: int, epochs: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
        torch.backends.cudnn.benchmark = True
    library = "nccl" if DEVICE == "cuda" else "gloo"
    distributed.init_process_group(library, f"file://{rendezvous}", rank=rank, world_size=RANKS)
    config = load_config(recipe_path(RECIPE), json.loads(os.environ.get("DDP_SETTINGS", "{}")))
    batch_size = config.batch.size * WORKERS // RANKS
    (x, y), (test_x, test_y) = tensors(train), tensors(test)
    mean, deviation = x.mean(), x.std()
    x, test_x = (x - mean) / deviation, (test_x - mean) / deviation

    layers = Architecture(config.layers, x.shape[1:], int(y.max()) + 1).layers
    channels_first = [Reshape(lambda x: x.movedim(-1, 1))] * (x.ndim == 4)
    model = nn.Sequential(*channels_first, *peer_layers(layers, config.layers, 1))
    model.to(DEVICE, memory_format=torch.channels_last)
    if "compile" in OPTIONS:
        model.compile()
    autocast = partial(
        torch.autocast, DEVICE, torch.bfloat16, "autocast" in OPTIONS, cache_enabled=False
    )
    parallel = Graphed(model, x[:batch_size], autocast) if "graph" in OPTIONS else model
    if RANKS > 1:
        parallel = nn.parallel.DistributedDataParallel(
            parallel, gradient_as_bucket_view=True, static_graph=True, broadcast_buffers=False
        )
    if RANKS > 1 and "compress" in OPTIONS:
        parallel.register_comm_hook(None, fp16_compress_hook)  # the bfloat16 hook needs NCCL
    peak = config.optimizer.lr * math.sqrt(WORKERS)  # its batch is that of all ranks together
    optimizer = peer_optimizer(model, config.optimizer)
    steps = epochs * math.ceil(len(x) / RANKS / batch_size)

    def backward(rows: torch.Tensor) -> None:
        optimizer.zero_grad()
        with autocast():
            scores = parallel(augmented(x[rows], config.augment)).float()
        smoothing = config.loss.label_smoothing
        nn.functional.cross_entropy(scores, y[rows], label_smoothing=smoothing).backward()

    for size in batch_size, len(x) // RANKS % batch_size or batch_size:
        backward(torch.arange(size))  # so that compiling is not timed
    finish()
    start, step = time.perf_counter(), 0
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).to(DEVICE)[rank::RANKS].split(batch_size):
            optimizer.param_groups[0]["lr"] = peak * rate_factor(
                config.schedule, (step + 0.5) / steps
            )
            backward(rows)
            optimizer.step()
            step += 1
    finish()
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
