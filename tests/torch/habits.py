"""Loops with the habits of DDP scripts. As a program it runs them on the ranks of one job.

Each rank leaves what it saw in FOLDER/PART.RANK.pt. The part "first" stops some runs, which the
part "second" resumes on another number of ranks.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import hpcdl
from hpcdl.mpi.launcher import current_launch
from hpcdl.torch import elastic
from tests.torch.models import points

RANK = current_launch().rank
MODES = {mode: {"easgd.mode": mode, "easgd.tau": 3} for mode in ("gradients", "rounds", "async")}


class Counter:
    def __init__(self):
        self.seen = []

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Noisy:
    def __init__(self):
        self.points, self.generator = points(240), np.random.default_rng(0)

    def __len__(self):
        return 240

    def __getitem__(self, index):
        x, y, _ = self.points[index]
        return x + 0.1 * self.generator.normal(), y, index


class Shuffled(IterableDataset):
    """It keeps no state, and shuffles with a global generator."""

    def __init__(self, count=10_000):
        self.points = points(count)

    def __iter__(self):
        for start in range(0, len(self.points), 10):
            block = [*range(len(self.points))[start : start + 10]]
            random.shuffle(block)
            yield from (self.points[index] for index in block)


class Placed(IterableDataset):
    """As torchdata has it."""

    reads = 0

    def __init__(self, count=10_000):
        self.points, self.place = points(count), 0

    def __iter__(self):
        while self.place < len(self.points):
            self.place, Placed.reads = self.place + 1, Placed.reads + 1
            yield self.points[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class MasterSGD(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.float().clone())
            parameter.copy_(master.sub_(parameter.grad, alpha=self.param_groups[0]["lr"]))


def triangle(share):
    return min(share / 0.25, (1 - share) / 0.75)


class Loop:
    """Everything is seeded alike on all ranks, as at the top of a script."""

    def __init__(self, optimizer=torch.optim.AdamW, dtype=torch.float32):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        first = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16))
        self.model = nn.Sequential(first, nn.Dropout(0.1), nn.Linear(16, 3)).to(dtype)
        self.optimizer = optimizer(self.model.parameters(), 0.02)
        self.average = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        self.generator, self.counter, self.scheduler = np.random.default_rng(0), Counter(), None
        self.trace, self.logged, self.error = [], [], None

    def noise(self):
        return random.random(), np.random.rand(), torch.rand(()).item(), self.generator.random()

    def train(self, out, dataset=None, schedule=None, each=lambda run: None, **options):
        """`schedule` makes a scheduler inside the block, and `each` is called before each step."""
        dataset = Noisy() if dataset is None else dataset
        options = {"keep": {"counter": self.counter}, "quiet": True} | options
        options = ({} if isinstance(dataset, DataLoader) else {"batch_size": 4}) | options
        try:
            with elastic(self.model, self.optimizer, dataset, out=out, **options) as self.run:
                self.run.log_to(lambda metrics, step: self.logged.append((step, metrics)))
                self.scheduler = schedule(self.optimizer, self.run) if schedule else self.scheduler
                for batch in self.run:
                    each(self.run)
                    self.step(*batch)
        except hpcdl.HpcdlError as error:
            self.error = f"{error.exit_status} {error}"
        return self

    def step(self, x, y, index):
        run, noise, rate = self.run, self.noise(), self.optimizer.param_groups[0]["lr"]
        x = (x + 0.1 * sum(noise)).to(self.model[2].weight.dtype)
        loss = cross_entropy(self.model(x), y)
        self.optimizer.zero_grad(), loss.backward(), self.optimizer.step()
        if self.scheduler and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
        self.average.update_parameters(self.model)
        self.counter.seen += index.tolist()
        run.log(worker=run.worker)
        facts = {"step": run.step, "progress": run.progress, "rate": rate, "noise": noise}
        self.trace.append(facts | {"indices": index.tolist(), "head": self.head()})

    def head(self):
        return self.model[2].weight.detach().float().clone()

    def results(self):
        run = getattr(self, "run", None)
        return {
            "model": self.model.state_dict(),
            "average": self.average.state_dict(),
            "kept": self.counter.seen,
            **{key: getattr(self, key) for key in ("trace", "logged", "error")},
            **{key: getattr(run, key, None) for key in ("is_main", "worker", "workers", "summary")},
        }


def one_cycle(optimizer, run):
    return OneCycleLR(optimizer, 0.02, total_steps=run.steps)


def signalling(step, pid=None):
    def each(run):
        if run.step >= step and run.is_main:
            os.kill(pid or os.getpid(), signal.SIGUSR1)
            time.sleep(0.05)

    return each


def failing(step):
    def each(run):
        time.sleep(0.01)
        if run.step == step:
            raise hpcdl.UserError("as if it had been killed")

    return each


def slow(run):
    time.sleep(0.012 if run.worker == 1 else 0.002)


def batch_scores(model, batch):
    x, y, index = batch
    return {"loss": cross_entropy(model(x), y), "index": index.float().mean(), "rank": RANK}


def resumable(folder, stop):
    """Runs that both parts start, the first with a `stop`."""
    options = {"each": stop, "overrides": MODES["gradients"]}
    schedules = {
        "fixed": lambda optimizer, run: LambdaLR(optimizer, lambda n: triangle(n / 80)),
        "steps": lambda optimizer, run: LambdaLR(optimizer, lambda n, k=run.steps: triangle(n / k)),
        "workers": lambda optimizer, run: LambdaLR(
            optimizer, lambda n: triangle(n * run.workers / 240)
        ),
    }
    for name, schedule in schedules.items():
        yield f"schedule-{name}", Loop().train(folder / name, None, schedule, epochs=4, **options)
    for mode, keys in MODES.items():
        for kind in Shuffled, Placed:
            name = f"{kind.__name__}-{mode}"
            yield name, Loop().train(folder / name, kind(), each=stop, steps=60, overrides=keys)
    yield "finite", Loop().train(folder / "finite", Shuffled(203), epochs=4, **options)
    loader = DataLoader(points(203), 4, shuffle=True, num_workers=1)
    yield "loader", Loop().train(folder / "loader", loader, epochs=4, **options)


def first(folder, server):
    yield from resumable(folder, signalling(30, server))
    for mode in "gradients", "rounds":
        options = {"schedule": one_cycle, "epochs": 3, "overrides": MODES[mode]}
        yield f"whole-{mode}", Loop().train(folder / f"whole-{mode}", **options)
        yield f"again-{mode}", Loop().train(folder / f"whole-{mode}", **options)
        yield "", Loop().train(folder / f"stopped-{mode}", each=signalling(20, server), **options)
        yield f"stopped-{mode}", Loop().train(folder / f"stopped-{mode}", **options)
        options["overrides"] = MODES[mode] | {"checkpoint.every_seconds": 0.1}
        yield "", Loop().train(folder / f"killed-{mode}", each=failing(40), **options)
        yield f"killed-{mode}", Loop().train(folder / f"killed-{mode}", **options)

    for mode, keys in MODES.items():
        loop = Loop()
        loop.scheduler = LambdaLR(loop.optimizer, lambda n: triangle(n / 80))
        yield (
            f"slow-{mode}",
            loop.train(folder / f"slow-{mode}", each=slow, steps=80, overrides=keys),
        )

        loop = Loop()
        loop.scheduler = ReduceLROnPlateau(loop.optimizer, "max", 0.5, patience=0)
        calls = []

        def callback(validation, loop=loop, calls=calls):
            calls.append(validation)
            loop.scheduler.step(-len(calls))
            return len(calls) == 3

        options = {"validate": batch_scores, "valid": points(50), "callback": callback}
        keys = keys | {"validation.every": 10}
        loop.train(folder / f"plateau-{mode}", each=slow, steps=900, overrides=keys, **options)
        loop.counter.seen = calls
        yield f"plateau-{mode}", loop

    loop, keys = Loop(MasterSGD, torch.bfloat16), {"easgd.mode": "sync", "easgd.tau": 1}
    yield "masters", loop.train(folder / "masters", epochs=2, overrides=keys)

    sampler = WeightedRandomSampler([1.0] * 20 + [0.0] * 183, 120)
    loader = DataLoader(points(203), 4, sampler=sampler)
    yield "weighted", Loop().train(folder / "weighted", loader, epochs=2)

    def differing(name, change, mode="gradients", **options):
        loop, data = Loop(), Noisy()

        def each(run):
            if run.worker == 1:
                change(loop, data)

        out = folder / f"{name}-{mode}"
        return out.name, loop.train(
            out, data, each=each, epochs=2, overrides=MODES[mode], **options
        )

    def lower(loop, data):
        loop.optimizer.param_groups[0]["lr"] *= 0.99

    yield differing("rate", lower)
    yield differing("rate", lower, "rounds")
    loop, stream = Loop(), Placed()

    def split_by_rank(optimizer, run):
        stream.shard = run.worker

    yield "split", loop.train(folder / "split", stream, split_by_rank, steps=9)
    yield differing("frozen", lambda loop, data: loop.model[2].bias.requires_grad_(False))
    yield differing("data", lambda loop, data: setattr(data, "level", 2))
    yield differing("layer", lambda loop, data: loop.model.__setitem__(2, nn.Linear(16, 3)))


def main(folder, part):
    folder, pid = Path(folder), Path(folder, f"server-{part}")
    if not RANK:
        pid.write_text(str(os.getpid()))
    Loop().train(folder / f"meeting-{part}", steps=1)
    runs = first(folder, int(pid.read_text())) if part == "first" else resumable(folder, slow)
    torch.save({name: loop.results() for name, loop in runs}, folder / f"{part}.{RANK}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
