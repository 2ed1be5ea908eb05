"""Modules, data and loops for the tests. As a plugin, it registers the modules."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import hpcdl
from hpcdl.torch import elastic

HUGE = 2**62 + 12_345


class Awkward(nn.Module):
    """All that a real module may have."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.conv = nn.Conv2d(2, 8, 2).to(memory_format=torch.channels_last)
        self.norm, self.dropout = nn.BatchNorm1d(8), nn.Dropout(0.05)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.narrow, self.unused = nn.Linear(8, 3).bfloat16(), nn.Linear(2, 2)
        self.wave = nn.Parameter(torch.ones(8, dtype=torch.complex64))
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("calls", torch.tensor([HUGE, -3]))
        self.register_buffer("has_run", torch.tensor(False))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("third", torch.tensor(1 / 3, dtype=torch.float64))
        self.register_buffer("cache", torch.zeros(0), persistent=False)

    def forward(self, x):
        if self.training:
            self.calls, self.has_run, self.cache = self.calls + 1, self.has_run | True, x
        x = self.norm(self.conv((x + self.frozen(x)).view(-1, 2, 2, 2)).flatten(1))
        x = x + self.second(self.dropout(self.first(x).relu()))
        return self.narrow((x * self.wave).real.bfloat16()).float() * self.gain


def points(count=203, seed=0):
    """Each with its class, and its own index."""
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1), torch.arange(count))


def small(
    kind=lambda: nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 3)), on="cpu"
):
    torch.manual_seed(0)
    model = kind().to(on)
    return model, torch.optim.AdamW(model.parameters(), 0.02)


def accuracy(model):
    x, y, _ = points(300, seed=1).tensors
    return {
        "accuracy": (model(x.to(next(model.parameters()).device)).argmax(1).cpu() == y).sum() / 300
    }


def step(model, optimizer, x, y):
    device = next(model.parameters()).device
    loss = cross_entropy(model(x.to(device)), y.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def fit(model, optimizer, out, dataset=None, before=None, after=None, epochs=3, **options):
    """The run, and the indices trained on. `before` may say to continue, and `after` to break."""
    seen, dataset = [], points() if dataset is None else dataset
    with elastic(model, optimizer, dataset, 10, epochs, out, quiet=True, **options) as run:
        for count, (x, y, index) in enumerate(run):
            if before and before(count):
                continue
            run.log(loss=step(model, optimizer, x, y), count=count)
            seen += index.tolist()
            if after and after(count):
                break
    return run, seen


@hpcdl.register_model("mlp")
def mlp(schema, width=16, frozen=False):
    first = nn.Linear(torch.Size(schema.shape).numel(), width).requires_grad_(not frozen)
    rest = nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.05), nn.Linear(width, schema.outputs)
    return nn.Sequential(nn.Flatten(), first, *rest).eval()  # as `from_pretrained` leaves one


@hpcdl.register_model("cnn")
def cnn(schema):
    layers = nn.Conv2d(schema.shape[0], 4, 3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.LazyLinear(schema.outputs))


class Recurrent(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.lstm = nn.LSTM(schema.shape[0], 12, batch_first=True)
        self.out = nn.Linear(12, schema.outputs)

    def forward(self, x, state=None):
        y, state = self.lstm(x, state)
        return self.out(y), state


class Strided(nn.Module):
    def __init__(self, schema, stride=2):
        super().__init__()
        self.conv = nn.Conv1d(schema.shape[0], schema.outputs, 3, stride, padding=1)

    def forward(self, x):
        return self.conv(x.transpose(1, 2)).transpose(1, 2)


hpcdl.register_model("recurrent")(Recurrent)
hpcdl.register_model("strided")(Strided)
