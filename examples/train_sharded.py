"""Trains the GPT of train_gpt.py with FSDP2 inside each group of ranks, and rounds between groups.

hpcdl run -n 5 --group-size 2 train_sharded.py TEXT RUN [STEPS]
hpcdl submit --script train_sharded.py --nodes 2-16 --gpus-per-node 8 --time 4h -- TEXT RUN
"""

import math
import sys

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from train_gpt import Block, Transformer, Windows

import hpcdl.torch

BATCH = 8  # on each rank


def main(path: str, out: str, budget: str = "1000") -> None:
    torch.manual_seed(0)
    text, steps, mesh = np.memmap(path, mode="r"), int(budget), hpcdl.torch.mesh()
    train, held_out = (Windows(part) for part in np.split(text, [len(text) * 9 // 10]))
    valid = [window for window, _ in zip(held_out, range(64), strict=False)]
    model = Transformer()
    for part in *(each for each in model.blocks if isinstance(each, Block)), model:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95))

    with hpcdl.torch.elastic(
        model,
        optimizer,
        train,
        batch_size=BATCH * mesh.size(),  # the group's, which its ranks split
        steps=steps,
        out=out,
        validate=lambda model, batch: {"loss": model(batch)},
        valid=valid,
    ) as run:
        for batch in run:
            warm_up, decay = min(10 * run.progress, 1), (1 + math.cos(math.pi * run.progress)) / 2
            optimizer.param_groups[0]["lr"] = 1e-3 * warm_up * decay
            loss = model(batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
