"""Short trainings for parity.py. Where rounds run, the rate is DDP's best of three, on 8 workers.

The data are Debian's dict-gcide and dataset-fashion-mnist. A model maps rows to their loss.
"""

import gzip
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")
FASHION = Path("/usr/share/datasets/fashion-mnist")
WINDOW = 33  # bytes of text in a row


class Task(NamedTuple):
    model: nn.Module
    train: Tensor
    valid: Tensor
    batch: int  # on each worker
    rate: float
    optimizer: str = "adamw"
    epochs: int = 1


@cache
def text_rows(count: int) -> tuple[Tensor, Tensor]:
    """Rows to train on, and 2,048 from a later part of the dictionary."""
    with gzip.open(DICTIONARY) as file:
        text = b" ".join(file.read(8_000_000).split())
    letters = torch.from_numpy(np.frombuffer(text, np.uint8) % 128).long()
    rows = letters[: len(letters) - len(letters) % WINDOW].reshape(-1, WINDOW)
    order = torch.randperm(len(rows) - 10_000, generator=torch.Generator().manual_seed(0))
    return rows[order[:count]], rows[-8192::4]


@cache
def image_rows() -> tuple[Tensor, Tensor]:
    """50,000 and 10,000 of the training images, each with its label in the last column."""
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8)[header:]
        for name, header in [("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8)]
    )
    rows = torch.from_numpy(np.column_stack([images.reshape(-1, 784), labels]))
    return rows[:50_000], rows[50_000:]


class NextLetter(nn.Module):
    def __init__(self, body: nn.Module, width: int) -> None:
        super().__init__()
        self.letters, self.body, self.out = nn.Embedding(128, width), body, nn.Linear(width, 128)

    def forward(self, rows: Tensor) -> Tensor:
        hidden, _ = self.body(self.letters(rows[:, :-1]))
        return functional.cross_entropy(self.out(hidden).mT, rows[:, 1:])


class Attending(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.places = nn.Parameter(torch.randn(WINDOW - 1, width))
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(2))
        self.layers, self.norm = nn.ModuleList(layers), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        x, mask = x + self.places, nn.Transformer.generate_square_subsequent_mask(WINDOW - 1)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.norm(x), None


class Classifier(nn.Sequential):
    def forward(self, rows: Tensor) -> Tensor:
        images = (rows[:, :784].reshape(-1, 1, 28, 28) - 73.0) / 90
        return functional.cross_entropy(super().forward(images), rows[:, 784].long())


class Regressor(nn.Sequential):
    def forward(self, rows: Tensor) -> Tensor:
        return functional.mse_loss(super().forward(rows[:, 1:]), rows[:, :1])


class LowRank(nn.Module):
    """A frozen layer with a LoRA adapter."""

    def __init__(self, layer: nn.Linear, rank: int = 4) -> None:
        super().__init__()
        self.layer = layer.requires_grad_(False)
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + self.up(self.down(x))


class Trigrams(nn.Module):
    """Predicts each letter from a sparse table of the two before it."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(4096, 128, sparse=True)
        nn.init.zeros_(self.table.weight)

    def forward(self, rows: Tensor) -> Tensor:
        pairs = (rows[:, :-2] * 131 + rows[:, 1:-1]) % 4096
        return functional.cross_entropy(self.table(pairs).mT, rows[:, 2:])


def transformer() -> Task:
    return Task(NextLetter(Attending(64), 64), *text_rows(19_200), 8, 0.02)


def recurrent() -> Task:
    return Task(NextLetter(nn.LSTM(96, 96, batch_first=True), 96), *text_rows(19_200), 8, 0.04)


def batchnorm() -> Task:
    def block(channels: int, filters: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, filters, 3, 2, bias=False), nn.BatchNorm2d(filters), nn.ReLU()]

    layers = *block(1, 16), *block(16, 32), *block(32, 64), nn.Flatten(), nn.Linear(256, 10)
    return Task(Classifier(*layers), *image_rows(), 16, 0.2, "sgd")


def _dense() -> list[nn.Module]:
    hidden = nn.Linear(784, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU()
    return [nn.Flatten(), *hidden, nn.Linear(96, 10)]


def epochs() -> Task:
    """Enough passes over little data that the model overfits."""
    train, valid = image_rows()
    return Task(Classifier(*_dense()), train[:8000], valid, 32, 0.003, epochs=12)


def regression() -> Task:
    generator = torch.Generator().manual_seed(0)
    x, mixing = (torch.randn(rows, 16, generator=generator) for rows in (70_000, 16))
    y = (x @ mixing / 4).sin().sum(1, keepdim=True) / 4
    rows = torch.cat([y + 0.1 * torch.randn(y.shape, generator=generator), x], 1)
    layers = nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
    return Task(Regressor(*layers), rows[:64_000], rows[64_000:], 16, 0.02)


def lora() -> Task:
    layers = [LowRank(each) if isinstance(each, nn.Linear) else each for each in _dense()]
    return Task(Classifier(*layers), *image_rows(), 16, 0.01)


def embeddings() -> Task:
    return Task(Trigrams(), *text_rows(9_600), 8, 0.3, "sparse_adam")


TASKS: dict[str, Callable[[], Task]] = {
    each.__name__: each
    for each in (transformer, recurrent, batchnorm, epochs, regression, lora, embeddings)
}
