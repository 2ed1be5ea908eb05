"""A recipe's training step in PyTorch, in each of the ways that may be its fastest.

It has the same layers, a fused optimiser, channels-last images, and its batch on the device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.config import OptimizerSettings
from hpcdl.data.batchers import Batch
from hpcdl.native.stored import architecture_of
from hpcdl.torch import Muon

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def ways(device: str, has_bfloat16: bool) -> list[tuple[str, str]]:
    """Pairs of a precision and a mode. Without the hardware, autocast is many times slower."""
    if device == "cuda":
        return [("bfloat16" if has_bfloat16 else "float32", mode) for mode in ("eager", "graph")]
    precisions = ["float32", "bfloat16"] if has_bfloat16 else ["float32"]
    return [(precision, mode) for precision in precisions for mode in ("eager", "compiled")]


class Reshape(nn.Module):
    def __init__(self, function: Callable[[Any], torch.Tensor]) -> None:
        super().__init__()
        self.forward = function


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def peer_layers(layers: Sequence[Any], tables: Sequence[Any], lanes: int) -> list[nn.Module]:
    pairs = zip(layers, tables, strict=True)
    return [m for each, table in pairs for m in peer_modules(each, table["type"], lanes)]


def peer_optimizer(
    model: nn.Module, settings: OptimizerSettings, **more: Any
) -> torch.optim.Optimizer:
    """`more` is for Adam."""
    rate, decay = settings.lr, settings.weight_decay
    if settings.name == "muon":  # faster than PyTorch's own, which takes one matrix at a time
        return Muon(model, rate, settings.momentum, decay)
    if settings.name == "sgd":
        more = {"momentum": settings.momentum, "nesterov": settings.nesterov}
    return OPTIMIZERS[settings.name](
        model.parameters(), rate, weight_decay=decay, fused=True, **more
    )


def peer_modules(layer: Any, kind: str, lanes: int) -> list[nn.Module]:
    """Between layers a tensor is [row][channel][...], with rows step-major, as in hpcdl."""
    options, width = layer.options, layer.output_shape[-1]
    inputs, axes = math.prod(layer.input_shape), len(getattr(layer, "kernel", ()))
    if kind == "dropout":
        return [nn.Dropout(options.rate)]
    if kind == "maxpool":
        return [getattr(nn, f"MaxPool{axes}d")(options.size)]
    if kind == "avgpool":
        return [nn.AdaptiveAvgPool2d(1)]
    if kind == "residual":
        return [Residual(*peer_layers(layer.body.layers, options.body, lanes))]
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
        activation = nn.Tanh() if options.activation == "tanh" else nn.ReLU(inplace=True)
        modules += [getattr(nn, f"BatchNorm{axes or 1}d")(width), activation]
    if getattr(layer, "along_time", False):
        to_lanes = Reshape(lambda x: x.reshape(-1, lanes, inputs).permute(1, 2, 0))
        modules = [to_lanes, *modules, Reshape(lambda x: x.permute(2, 0, 1).flatten(0, 1))]
    return modules


def peer_steps(
    spec: ModelSpec,
    settings: OptimizerSettings,
    batch: Batch,
    lanes: int,
    device: str,
    tried: list[tuple[str, str]],
) -> Iterator[tuple[str, Callable[[], None]]]:
    for precision, mode in tried:
        # PyTorch's CTC loss copies its lengths from the host, which a graph cannot hold.
        if not (mode == "graph" and batch.texts):
            step = _step(spec, settings, batch, lanes, device, precision, mode)
            yield f"{precision} {mode}", _captured(step) if mode == "graph" else step


def _step(
    spec: ModelSpec,
    settings: OptimizerSettings,
    batch: Batch,
    lanes: int,
    device: str,
    precision: str,
    mode: str,
) -> Callable[[], None]:
    model = nn.Sequential(*peer_layers(architecture_of(spec).layers, spec.layers, lanes))
    model.to(device, memory_format=torch.channels_last)
    x = torch.tensor(batch.x.gathered(), device=device).movedim(-1, 1)
    y, classes = torch.tensor(batch.y, device=device), spec.schema.classes
    labels = [[1 + classes.index(each) for each in text] for text in batch.texts]
    labels, counts = torch.tensor(labels, device=device), list(map(len, labels))
    optimizer = peer_optimizer(model, settings, capturable=mode == "graph")
    optimizer.param_groups[0]["lr"] = 1e-5
    if mode == "compiled":
        model.compile()

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, precision == "bfloat16", cache_enabled=False):
            scores = model(x).float()
        if batch.texts:
            scores = scores.reshape(-1, lanes, scores.shape[1]).log_softmax(2)
            loss = functional.ctc_loss(scores, labels, [len(scores)] * lanes, counts)
        elif spec.schema.targets:
            loss = functional.mse_loss(scores, y)
        else:
            loss = functional.cross_entropy(scores, y)
        loss.backward()
        if settings.clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        optimizer.step()

    return step


def _captured(step: Callable[[], None]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step()
    graph.step = step  # its tensors must live as long as the graph
    return graph.replay
