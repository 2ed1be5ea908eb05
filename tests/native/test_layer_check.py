"""`check_layer` passes right layers, and names what is wrong with the others."""

import runpy

import numpy as np
import pytest

import hpcdl
from hpcdl.native.layers.registry import LAYERS
from tests.support import ROOT

EXAMPLES = str(ROOT / "examples/my_layers.py")
NORMED = {"type": "connected", "size": 5, "batchnorm": True}


@pytest.fixture(autouse=True)
def own_registry():
    before = dict(LAYERS)
    yield
    LAYERS.clear()
    LAYERS.update(before)


@pytest.mark.parametrize("kind", ["samples", "recordings", "utterances"])
@pytest.mark.parametrize("name", ["sine", "residual"])
def test_the_manuals_layers_pass(name, kind):
    runpy.run_path(EXAMPLES)
    errors = hpcdl.check_layer(name, kind=kind)
    assert len(errors) > 1 and max(errors.values()) < 1e-4


@pytest.mark.parametrize(
    ("table", "shape", "kind"),
    [
        (NORMED | {"activation": "tanh"}, (3,), "samples"),
        ({"type": "conv2d", "filters": 3, "batchnorm": True}, (5, 4, 2), "samples"),
        ({"type": "conv1d", "filters": 3, "stride": 2}, (4,), "utterances"),
        ({"type": "maxpool", "size": 2}, (4, 4, 2), "samples"),
        ({"type": "lstm", "size": 3, "bidirectional": True}, (4,), "utterances"),
        ({"type": "dropout"}, (9,), "samples"),
        ({"type": "residual", "body": [NORMED]}, (3,), "recordings"),
    ],
)
def test_built_in_layers_pass(table, shape, kind):
    assert max(hpcdl.check_layer(table, shape, kind).values()) < 1e-4


@pytest.mark.parametrize("batchnorm", [False, True])
@pytest.mark.parametrize("activation", ["linear", "relu", "tanh"])
def test_the_manuals_residual_is_right_with_any_body(activation, batchnorm):
    last = NORMED | {"activation": activation, "batchnorm": batchnorm}

    class Block(runpy.run_path(EXAMPLES)["Residual"]):
        def __init__(self, options, slot):
            hpcdl.Chain.__init__(self, options, slot, [NORMED, last])

    assert max(hpcdl.check_layer(Block).values()) < 1e-4


class Gain(hpcdl.Layer):
    needs_numpy = True

    class Options(hpcdl.Settings, frozen=True):
        fault: str = ""

    def __init__(self, options, slot):
        super().__init__(options, slot)
        self.gain = self.add("gain", slot.input_shape, lambda random, shape: np.ones(shape))

    def forward(self, x, y, batch):
        y[...] = self.gain.value * x + (y if self.options.fault == "adds to y" else 0)
        if self.options.fault == "changes x":
            x *= 2

    def backward(self, x, y, dy, dx, batch):
        fault, gradient = self.options.fault, self.gain.gradient
        found = (dy * x).sum(axis=0) * (1.01 if fault == "a little off" else 1)
        gradient[...] = found + (gradient if fault == "accumulates" else 0)
        if dx is not None:
            dx[...] = dy if fault == "forgets its gain" else dy * self.gain.value


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("adds to y", "Gain.forward does not overwrite all of y"),
        ("changes x", "Gain.forward changes x"),
        ("accumulates", "Gain.backward does not overwrite gain"),
        ("a little off", "differs from finite differences.*: gain by"),
        ("forgets its gain", "differs from finite differences.*: dx by"),
    ],
)
def test_each_fault_is_named(fault, words):
    with pytest.raises(hpcdl.UserError, match=words):
        hpcdl.check_layer(Gain, fault=fault)


@pytest.mark.parametrize(
    ("fault", "exact", "count"),
    [("", True, 0), ("a little off", True, 1), ("a little off", False, 0)],
)
def test_a_run_checks_the_users_layers(data, tmp_path, monkeypatch, fault, exact, count):
    monkeypatch.setattr(Gain, "exact_gradients", exact)
    hpcdl.register_layer("gain")(Gain)
    config = {"layers": [{"type": "gain", "fault": fault}, {"type": "connected"}]}
    settings = {"train.epochs": 1, "train.device": "cpu"}
    result = hpcdl.train(config, data / "train", tmp_path / "run", overrides=settings, quiet=True)
    assert sum("finite differences" in each for each in result.get("warnings", [])) == count
