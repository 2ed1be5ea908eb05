"""Whole networks: against a PyTorch twin, and against finite differences."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn import functional

from hpcdl.backends.base import ACTIVATIONS
from hpcdl.backends.reference import ReferenceBackend
from hpcdl.config import OptimizerSettings, ScheduleSettings
from hpcdl.data.batcher import Batch
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.nn.architecture import Architecture
from hpcdl.nn.network import Network
from hpcdl.nn.schedule import rate_factor
from hpcdl.run.model import Design
from hpcdl.run.scorer import Scorer
from hpcdl.run.trainer import Trainer
from tests.support import assert_close, get, put
from tests.twin import twin_of

SHAPE = (3, 5)


def layers(activation="tanh", size=9):
    return (
        {"type": "batchnorm"},
        {"type": "connected", "size": size, "batchnorm": True, "activation": activation},
        {"type": "connected", "size": 7, "activation": activation},
        {"type": "batchnorm", "activation": activation},
        {"type": "connected"},
    )


def design(task="classify", **options):
    schema = Schema(SHAPE, task, classes=tuple("abcd"))
    targets = Scaling(np.zeros(4, np.float32), np.ones(4, np.float32))
    return Design(layers(**options), schema, Scaling.identity(), targets)


def batch(random, rows, task="classify"):
    y = random.integers(4, size=rows) if task == "classify" else random.normal(size=(rows, 4))
    return Batch(random.normal(size=(rows, *SHAPE)).astype(np.float32), y)


def started(ops, model, settings, rows, steps=10):
    trainer = Trainer(model, settings, ops, rows, steps)
    state = model.architecture().initial_state(seed=1)
    ops.copy(trainer.network.state, put(ops, state))
    return trainer, state


@pytest.mark.parametrize("task", ["classify", "regress"])
@pytest.mark.parametrize("clip_delta", [0.0, 0.05])
def test_ten_steps_match_a_pytorch_twin(ops, random, task, clip_delta):
    model, options = design(task), {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}
    settings = OptimizerSettings(clip_norm=1.0, clip_delta=clip_delta, **options)
    trainer, state = started(ops, model, settings, rows=16)
    twin = twin_of(model.architecture(), state)
    oracle = torch.optim.SGD(twin.parameters(), **options)

    def clamp_delta(module, inputs, output):
        limit = clip_delta / len(output)
        output.register_hook(lambda delta: delta.clamp(-limit, limit))

    hooks = [module.register_forward_hook(clamp_delta) for module in twin if clip_delta]
    loss_of = functional.cross_entropy if task == "classify" else functional.mse_loss
    expected = []
    for step, rows in enumerate([16, 16, 16, 5, 16, 5, 16, 5, 16, 16]):
        x, y = batch(random, rows, task)
        rate = oracle.param_groups[0]["lr"] = 0.1 / (1 + step)
        trainer.step(Batch(x, y), rate)
        oracle.zero_grad()
        loss = loss_of(twin(torch.tensor(x).double()), torch.tensor(y))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        oracle.step()
        expected.append(loss.item())

    assert_close(np.array([losses.mean() for losses in trainer.take_losses()]), expected)
    state = get(ops, trainer.network.state)
    for name in model.architecture().tensors:
        assert_close(model.architecture().view(state, name), twin.state_dict()[name], 1e-4)

    for hook in hooks:
        hook.remove()
    scorer, x = Scorer(model, ops), batch(random, 300).x
    ops.copy(scorer.network.state, trainer.network.state)
    assert_close(scorer.outputs(x), twin.eval()(torch.tensor(x).double()), 1e-4)


@pytest.mark.parametrize("loss", ["cross_entropy", "squared_error"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_match_finite_differences_in_float64(random, activation, loss):
    ops, architecture = ReferenceBackend(np.float64), Architecture(layers(activation), SHAPE, 4)
    network, losses = Network(architecture, ops, rows=6), np.zeros(6)
    network.state[...] = architecture.initial_state(0) + random.normal(size=network.state.size) / 10
    network.inputs[...], targets = batch(random, 6, "classify" if "entropy" in loss else "regress")

    def mean_loss(index=0, nudge=0.0):
        network.parameters[index] += nudge
        getattr(ops, loss)(network.forward(6, True), targets, losses, network.output_delta)
        network.parameters[index] -= nudge
        return losses.mean()

    indices = range(architecture.parameter_size)
    numerical = [(mean_loss(i, 1e-6) - mean_loss(i, -1e-6)) / 2e-6 for i in indices]
    mean_loss()
    network.backward(6)
    assert_close(network.gradients, numerical, 1e-7)


@pytest.mark.parametrize("ops", ["generic"], indirect=True)
def test_a_step_allocates_no_array(ops, random):
    settings = OptimizerSettings(name="adamw", clip_norm=1.0, clip_delta=1.0)
    trainer, _ = started(ops, design(size=4096), settings, rows=8192)
    data = batch(random, 8192)
    trainer.step(data, 0.01)
    tracemalloc.start()
    trainer.step(data, 0.01)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8192 * 4 * 4  # the smallest of the step's matrices


def test_schedules():
    def factors(*points, **settings):
        return [rate_factor(ScheduleSettings(**settings), point) for point in points]

    assert factors(0.05, 0.1, 0.99, kind="constant", warmup=0.1) == [0.5, 1, 1]
    assert factors(0, 0.49, 0.5, 0.8, kind="step", warmup=0.0) == pytest.approx([1, 1, 0.1, 0.01])
    assert factors(0.1, 0.2, 0.6, 1, kind="cosine", warmup=0.2) == pytest.approx([0.5, 1, 0.5, 0])
