"""Muon on every back end and for modules, against torch.optim.Muon and against the SVD."""

import math
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

from hpcdl.config import OptimizerSettings, load_config
from hpcdl.native.architecture import Architecture
from hpcdl.native.backends.base import BFLOAT16
from hpcdl.native.optimizer import Optimizer
from hpcdl.recipes import recipe_path
from hpcdl.state import StateLayout
from hpcdl.torch import Muon
from tests.support import assert_close, get, put, unset

HIDDEN = {"a": (5, 33), "b": (33, 5), "c": (5, 33), "filters": (9, 2, 2, 3), "square": (17, 17)}
SHAPES = {"bias": (3,), **HIDDEN, "output": (4, 17)}
SETTINGS = OptimizerSettings(name="muon", momentum=0.8, weight_decay=0.1, clip_norm=20.0)
RATES = 0.1, 0.3, 0.02


def by_pytorch(start, gradients, hidden, settings, in_bfloat16=False):
    """The change of each tensor. PyTorch's Muon takes only matrices, and rounds to bfloat16."""
    tensors = {
        name: torch.tensor(each.reshape(len(each), -1), requires_grad=True)
        for name, each in start.items()
    }
    options = {"weight_decay": settings.weight_decay}
    oracles = [
        torch.optim.Muon(
            [tensors[name] for name in hidden],
            momentum=settings.momentum,
            adjust_lr_fn="match_rms_adamw",
            **options,
        ),
        torch.optim.AdamW([v for k, v in tensors.items() if k not in hidden], **options),
    ]
    with (
        nullcontext()
        if in_bfloat16
        else patch.object(torch.Tensor, "bfloat16", lambda x: x.clone())
    ):
        for rate, step in zip(RATES, gradients, strict=True):
            for name, tensor in tensors.items():
                tensor.grad = torch.tensor(step[name]).reshape(tensor.shape)
            nn.utils.clip_grad_norm_(tensors.values(), settings.clip_norm or np.inf)
            for oracle in oracles:
                oracle.param_groups[0]["lr"] = rate
                oracle.step()
    return {k: tensors[k].detach().numpy().reshape(v.shape) - v for k, v in start.items()}


def by_hpcdl(ops, start, gradients, hidden, settings, in_bfloat16=False):
    layout = StateLayout.of({name: each.shape for name, each in start.items()}, {})

    def flat(tensors):
        state = np.zeros(layout.size, np.float32)
        for name, values in tensors.items():
            layout.assign(state, name, values)
        return put(ops, state)

    parameters, gradient = flat(start), unset(ops, layout.size)
    rounded = ops.zeros((layout.size,), BFLOAT16) if in_bfloat16 else None
    matrices = [layout.tensors[name] for name in hidden]
    optimizer = Optimizer(settings, ops, parameters, gradient, rounded, matrices)
    for rate, step in zip(RATES, gradients, strict=False):
        ops.copy(gradient, flat(step))
        ops.copy(optimizer.scalars, put(ops, optimizer.next_scalars(rate)))
        optimizer.step()
    if in_bfloat16:
        assert_close(get(ops, rounded), get(ops, parameters), 2**-8)
    return {name: layout.view(get(ops, parameters), name) - each for name, each in start.items()}


def drawn(random, shapes):
    start, *gradients = ({k: random.normal(size=v) for k, v in shapes.items()} for _ in range(4))
    return start, gradients


def test_muon_matches_pytorch(ops, random):
    arguments = *drawn(random, SHAPES), HIDDEN, SETTINGS
    ours = by_hpcdl(ops, *arguments)
    for name, expected in by_pytorch(*arguments).items():
        assert_close(ours[name], expected, 2e-4)


