"""The data and the rate with which the benchmarks train the model of examples/train_gpt.py."""

import math
from pathlib import Path

import numpy as np
import torch
from train_gpt import CONTEXT


def split(path: str, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Windows to train on, and from the text's last tenth some to validate on."""
    text = np.fromfile(Path(path), np.uint8)
    rows = torch.from_numpy(text[: len(text) - len(text) % (CONTEXT + 1)]).view(-1, CONTEXT + 1)
    train, valid = rows.tensor_split([len(rows) * 9 // 10])
    return train[:: max(len(train) // most, 1)][:most], valid[:: max(len(valid) // 256, 1)][:256]


def rate(progress: float) -> float:
    return 1e-3 * min(progress / 0.1, 1) * (1 + math.cos(math.pi * progress)) / 2
