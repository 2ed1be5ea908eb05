"""Trains a transformer of 3 million weights to predict the next byte of a text.

hpcdl run -n 3 train_transformer.py TEXT RUN [WINDOWS]
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import hpcdl.torch

CONTEXT, WIDTH, HEADS, DEPTH = 64, 256, 4, 4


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


def split(path: str, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Windows to train on, and from the text's last tenth some to validate on."""
    text = np.fromfile(Path(path), np.uint8)
    rows = torch.from_numpy(text[: len(text) - len(text) % (CONTEXT + 1)]).view(-1, CONTEXT + 1)
    train, valid = rows.tensor_split([len(rows) * 9 // 10])
    return train[:: max(len(train) // most, 1)][:most], valid[:: max(len(valid) // 256, 1)][:256]


def rate(progress: float) -> float:
    return 1e-3 * min(progress / 0.1, 1) * (1 + math.cos(math.pi * progress)) / 2


def main(text: str, out: str, windows: str = "20000") -> None:
    train, valid = split(text, int(windows))
    model = Transformer().to(hpcdl.torch.device())
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    def validate(model: Transformer) -> dict[str, torch.Tensor]:
        return {"loss": model(valid)}

    with hpcdl.torch.elastic(model, optimizer, train, 8, 1, out, validate=validate) as run:
        for batch in run:
            optimizer.param_groups[0]["lr"] = rate(run.progress)
            loss = model(batch)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            run.log(loss=loss)

    if run.is_main:
        print("validation loss", run.summary["valid"]["loss"])


if __name__ == "__main__":
    main(*sys.argv[1:])
