"""Runs each of several loops under hpcdl on three workers, then under real DDP on the same batches.

Each worker leaves both results in FOLDER/RANK.pt. One job has them all, as importing PyTorch takes
longer than any of them.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import hpcdl
from hpcdl.mpi.launcher import current_launch
from hpcdl.torch import averaging, elastic
from tests.torch.models import points

WORKERS, GRADIENTS = 3, {"easgd.mode": "gradients", "easgd.wire": "float32"}


class Net(nn.Module):
    def __init__(self, norm=False, sparse=False):
        super().__init__()
        self.table = nn.Embedding(300, 16, sparse=sparse)
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 16)
        self.norm = nn.BatchNorm1d(16, track_running_stats=True) if norm else nn.Identity()
        self.rare, self.never, self.last = nn.Linear(16, 16), nn.Linear(2, 2), nn.Linear(16, 3)

    def forward(self, x, index, branches=False, recomputes=False):
        x = self.norm(self.first(x)).tanh() + 2 * self.table(index % 7 * 40)
        if branches and index[0] % 4 == 0:
            x = self.rare(x)
        x = checkpoint(self.second, x, use_reentrant=True) if recomputes else self.second(x)
        return self.last(self.second(x.tanh()))


class Loop:
    """`share` is what DDP needs to weigh an uneven batch, and is 1 under hpcdl."""

    accumulate, count, model_options, call_options = 1, 203, {}, {}

    def __init__(self):
        torch.manual_seed(0)
        self.model = Net(**self.model_options)
        self.optimizers = self.new_optimizers(self.model)

    def new_optimizers(self, model):
        return [torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01)]

    def loss(self, net, batch, share):
        x, y, index = batch
        return share * cross_entropy(net(x, index, **self.call_options), y)

    def step(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
        for each in self.optimizers:
            each.step()
            each.zero_grad()

    def __call__(self, net, batch, share, ends_step):
        self.loss(net, batch, share / self.accumulate).backward()
        if ends_step:
            self.step()


class Accumulating(Loop):
    accumulate, count = 3, 180


class AccumulatingByItself(Loop):
    passes = 0

    def step(self):
        self.passes += 1
        if self.passes % 2 == 0:
            super().step()


class Branching(Loop):
    call_options = {"branches": True}  # noqa: RUF012


class BatchNorm(Loop):
    model_options, count = {"norm": True}, 181


class Recomputing(Loop):
    call_options = {"recomputes": True}  # noqa: RUF012


class Scheduled(Loop):
    def new_optimizers(self, model):
        (optimizer,) = super().new_optimizers(model)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=14)
        return [optimizer]

    def step(self):
        super().step()
        self.scheduler.step()


class Scaled(Loop):
    def __call__(self, net, batch, share, ends_step):
        self.scaler = getattr(self, "scaler", None) or torch.amp.GradScaler("cpu")
        overflow = torch.inf if 5 in batch[2] else 1
        self.scaler.scale(self.loss(net, batch, share) * overflow).backward()
        self.scaler.step(self.optimizers[0])
        self.scaler.update()
        self.optimizers[0].zero_grad()


class Sparse(Loop):
    model_options = {"sparse": True}  # noqa: RUF012

    def new_optimizers(self, model):
        table, *rest = model.parameters()
        return [torch.optim.SparseAdam([table], 0.01), torch.optim.SGD(rest, 0.1)]

    def step(self):
        for each in self.optimizers:
            each.step()
            each.zero_grad()


class TwoPasses(Loop):
    def new_optimizers(self, model):
        parameters = [*model.parameters()]
        return [torch.optim.SGD(each, 0.1, 0.5) for each in (parameters[:3], parameters[3:])]

    def __call__(self, net, batch, share, ends_step):
        for each in self.optimizers:
            self.model.zero_grad()
            self.loss(net, batch, share).backward()
            each.step()


class Assigning(Loop):
    """Its gradients never pass through `backward`, so DDP runs its nearest equivalent."""

    def __call__(self, net, batch, share, ends_step):
        loss, parameters = self.loss(net, batch, share), [*self.model.parameters()]
        if net is self.model:
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
        else:
            loss.backward()
        self.optimizers[0].step()
        self.optimizers[0].zero_grad()


LOOPS = (Loop, Accumulating, AccumulatingByItself, Branching, BatchNorm, Recomputing, Scheduled)
LOOPS += (Scaled, Sparse, TwoPasses, Assigning)


def under_hpcdl(loop, out, keys=GRADIENTS, skips=lambda count: False, leaves=None):
    seen, sizes = [], (points(loop.count), 10, 2, out)
    options = {"accumulate": loop.accumulate, "overrides": keys, "quiet": True}
    with elastic(loop.model, loop.optimizers, *sizes, **options) as run:
        for count, batch in enumerate(run):
            seen.append((None if skips(count) else batch, run.ends_step))
            if not skips(count):
                loop(loop.model, batch, 1, run.ends_step)
            if count == leaves:
                break
    return seen, run.summary


def under_ddp(loop, seen):
    # DDP cannot follow reentrant checkpoints of a shared layer, which change no result.
    loop.call_options = {k: v for k, v in loop.call_options.items() if k != "recomputes"}
    net = nn.parallel.DistributedDataParallel(loop.model, find_unused_parameters=True)
    for batch, ends_step in seen:
        distributed.all_reduce(total := torch.tensor(own := len(batch[0]) if batch else 0))
        with nullcontext() if ends_step else net.no_sync():
            loop(net, batch or points(2).tensors, WORKERS * own / total, ends_step)


def main(folder):
    rank, results = current_launch().rank, {}
    averaging.LEAST_BUCKET = 200
    if rank:
        place = f"file://{folder}/rendezvous"
        distributed.init_process_group("gloo", place, rank=rank - 1, world_size=WORKERS)

    def compare(name, kind, **options):
        ours, theirs = kind(), kind()
        seen, summary = under_hpcdl(ours, folder / name, **options)
        if rank:
            under_ddp(theirs, seen)
        indices = [index for batch, _ in seen if batch for index in batch[2].tolist()]
        states = {"ours": ours.model.state_dict(), "ddp": theirs.model.state_dict()}
        results[name] = states | {"summary": summary, "indices": indices}

    for kind in LOOPS:
        compare(kind.__name__, kind)
    compare("skipping", Loop, skips=lambda count: (rank, count % 5) in ((1, 0), (3, 0), (2, 2)))
    for wire in "int8", "int4":
        compare(wire, Scaled, keys=GRADIENTS | {"easgd.wire": wire})
    compare("total", Loop, keys={"batch.total": 32})
    under_hpcdl(Loop(), folder / "total-left", {"batch.total": 32}, leaves=4 if rank == 2 else None)

    # The path for NCCL, on Gloo.
    averaging.collective_device = lambda device: f"card {rank}"
    averaging.new_process_group = distributed.ProcessGroupGloo
    hpcdl.easgd.gradients.GradientMember.average = None
    compare("process group", Branching)
    torch.save(results, folder / f"{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
