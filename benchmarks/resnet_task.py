"""A pretrained ResNet-18, and folders of images to fine-tune it on. It needs transformers."""

import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from transformers import ResNetForImageClassification

SIZE = 64
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


class Images(torch.utils.data.Dataset):
    def __init__(self, folder: str) -> None:
        self.files = sorted(Path(folder).glob("*/*"))
        self.classes = sorted({file.parent.name for file in self.files})

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        file = self.files[index]
        image = Image.open(file).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        x = (torch.from_numpy(np.array(image)) / 255 - MEAN) / DEVIATION
        return x.permute(2, 0, 1), self.classes.index(file.parent.name)


def pretrained(classes: int, name: str = "microsoft/resnet-18") -> torch.nn.Module:
    model = ResNetForImageClassification.from_pretrained(name)
    model.classifier[-1] = torch.nn.Linear(model.config.hidden_sizes[-1], classes)
    return model.to(memory_format=torch.channels_last).train()


def rate(progress: float) -> float:
    """A warm-up over the first tenth, and a cosine."""
    return 1e-3 * min(progress / 0.1, 1) * (1 + math.cos(math.pi * progress)) / 2


@torch.no_grad()
def accuracy(model: torch.nn.Module, images: Images, device: torch.device) -> float:
    batches = DataLoader(images, 100)
    right = sum((model(x.to(device)).logits.argmax(1).cpu() == y).sum() for x, y in batches)
    return float(right / len(images))
