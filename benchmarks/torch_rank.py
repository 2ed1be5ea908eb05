"""One rank of a run of an example, under hpcdl or under DDP. Rank 0 prints JSON.

Both run the same step, on one thread: a fused optimiser, channels last, and autocast where the
processor has bfloat16. The clock covers the whole `with` block, or DDP's wrapping and its loop.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.utils.data import DataLoader, DistributedSampler

import hpcdl.torch
from hpcdl.mpi.launcher import current_launch
from hpcdl.native.backends import host_backend

sys.path.append(str(Path(__file__).parents[1] / "examples"))


class Work(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    dataset: Any
    loss: Callable[[nn.Module, Any], torch.Tensor]
    rate: Callable[[float], float]
    score: Callable[[], float]
    clip: float = 0.0
    slowness: float = 1.0  # by which its computing is drawn out


def resnet(data: str, **_: Any) -> Work:
    import resnet_task as example

    train, test = (example.Images(f"{data}/{name}") for name in ("train", "test"))
    model = example.pretrained(len(train.classes))
    return Work(
        model,
        torch.optim.AdamW(model.parameters(), fused=True),
        train,
        lambda net, batch: nn.functional.cross_entropy(net(batch[0]).logits, batch[1]),
        example.rate,
        lambda: example.accuracy(model.eval(), test, torch.device("cpu")),
    )


def transformer(data: str, windows: int, muon: bool = False, gain: float = 1, **_: Any) -> Work:
    import gpt_task as example
    from train_gpt import Transformer

    (train, valid), model = example.split(data, windows), Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    if muon:
        optimizer = hpcdl.torch.Muon(model, weight_decay=0.01, betas=(0.9, 0.95))
    loss, score = lambda net, batch: net(batch), lambda: model(valid).item()
    return Work(model, optimizer, train, loss, lambda at: gain * example.rate(at), score, clip=1.0)


def wide(**options: Any) -> Work:
    """The transformer, with 99 million weights."""
    import train_gpt as example

    example.WIDTH, example.HEADS, example.DEPTH = 768, 12, 14
    return transformer(**options)


def deep(**options: Any) -> Work:
    """The transformer, with 10 million weights."""
    import train_gpt as example

    example.DEPTH = 13
    return transformer(**options)


def large(**_: Any) -> Work:
    """500 MB of weights."""
    model = nn.Sequential(*(nn.Linear(2795, 2795) for _ in range(16)))
    data, optimizer = torch.randn(64, 2795), torch.optim.SGD(model.parameters(), momentum=0.9)
    loss, score = lambda net, x: net(x).square().mean(), lambda: model(data[:2]).std().item()
    return Work(model, optimizer, data, loss, lambda progress: 1e-3, score)


def small(**_: Any) -> Work:
    """A step of about a millisecond."""
    x = torch.randn(200_000, 32, generator=torch.Generator().manual_seed(0))
    y = (x[:, :10] * x[:, 10:20]).argmax(1)
    layers = nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    model, held = nn.Sequential(*layers), 10_000
    return Work(
        model,
        torch.optim.AdamW(model.parameters(), fused=True),
        torch.utils.data.TensorDataset(x[held:], y[held:]),
        lambda net, batch: nn.functional.cross_entropy(net(batch[0]), batch[1]),
        lambda progress: 3e-3 * (1 - progress),
        lambda: (model(x[:held]).argmax(1) == y[:held]).float().mean().item(),
    )


def step(work: Work, net: nn.Module, batch: Any, progress: float, narrow: bool) -> torch.Tensor:
    work.optimizer.param_groups[0]["lr"] = work.rate(progress)
    work.optimizer.zero_grad()
    began = time.perf_counter()
    with torch.autocast("cpu", torch.bfloat16, narrow):
        loss = work.loss(net, batch)
    if work.slowness > 1:  # a step is three times its forward pass, and DDP waits in the rest
        time.sleep(3 * (work.slowness - 1) * (time.perf_counter() - began))
    loss.backward()
    if work.clip:
        nn.utils.clip_grad_norm_(work.model.parameters(), work.clip)
    work.optimizer.step()
    return loss


def elastic(work: Work, batch: int, narrow: bool, out: str, **options: Any) -> dict | None:
    validate = (lambda model: {"loss": work.score()}) if options.get("validate") else None
    arguments = work.model, work.optimizer, work.dataset, batch, 1, out
    overrides = {"train.seed": options["seed"], **options.get("overrides", {})}
    with hpcdl.torch.elastic(*arguments, validate=validate, overrides=overrides, quiet=True) as run:
        for each in run:
            run.log(loss=step(work, work.model, each, run.progress, narrow))
    return None if current_launch().rank else run.summary


def habits(work: Work, batch: int, narrow: bool, out: str, **_: Any) -> dict:
    """The share of the time that a loop with a scheduler and an average waits for its batches."""
    scheduler = torch.optim.lr_scheduler.LambdaLR(work.optimizer, lambda step: 1.0)
    average, inside, first = torch.optim.swa_utils.AveragedModel(work.model), 0.0, 0.0
    with hpcdl.torch.elastic(
        work.model,
        work.optimizer,
        iter(work.dataset),
        batch,
        out=out,
        steps=len(work.dataset) // batch,
        quiet=True,
    ) as run:
        for each in run:
            began = time.perf_counter()
            first = first if run.step else began
            run.log(loss=step(work, work.model, each, run.progress, narrow))
            scheduler.step()
            average.update_parameters(work.model)
            inside += (ended := time.perf_counter()) - began
    return {"outside": 1 - inside / (ended - first), "step_seconds": inside / run.steps}


def plain_steps(loader: DataLoader) -> Iterator[tuple[Any, float]]:
    return ((each, (index + 0.5) / len(loader)) for index, each in enumerate(loader))


def bare(work: Work, batch: int, narrow: bool, **_: Any) -> dict:
    for each, progress in plain_steps(DataLoader(work.dataset, batch, shuffle=True)):
        step(work, work.model, each, progress, narrow)
    return {}


def ddp(work: Work, batch: int, narrow: bool, **options: Any) -> dict | None:
    parallel = nn.parallel.DistributedDataParallel(
        work.model, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
    )
    if rank := options.get("powersgd"):
        state = PowerSGDState(None, matrix_approximation_rank=rank, start_powerSGD_iter=2)
        parallel.register_comm_hook(state, powerSGD_hook)
    elif options.get("compress"):
        parallel.register_comm_hook(None, fp16_compress_hook)
    sampler = DistributedSampler(work.dataset, seed=options["seed"])
    for each, progress in plain_steps(DataLoader(work.dataset, batch, sampler=sampler)):
        step(work, parallel, each, progress, narrow)
    distributed.barrier()
    return None if distributed.get_rank() else {}


def main(options: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(options["seed"])
    work = globals()[options.pop("work")](**options)
    if options["side"] == "ddp":
        rank, place = options["rank"], f"file://{options['out']}.rendezvous"
        distributed.init_process_group("gloo", place, rank=rank, world_size=2)
    is_last = options["rank"] == 1 if options["side"] == "ddp" else current_launch().rank == 2
    work = work._replace(slowness=options.get("slowness", 1) if is_last else 1)
    if options.get("pids"):
        Path(options["pids"], f"pid{current_launch().rank}").write_text(str(os.getpid()))
    began, side = time.perf_counter(), globals()[options["side"]]
    result = side(work, narrow=host_backend().has_bfloat16, **options)
    seconds = time.perf_counter() - began
    status = Path("/proc/self/status").read_text()
    facts = {"peak": int(status.partition("VmHWM:")[2].split()[0]) * 1024}
    if result is not None:
        with torch.no_grad():
            facts |= result | {"seconds": seconds, "score": work.score()}
    print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
