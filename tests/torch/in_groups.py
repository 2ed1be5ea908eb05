"""What the ranks of test_groups.py run: `in_groups.py SCENE FOLDER`. One start serves many runs."""

import os
import sys
from functools import partial
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import hpcdl.torch
from hpcdl.torch.groups.sharding import whole

GRADIENTS = {"easgd.mode": "gradients"}
SAMPLES = 203


def samples(count=SAMPLES):
    """Each has its own number with it."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 6, generator=generator)
    return TensorDataset(x, (x[:, :1] * x[:, 1:2]).tanh() + x[:, 2:3], torch.arange(count))


class Net(nn.Module):
    """Its rows do not divide evenly, and its last layer has none for a second rank."""

    def __init__(self, norm=False, frozen=False):
        super().__init__()
        self.first = nn.Linear(6, 17).requires_grad_(not frozen)
        self.norm = nn.BatchNorm1d(17) if norm else nn.Identity()
        self.middle, self.last = nn.Linear(17, 19), nn.Linear(19, 1)

    def forward(self, x):
        x = x.to(self.last.weight.device)
        return self.last(self.middle(self.norm(self.first(x)).tanh()).tanh()).clone()


def wrapped(model, how):
    model.to(hpcdl.torch.device())
    if how == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model.middle, mesh=hpcdl.torch.mesh())
        return fully_shard(model, mesh=hpcdl.torch.mesh())
    return DistributedDataParallel(model) if how == "ddp" else model


def weights_of(model):
    state = getattr(model, "module", model).state_dict()
    return {name: whole(each).to("cpu", copy=True) for name, each in state.items()}


def squared_error(model, batch):
    return {"loss": nn.functional.mse_loss(model(batch[0]).cpu(), batch[1])}


def train(out, how, keys=GRADIENTS, data=None, seed=0, leaves=None, each_step=None, **options):
    """Returns the final weights, and the numbers of the samples in each of this rank's batches."""
    torch.manual_seed(seed)
    net = Net(options.pop("norm", False), options.pop("frozen", False))
    model, seen = wrapped(net, how), []
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.9)
    data = samples() if data is None else data
    options = {"batch_size": 16, "epochs": 2} | options
    with hpcdl.torch.elastic(
        model, optimizer, data, out=out, overrides=keys, quiet=True, **options
    ) as run:
        for batch in run:
            if run.step == leaves:
                break
            (loss := squared_error(model, batch)["loss"]).backward()
            if run.ends_step:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            run.log(loss=loss)
            seen.append(batch[2].tolist())
            if each_step:
                each_step(run)
    return {"weights": weights_of(model), "seen": seen, "is_main": run.is_main, **run.summary}


def under_ddp(folder, batches):
    """PyTorch's own result on all four ranks, for the same batches."""
    rank, c10d = hpcdl.torch.loop.first_guess_of_place()[0], distributed.distributed_c10d
    c10d.destroy_process_group()
    c10d.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    torch.manual_seed(0)
    model = DistributedDataParallel(Net())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.9)
    for numbers in batches:
        squared_error(model, samples()[numbers])["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return {"weights": weights_of(model)}


class Stream(IterableDataset):
    def __init__(self, batch_size=None):
        self.batch_size = batch_size

    def __iter__(self):
        return iter(DataLoader(samples(), self.batch_size))


def two_groups(folder, note):
    def case(name, how, *arguments, **options):
        return note(name, train(folder / name, how, *arguments, **options))

    own_seed = hpcdl.torch.loop.first_guess_of_place()[0]
    even = torch.utils.data.Subset(samples(), range(192))
    for how in "ddp", "fsdp", "plain":
        seen = case(f"even-{how}", how, data=even, seed=own_seed * (how != "fsdp"))["seen"]
        case(f"total-{how}", how, {"batch.total": 27})

    validation = {"validate": squared_error, "valid": samples(75)}
    for how in "ddp", "fsdp":
        for mode in "rounds", "sync", "async":
            keys = {"easgd.mode": mode, "easgd.tau": 2}
            case(f"{mode}-{how}", how, keys, epochs=4, **validation)
    case(
        "int4",
        "fsdp",
        {"easgd.mode": "rounds", "easgd.wire": "int4"},
        epochs=4,
        norm=True,
        **validation,
    )
    case("outer", "fsdp", {"easgd.mode": "async", "easgd.outer_lr": 1.0}, epochs=4, **validation)
    case("frozen", "fsdp", frozen=True)
    case(
        "loader", "fsdp", data=DataLoader(samples(), 8, shuffle=True), batch_size=None, accumulate=2
    )
    case("stream", "ddp", data=Stream())
    case("batches", "fsdp", data=Stream(16), batch_size=None)

    rounds = {"easgd.mode": "rounds", "easgd.tau": 2}
    for name, how, keys in ("rounds", "fsdp", rounds), ("gradients", "ddp", GRADIENTS):
        case(f"whole-{name}", how, keys)
        case(f"resumed-{name}", how, keys, leaves=4)
        case(f"resumed-{name}", how, keys)
    case("resumed-gradients", "ddp")  # which is finished
    for how in "fsdp", "ddp":
        for copy in "three", "one":
            case(f"{how}-{copy}", how, {"batch.total": 27}, leaves=5, **validation)
    note("even-pytorch", under_ddp(folder, seen))


def go_on(folder, note, copy):
    for how, now in ("fsdp", "ddp" if copy == "three" else "plain"), ("ddp", "fsdp"):
        name, validation = f"{how}-{copy}", {"validate": squared_error, "valid": samples(75)}
        note(name, train(folder / name, now, {"batch.total": 27}, **validation))


def with_collectives(folder, note):
    """A loop as for torchrun, with negatives from its whole group and, on GPUs, SyncBatchNorm."""
    distributed.init_process_group("nccl")
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 4, bias=False)
    )
    if hpcdl.torch.device().type == "cuda":
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    else:
        del model[1]
    model, rank = wrapped(model, "ddp"), int(os.environ["RANK"])
    optimizer, data = torch.optim.SGD(model.parameters(), 0.1), samples(64)
    with hpcdl.torch.elastic(model, optimizer, data, 16, 1, folder / "run", quiet=True) as run:
        for x, *_ in run:
            own = model(x.to(hpcdl.torch.device()))
            scores = own @ torch.cat(all_gather(own, hpcdl.torch.group())).T
            places = torch.arange(len(x), device=own.device) + rank * len(x)
            nn.functional.cross_entropy(scores, places).backward()
            optimizer.step()
            optimizer.zero_grad()
    note("run", {"weights": weights_of(model), "backend": str(distributed.get_backend())})
    distributed.destroy_process_group()


def main(scene, folder):
    def note(name, result):
        results.setdefault(name, []).append(result)
        return result

    results, folder = {}, Path(folder)
    scenes = {"two": two_groups, "collectives": with_collectives}
    scenes.get(scene, partial(go_on, copy=scene))(folder, note)
    torch.save(results, folder / f"{scene}-{hpcdl.torch.loop.first_guess_of_place()[0]}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
