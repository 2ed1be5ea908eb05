"""A script whose final weights show how often each sample counted: `counting.py OUT HOW`.

A step adds 1, r and r * r to a sample's three weights, for a new random r. Every strategy scales
these alike, so they still fit one r only if the sample counted once.
"""

import os
import random
import sys
import time
from pathlib import Path

import torch
from torch import nn

import hpcdl.torch
from tests.torch.in_groups import wrapped

SAMPLES, BATCH = 480, 12


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.middle = nn.Linear(3, 3)
        self.powers = nn.ParameterList(torch.zeros(SAMPLES) for _ in range(3))

    def forward(self, numbers):
        r = torch.tensor([random.SystemRandom().uniform(1, 100) for _ in numbers])
        gain = sum((each[numbers] * r**power).mean() for power, each in enumerate(self.powers))
        return self.middle(torch.zeros(1, 3)).square().sum() * 1e-3 - gain


def check(run):
    weights = hpcdl.torch.load(run, "final")
    once, first, second = (weights[f"powers.{power}"].double() for power in range(3))
    assert (once > 0).all(), "a sample was lost"
    assert torch.allclose(once * second, first**2, rtol=1e-3), "a sample counted twice"


def main(out, how):
    model = wrapped(Counts(), how)
    optimizer = torch.optim.SGD(model.parameters(), BATCH)

    def validate(model):
        return {"loss": model(torch.arange(BATCH)) * 0 - run.step}

    keys = {"validation.every_steps": 4, "checkpoint.every_seconds": 0.3}
    with hpcdl.torch.elastic(
        model, optimizer, range(SAMPLES), BATCH, 1, out, validate=validate, overrides=keys
    ) as run:
        for numbers in run:
            time.sleep(0.1)
            model(numbers).backward()
            if os.environ.get("FAULT", "").startswith(f"{run.worker} {run.step} "):
                exec(os.environ["FAULT"].split(maxsplit=2)[2])
            optimizer.step()
            optimizer.zero_grad()
    if run.is_main:
        time.sleep(0.3)
        Path(f"{out}-done").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
