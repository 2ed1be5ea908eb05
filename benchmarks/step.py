"""One training step of each recipe, in turn under hpcdl and under PyTorch, on one thread or GPU.

PyTorch gets the same layers with a fused optimiser, channels-last images, and its batch already
on the device. hpcdl's time includes taking the batch from the host.
"""

import math
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import click
import numpy as np
import torch
from common import processor, spread
from threadpoolctl import threadpool_limits
from torch import nn
from torch.nn import functional

from hpcdl.backends import open_backend
from hpcdl.config import OptimizerSettings, load_config
from hpcdl.data.batchers import Batch
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.nn.layers.base import Capacity
from hpcdl.nn.network import Network
from hpcdl.recipes import recipe_path
from hpcdl.run.model import Design
from hpcdl.run.trainer import Trainer

CLASSES, TEXT, FRAMES = tuple("abcdefghij"), "abcdefghij" * 2, 272
SMALL = {"layers.0.size": 256, "layers.1.size": 256, "batch.size": 32}  # of mlp
SCHEMAS = {
    "small": Schema((32,), "classify", CLASSES),
    "mlp": Schema((784,), "classify", CLASSES),
    "cnn": Schema((32, 32, 3), "classify", CLASSES),
    "cifar": Schema((32, 32, 3), "classify", CLASSES),
    "sleep-features": Schema((72,), "classify", CLASSES[:5], kind="recordings"),
    "sleep": Schema((3000, 1), "classify", CLASSES[:5], kind="recordings"),
    "speech": Schema((40,), "transcribe", CLASSES, kind="utterances"),
}
ROUNDS, SECONDS_PER_ROUND = 7, 0.4


class Reshape(nn.Module):
    def __init__(self, function: Callable[[Any], torch.Tensor]) -> None:
        super().__init__()
        self.forward = function