def test_muon_in_bfloat16_is_as_exact_as_pytorchs(ops16, random):
    arguments = *drawn(random, SHAPES), HIDDEN, SETTINGS
    exact, theirs = by_pytorch(*arguments), by_pytorch(*arguments, in_bfloat16=True)
    ours = by_hpcdl(ops16, *arguments, in_bfloat16=True)
    for name in HIDDEN:
        errors = [np.linalg.norm(each[name] - exact[name]) for each in (ours, theirs)]
        assert 0 < errors[0] < 2 * errors[1]


@pytest.mark.parametrize("ops", ["generic", "avx2", "avx512"], indirect=True)
@pytest.mark.parametrize("shape", [(600, 650), (300, 131)])
def test_a_step_keeps_the_gradients_singular_vectors_and_evens_their_values(ops, random, shape):
    left, right = (np.linalg.qr(random.normal(size=(side, min(shape))))[0] for side in shape)
    gradient = left * random.uniform(0.2, 1, min(shape)) @ right.T
    settings = OptimizerSettings(name="muon")
    step = by_hpcdl(ops, {"w": np.zeros(shape)}, [{"w": gradient}], ["w"], settings)["w"]
    values = left.T @ step @ right / (-RATES[0] * 0.2 * math.sqrt(max(shape)))
    assert_close(values, np.diag(values.diagonal()), 1e-3)
    assert 0.65 < values.diagonal().min() < values.diagonal().max() < 1.25


def test_a_gradient_of_zero_moves_nothing_and_nan_shows(ops):
    start, settings = {"w": np.ones((3, 4))}, OptimizerSettings(name="muon")
    assert not by_hpcdl(ops, start, [{"w": np.zeros((3, 4))}], ["w"], settings)["w"].any()
    bad = {"w": np.where(np.eye(3, 4), np.nan, 1)}
    assert np.isnan(by_hpcdl(ops, start, [bad], ["w"], settings)["w"]).all()


@pytest.mark.parametrize(
    ("recipe", "shape", "kind", "count"),
    [
        ("mlp-muon", (9,), "samples", 2),
        ("resnet", (8, 8, 3), "samples", 8),
        ("speech", (9,), "utterances", 6),
    ],
)
def test_muon_takes_all_matrices_but_the_output_layers(recipe, shape, kind, count):
    architecture = Architecture(load_config(recipe_path(recipe), {}).layers, shape, 7, kind)
    shapes = [shape for _, shape in architecture.hidden_matrices()]
    assert len(shapes) == count
    assert all(shape[0] != 7 for shape in shapes)


def module(is_tied):
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(4, 17),
            "conv": nn.Conv2d(3, 9, 2).to(memory_format=torch.channels_last),
            "norm": nn.LayerNorm((3, 3)),
            "a": nn.Linear(33, 5),
            "b": nn.Linear(5, 33),
            "c": nn.Linear(33, 5),
            "output": nn.Linear(17, 4),
        }
    )
    if is_tied:
        model.output.weight = model.embed.weight
    return model


@pytest.mark.parametrize("is_tied", [False, True])
def test_muon_for_a_module_matches_pytorch_across_a_reload(random, is_tied):
    model, hidden = module(is_tied), [f"{name}.weight" for name in ("conv", "a", "b", "c")]
    named = dict(model.named_parameters())
    start = {name: each.detach().double().numpy() for name, each in named.items()}
    gradients, saved = drawn(random, {k: v.shape for k, v in start.items()})[1], None
    for rate, step in zip(RATES, gradients, strict=True):
        optimizer = Muon(model, momentum=0.8, weight_decay=0.1, dtype=torch.float32)
        optimizer.load_state_dict(saved or optimizer.state_dict())
        optimizer.param_groups[0]["lr"] = rate
        for name, each in named.items():
            each.grad = torch.empty_like(each).copy_(torch.tensor(step[name]))
        nn.utils.clip_grad_norm_(model.parameters(), SETTINGS.clip_norm)
        optimizer.step()
        saved = optimizer.state_dict()
    for name, expected in by_pytorch(start, gradients, hidden, SETTINGS).items():
        assert_close(named[name].detach().numpy() - start[name], expected, 2e-4)
