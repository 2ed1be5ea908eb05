"""Trains a GPT of 3 million weights to predict the next byte of a text, which it reads as a stream.

hpcdl run -n 3 train_gpt.py TEXT RUN [STEPS [SEED]]
"""

import math
import sys
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import hpcdl.torch

CONTEXT, WIDTH, HEADS, DEPTH, BATCH = 64, 256, 4, 4, 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = nn.init.normal_(self.embed.weight, std=0.05)  # tied
        self.places = nn.Parameter(0.05 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)), nn.LayerNorm(WIDTH))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each byte from those before it."""
        windows = windows.to(self.places.device).long()
        scores = self.head(self.blocks(self.embed(windows[:, :-1]) + self.places))
        return cross_entropy(scores.flatten(0, 1), windows[:, 1:].flatten())


class Windows(torch.utils.data.IterableDataset):
    """An endless walk through the text in long strides. With a `state_dict` it resumes at once."""

    def __init__(self, text: np.ndarray) -> None:
        self.text, self.place = text, 0

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            start = self.place = (self.place + 1_000_003) % (len(self.text) - CONTEXT)
            yield torch.tensor(self.text[start : start + CONTEXT + 1])

    def state_dict(self) -> dict[str, int]:
        return {"place": self.place}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.place = state["place"]


def main(path: str, out: str, budget: str = "1000", seed: str = "0") -> None:
    torch.manual_seed(int(seed))
    text, steps = np.memmap(path, mode="r"), int(budget)
    train, held_out = (Windows(part) for part in np.split(text, [len(text) * 9 // 10]))
    model = Transformer().to(hpcdl.torch.device())
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.95))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min(10 * (n + 1) / steps, 1) * (1 + math.cos(math.pi * n / steps)) / 2
    )

    with hpcdl.torch.elastic(model, optimizer, train, BATCH, steps=steps, out=out) as run:
        for batch in run:
            loss = model(batch)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            average.update_parameters(model)
            run.log(loss=loss)

    if run.is_main:
        valid = next(iter(torch.utils.data.DataLoader(held_out, 256)))
        print("validation loss", average(valid).item())


if __name__ == "__main__":
    main(*sys.argv[1:])
