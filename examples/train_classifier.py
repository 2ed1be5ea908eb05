"""Trains a classifier of 28 x 28 images: hpcdl run -n 3 train_classifier.py"""

import torch
from torch import nn

import hpcdl.torch

device = hpcdl.torch.device()
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
dataset = "train"  # an imported dataset, or any torch Dataset or DataLoader

with hpcdl.torch.elastic(model, optimizer, dataset, batch_size=128, epochs=3, out="mine") as run:
    for x, y in run:
        optimizer.param_groups[0]["lr"] = run.rate(1e-3)  # a warm-up, then cosine decay
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)

if run.is_main:
    torch.save(model.state_dict(), "classifier.pt")
