"""A U-Net that learns how heat spreads. As a script, this writes its datasets."""

import numpy as np
import torch
from torch import nn

import hpcdl


def convolutions(inputs: int, width: int) -> nn.Module:
    first, second = (nn.Conv2d(each, width, 3, padding=1) for each in (inputs, width))
    return nn.Sequential(first, nn.BatchNorm2d(width), nn.GELU(), second, nn.GELU())


class UNet(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = convolutions(inputs, width)
        self.inner = UNet(width, 2 * width, depth - 1) if depth else None
        self.up = convolutions(3 * width, width) if depth else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        if not self.inner:
            return x
        coarse = self.inner(nn.functional.avg_pool2d(x, 2))
        return self.up(torch.cat([x, nn.functional.interpolate(coarse, scale_factor=2)], 1))


@hpcdl.register_model("unet")
def unet(schema, width=8, depth=2):
    return nn.Sequential(
        UNet(schema.shape[0], width, depth), nn.Conv2d(width, schema.output_shape[0], 1)
    )


@hpcdl.register_loss("with_gradients")
def with_gradients(outputs, targets, weight=1.0):
    """The squared error of the field, and of its differences along each axis."""
    error = outputs - targets
    return error.square().mean() + weight * sum(error.diff(dim=d).square().mean() for d in (2, 3))


@hpcdl.register_metric("relative_error")
def relative_error(outputs, targets):
    return (outputs - targets).flatten(1).norm(dim=1) / targets.flatten(1).norm(dim=1)


def simulate(count: int, seed: int, side: int = 16) -> tuple[np.ndarray, np.ndarray]:
    """Hot spots on plates whose edges are held cold, and the temperature some time later."""
    start = np.random.default_rng(seed).exponential(size=(count, side, side)) ** 3
    heat = start
    for _ in range(20):
        edged = np.pad(heat, [(0, 0), (1, 1), (1, 1)])
        around = edged[:, :-2, 1:-1] + edged[:, 2:, 1:-1] + edged[:, 1:-1, :-2] + edged[:, 1:-1, 2:]
        heat = heat + 0.2 * (around - 4 * heat)
    return start, heat


if __name__ == "__main__":
    for seed, (name, count) in enumerate({"heat-train": 2000, "heat-test": 200}.items()):
        with hpcdl.ShardWriter(name) as writer:
            writer.append(*simulate(count, seed))
