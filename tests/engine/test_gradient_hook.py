"""A strategy's hook comes between the backward pass and the optimiser's step, in every loop."""

import numpy as np
import pytest
import torch

import hpcdl
import hpcdl.torch
from hpcdl.easgd.strategy import Member
from hpcdl.native.stored import load_model
from hpcdl.training.definitions import MODELS


def doubling(gradients):
    for each in gradients:
        each *= 2


def native(data, out, rate):
    return configured({"layers": [{"type": "connected"}]}, data, out, rate)


def registered(data, out, rate):
    return configured({"model": {"name": "linear"}}, data, out, rate)


def configured(model, data, out, rate):
    optimizer = {"name": "sgd", "lr": rate, "momentum": 0, "weight_decay": 0}
    train = {"epochs": 1, "device": "cpu", "precision": "float32"}
    hpcdl.train(model | {"optimizer": optimizer, "train": train}, data / "train", out, quiet=True)
    return load_model(out / "final.h5").state


def script(data, out, rate):
    torch.manual_seed(0)
    model, samples = torch.nn.Linear(3, 1), torch.utils.data.TensorDataset(torch.randn(40, 3))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with hpcdl.torch.elastic(model, optimizer, samples, batch_size=8, epochs=1, out=out) as run:
        for (x,) in run:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    return model.weight.detach().numpy()


@pytest.mark.parametrize("loop", [native, registered, script])
def test_doubled_gradients_act_as_a_doubled_rate(data, tmp_path, monkeypatch, loop):
    monkeypatch.setitem(MODELS, "linear", None)  # so that it is removed afterwards
    hpcdl.register_model("linear")(lambda schema: torch.nn.Linear(schema.shape[0], schema.outputs))
    expected = loop(data, tmp_path / "plain", 0.02)
    monkeypatch.setattr(Member, "gradient_hook", staticmethod(doubling))
    np.testing.assert_allclose(loop(data, tmp_path / "hooked", 0.01), expected, atol=1e-6)
