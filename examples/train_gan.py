"""Trains a GAN with Lightning, to draw points from a ring of eight clusters.

hpcdl run -n 3 train_gan.py RUN [EPOCHS [SEED]]
"""

import math
import sys

import lightning
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from hpcdl.torch.lightning import Elastic

NOISE, WIDTH, BATCH = 8, 128, 128


def ring(count: int) -> torch.Tensor:
    angles = torch.randint(8, (count,)) * math.pi / 4
    return torch.stack([angles.cos(), angles.sin()], 1) + 0.1 * torch.randn(count, 2)


def mlp(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.SiLU()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


class Gan(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.generator, self.critic = mlp(NOISE, 2), mlp(2, 1)
        self.automatic_optimization = False

    def forward(self, count: int) -> torch.Tensor:
        return self.generator(torch.randn(count, NOISE, device=self.device))

    def training_step(self, real: torch.Tensor) -> torch.Tensor:
        of_critic, of_generator = self.optimizers()
        fake = self(len(real))
        loss = softplus(-self.critic(real)).mean() + softplus(self.critic(fake.detach())).mean()
        self.descend(of_critic, loss)
        self.descend(of_generator, softplus(-self.critic(fake)).mean())
        for scheduler in self.lr_schedulers():
            scheduler.step()
        return loss

    def descend(self, optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self) -> tuple[list, list]:
        parts, steps = (self.critic, self.generator), self.trainer.estimated_stepping_batches
        optimizers = [torch.optim.Adam(each.parameters(), 3e-3, (0.5, 0.99)) for each in parts]
        return optimizers, [torch.optim.lr_scheduler.LinearLR(e, 1, 0, steps) for e in optimizers]


def main(out: str, epochs: str = "10", seed: str = "0") -> None:
    lightning.seed_everything(int(seed))
    gan, train, valid = Gan(), ring(25_600), ring(4000)
    trainer = lightning.Trainer(
        max_epochs=int(epochs), default_root_dir=f"{out}-logs", strategy=Elastic(out)
    )
    trainer.fit(gan, DataLoader(train, BATCH, shuffle=True))
    if trainer.is_global_zero:
        # A GAN's own losses say little. This is each point's mean distance from the other set.
        distances = torch.cdist(gan(len(valid)).detach(), valid)
        print("validation loss", (distances.amin(0).mean() + distances.amin(1).mean()).item())


if __name__ == "__main__":
    main(*sys.argv[1:])