def peer_modules(layer: Any, kind: str, lanes: int) -> list[nn.Module]:
    """Between layers a tensor is [row][channel][...], with rows step-major, as in hpcdl."""
    options, width = layer.options, layer.output_shape[-1]
    inputs, axes = math.prod(layer.input_shape), len(getattr(layer, "kernel", ()))
    if kind == "dropout":
        return [nn.Dropout(options.rate)]
    if kind == "maxpool":
        return [getattr(nn, f"MaxPool{axes}d")(options.size)]
    if kind == "lstm":
        lstm = nn.LSTM(inputs, options.size, bidirectional=options.bidirectional)
        as_steps = Reshape(lambda x: x.reshape(-1, lanes, inputs))
        return [as_steps, lstm, Reshape(lambda result: result[0].flatten(0, 1))]
    if kind == "connected":
        modules = [nn.Flatten(), nn.Linear(inputs, width, bias=not options.batchnorm)]
    else:
        sizes = layer.channels, width, options.size, options.stride
        modules = [getattr(nn, f"Conv{axes}d")(*sizes, (options.size - 1) // 2, bias=False)]
        if options.size % 2 == 0 and options.stride == 1:
            modules.insert(0, nn.ZeroPad1d((0, 1)))
    if options.batchnorm:
        modules += [getattr(nn, f"BatchNorm{axes or 1}d")(width), nn.ReLU(inplace=True)]
    if getattr(layer, "along_time", False):
        to_lanes = Reshape(lambda x: x.reshape(-1, lanes, inputs).permute(1, 2, 0))
        modules = [to_lanes, *modules, Reshape(lambda x: x.permute(2, 0, 1).flatten(0, 1))]
    return modules


def peer_step(
    design: Design, settings: OptimizerSettings, batch: Batch, lanes: int, device: str
) -> Callable[[], None]:
    layers = zip(design.architecture().layers, design.layers, strict=True)
    model = nn.Sequential(
        *(m for each, table in layers for m in peer_modules(each, table["type"], lanes))
    )
    model.to(device, memory_format=torch.channels_last)
    x, y = torch.tensor(batch.x, device=device).movedim(-1, 1), torch.tensor(batch.y, device=device)
    labels = torch.tensor([[1 + CLASSES.index(each) for each in TEXT]] * lanes, device=device)
    options = {"momentum": settings.momentum} if settings.name == "sgd" else {}
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[
        settings.name
    ]
    optimizer = kind(
        model.parameters(), 1e-5, weight_decay=settings.weight_decay, fused=True, **options
    )

    def step() -> None:
        optimizer.zero_grad()
        scores = model(x)
        if batch.texts:
            scores = scores.reshape(-1, lanes, scores.shape[1]).log_softmax(2)
            loss = functional.ctc_loss(scores, labels, [len(scores)] * lanes, [len(TEXT)] * lanes)
        else:
            loss = functional.cross_entropy(scores, y)
        loss.backward()
        if settings.clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        optimizer.step()

    return step


def products_alone(network: Network) -> Callable[[], None]:
    """The floor: a step's matrix products, and nothing else."""
    ops, batch = network.ops, network.input_pass(network.capacity.rows, training=True)
    with mock.patch.object(ops, "matmul", wraps=ops.matmul) as spy:
        network.forward(batch)
        network.backward(batch)

    def products() -> None:
        for arguments, options in spy.call_args_list:
            ops.matmul(*arguments, **options)

    return products


def milliseconds(step: Callable[[], None], finish: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    finish()
    return 1000 * (time.perf_counter() - start) / count


def compare(recipe: str, ops: Any) -> str:
    is_small, schema, random = recipe == "small", SCHEMAS[recipe], np.random.default_rng(0)
    config = load_config(recipe_path("mlp" if is_small else recipe), SMALL if is_small else {})
    steps = {"samples": 1, "recordings": config.batch.length, "utterances": FRAMES}[schema.kind]
    lanes, scaling = config.batch.size, Scaling.identity()
    design = Design(config.layers, schema, scaling, scaling, longest_text=len(TEXT))
    batch = Batch(
        random.normal(size=(lanes * steps, *schema.shape)).astype(np.float32),
        random.integers(5, size=lanes * steps),
        None if schema.kind == "samples" else np.full(lanes, steps),
        texts=[TEXT] * lanes * (schema.kind == "utterances"),
    )
    trainer = Trainer(design, config.optimizer, ops, Capacity(lanes, steps), most_steps=1000)
    ops.mirror(trainer.network.state).write(design.architecture().initial_state(0))
    finish = torch.cuda.synchronize if ops.device == "cuda" else lambda: None
    sides = [
        (lambda: trainer.step(batch, 1e-5), trainer.take_losses),
        (peer_step(design, config.optimizer, batch, lanes, ops.device), finish),
    ]
    if recipe in ("small", "mlp") and ops.device == "cpu":
        sides.append((products_alone(trainer.network), finish))
    slowest = max([milliseconds(*side, 2) for side in sides * 2][len(sides) :])
    count = min(math.ceil(1000 * SECONDS_PER_ROUND / slowest), 1000)
    ours, theirs, *floor = np.transpose(
        [[milliseconds(*side, count) for side in sides] for _ in range(ROUNDS)]
    )
    return (
        f"{recipe:15} hpcdl {np.median(ours):7.2f} ms  PyTorch {np.median(theirs):7.2f} ms  "
        f"ratio {spread(theirs / ours, '.2f')}"
    ) + "".join(f"  products alone {np.median(each):.2f} ms" for each in floor)


@click.command(help=__doc__)
@click.argument("recipes", nargs=-1, type=click.Choice(list(SCHEMAS)))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--tf32", is_flag=True, help="For both sides.")
def main(recipes: tuple[str, ...], device: Any, tf32: bool) -> None:
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = True
    ops = open_backend(device)
    if tf32:
        ops.allow_tf32()
    print(f"{processor()}; {ops.description}; median (range) of {ROUNDS}")
    with threadpool_limits(1):
        for recipe in recipes or SCHEMAS:
            print(compare(recipe, ops), flush=True)


if __name__ == "__main__":
    main()
