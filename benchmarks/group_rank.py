"""One rank of groups.py: `group_rank.py OPTIONS`, with the options as JSON."""

import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train_gpt
from gpt_task import rate, split

BATCH = 4  # on each rank


def sharded(mesh: Any, **options: Any) -> nn.Module:
    model = train_gpt.Transformer()
    for part in [*model.blocks[:-1], model] if mesh else ():
        fully_shard(part, mesh=mesh, **options)
    return model


def step(model: nn.Module, optimizer: Any, batch: torch.Tensor, lr: float) -> None:
    optimizer.param_groups[0]["lr"] = lr
    model(batch).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def hybrid_sharding(options: dict[str, Any], train: torch.Tensor) -> tuple[nn.Module, float]:
    """PyTorch's HSDP: sharded within a host, and averaged between the hosts at every step."""
    rank = options["rank"]
    os.environ.update(MASTER_ADDR="10.77.0.1", MASTER_PORT="29511")
    distributed.init_process_group("gloo", rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    narrow = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16 if options["narrow"] else None)
    model = sharded(mesh, mp_policy=narrow)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    steps, began = train[torch.randperm(len(train))].split(4 * BATCH), time.perf_counter()
    for number, batch in enumerate(steps):
        lr = options["gain"] * rate((number + 0.5) / len(steps))
        step(model, optimizer, batch.chunk(4)[rank], lr)
    return model, time.perf_counter() - began


def in_groups(options: dict[str, Any], train: torch.Tensor) -> tuple[nn.Module, float]:
    import hpcdl.torch

    mesh = hpcdl.torch.mesh() if options.get("sharded", True) else None
    model = sharded(mesh)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    size, began = options.get("batch", 2 * BATCH), time.perf_counter()
    with hpcdl.torch.elastic(
        model, optimizer, train, size, 1, options["out"], overrides=options.get("keys"), quiet=True
    ) as run:
        for batch in run:
            step(model, optimizer, batch, options["gain"] * rate(run.progress))
    return model, time.perf_counter() - began


def main(options: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(options["seed"])
    vars(train_gpt).update(options.get("sizes", {}))
    train, valid = split(options["data"], options["windows"])
    model, seconds = (hybrid_sharding if "rank" in options else in_groups)(options, train)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    with torch.no_grad():
        loss = model(valid[: options.get("scored", len(valid))]).item()
    os.write(1, json.dumps({"seconds": seconds, "loss": loss, "peak": peak}).encode() + b"\n")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
