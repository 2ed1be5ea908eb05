"""Training in bfloat16: its ops, whole networks, users' layers and runs."""

import json
import re
import runpy
import shutil
from textwrap import dedent

import numpy as np
import pytest
import torch
from torch.nn import functional

from hpcdl.config import OptimizerSettings, load_config
from hpcdl.errors import UserError
from hpcdl.native.backends import choose_precision, host_backend
from hpcdl.native.backends.base import BFLOAT16, Window
from hpcdl.native.backends.cpu import CpuBackend
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.native.layers import registry
from hpcdl.native.stored import architecture_of, load_model
from hpcdl.recipes import recipe_path, recipes
from tests.bfloat16 import PRETEND
from tests.checkpoint.test_resume import at_commit, finished, interrupted
from tests.native.test_network import each_model, layer, model_spec, random_batch, started
from tests.support import (
    ROOT,
    assert_close,
    get,
    hpcdl,
    put,
    refusal,
    succeeded,
    summary,
    train,
    unset,
)
from tests.twin import Twin

WITHOUT = "import hpcdl.native.backends; hpcdl.native.backends.bfloat16_build = lambda: None\n"


def halves(ops, values):
    array = ops.zeros(np.shape(values), BFLOAT16)
    ops.copy(array, put(ops, np.asarray(values)))
    return array


def exact(random, *shape):
    """Values that bfloat16 holds."""
    return torch.tensor(random.normal(size=shape)).bfloat16().double()


def assert_rounded_once(actual, expected):
    """Half of a last place, beside the error of float32's sums."""
    expected = expected.detach().numpy()
    np.testing.assert_allclose(actual, expected, 2**-8, 2e-6 * abs(expected).max(), equal_nan=False)


def test_a_copy_rounds_as_pytorch_does(ops16, random):
    x = np.array([0x3F808000, 0x3F818000, 0x7F7FFFFF, *random.integers(2**32, size=999)], np.uint32)
    back = unset(ops16, len(x))
    ops16.copy(back, halves(ops16, x.view(np.float32)))
    np.testing.assert_array_equal(
        get(ops16, back), torch.tensor(x.view(np.float32)).bfloat16().float()
    )


@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (33, 2, 7), (5, 33, 257), (19, 531, 17)])
def test_a_product_sums_in_float32(ops16, random, m, k, n, transposed):
    a, b = exact(random, m, k), exact(random, k, n)
    stored = [halves(ops16, x.T if flip else x) for x, flip in zip((a, b), transposed, strict=True)]
    rounded, whole = halves(ops16, np.full((m, n), np.nan)), unset(ops16, m, n)
    for out in rounded, whole:
        ops16.matmul(*stored, out, *transposed)
    assert_rounded_once(get(ops16, rounded), a @ b)
    assert_close(get(ops16, whole), a @ b)


@pytest.mark.parametrize(
    ("shape", "filters", "stride"),
    [((2, 7, 9, 3), 5, 1), ((2, 5, 5, 17), 33, 2), ((1, 23, 23, 16), 2, 1)],
)
def test_a_convolution_sums_in_float32(ops16, random, shape, filters, stride):
    x = exact(random, *shape).requires_grad_()
    weight = exact(random, filters, 3, 3, shape[-1]).requires_grad_()
    expected = functional.conv2d(x.movedim(-1, 1), weight.movedim(-1, 1), None, stride, 1)
    expected = expected.movedim(1, -1)
    expected.backward(upstream := exact(random, *expected.shape))

    window = Window(*shape, 3, 3, stride, stride, 1, 1, *expected.shape[1:3])
    arrays = halves(ops16, x.detach()), halves(ops16, weight.detach().flatten(1))
    y, dx = (halves(ops16, np.full(each, np.nan)) for each in ((window.windows, filters), shape))
    dy, gradient = halves(ops16, upstream.reshape(y.shape)), unset(ops16, *arrays[1].shape)
    ops16.conv_forward(*arrays, y, window, ops16.conv_workspace(window))
    ops16.conv_backward(*arrays, dy, gradient, dx, window, ops16.conv_workspace(window))
    assert_rounded_once(get(ops16, y).reshape(expected.shape), expected)
    assert_rounded_once(get(ops16, dx), x.grad)
    assert_rounded_once(get(ops16, gradient).reshape(weight.shape), weight.grad)


def test_winograds_convolution_computes_in_float32_and_rounds_once(c_kernels, random):
    ops, window = c_kernels, Window(8, 8, 8, 32, 5, 5, 1, 1, 2, 2, 8, 8)
    shapes = (8, 8, 8, 32), (48, 25 * 32), (512, 48)
    values, results = [exact(random, *shape).numpy() for shape in shapes], []
    for stored in halves, put:
        x, weight, dy = (stored(ops, each) for each in values)
        y, dx = (stored(ops, np.full(each.shape, np.nan)) for each in (dy, x))
        gradient = unset(ops, *weight.shape)
        ops.conv_forward(x, weight, y, window, None)
        ops.conv_backward(x, weight, dy, gradient, dx, window, None)
        results.append([get(ops, each) for each in (gradient, y, dx)])
    (gradient, *rounded), (whole_gradient, *whole) = results
    np.testing.assert_array_equal(gradient, whole_gradient)
    for ours, expected in zip(rounded, whole, strict=True):
        np.testing.assert_array_equal(ours, torch.tensor(expected).bfloat16().float())


def one_step(ops, model, precision, settings=None):
    trainer, state = started(ops, model, settings or OptimizerSettings(), None, precision)
    batch = random_batch(np.random.default_rng(1), model)._replace(reset=None)
    trainer.step(batch, 0.1)
    return trainer.take_losses()[0], trainer.network, state, batch


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@each_model
def test_a_step_is_near_pytorchs_and_far_nearer_numpys(ops16, model):
    loss, network, state, batch = one_step(ops16, model, "bfloat16")
    architecture = architecture_of(model)
    twin, true = Twin(architecture, state), np.zeros(architecture.layout.parameter_size)
    expected = twin.loss(batch, model.schema, model.class_weights)
    expected.backward()
    for name, parameter in twin.named_parameters():
        architecture.layout.view(true, name)[...] = parameter.grad
    gradients = get(ops16, network.gradients)
    assert loss == pytest.approx(expected.item(), rel=0.01)
    assert 1e-3 < distance(gradients, true) < 0.1
    # cuDNN also rounds a weight's gradient.
    reference = one_step(ReferenceBackend(), model, "bfloat16")[1].gradients
    assert distance(gradients, reference) < (3e-3 if ops16.device == "cuda" else 1e-4)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_the_optimiser_keeps_the_rounded_weights_up_to_date(ops16, name):
    model = model_spec([layer("connected")], (37,))
    _, network, state, _ = one_step(ops16, model, "bfloat16", OptimizerSettings(name=name))
    parameters = torch.tensor(get(ops16, network.parameters))
    assert parameters.dtype == torch.float32 and (parameters.numpy() != state).any()
    np.testing.assert_array_equal(get(ops16, network.rounded), parameters.bfloat16().float())


def test_layers_written_for_float32_keep_working(ops16, monkeypatch):
    monkeypatch.setattr(registry, "LAYERS", dict(registry.LAYERS))
    runpy.run_path(str(ROOT / "examples/my_layers.py"))
    own = ["residual", *["sine"] * (ops16.device == "cpu")]
    layers = [layer("connected", size=8), *map(layer, own), layer("connected")]
    model = model_spec(layers, (5,), kind="recordings")
    rounded, true = (one_step(ops16, model, each)[1] for each in ("bfloat16", "float32"))
    assert 1e-4 < distance(get(ops16, rounded.gradients), get(ops16, true.gradients)) < 0.05


def test_a_users_layer_may_ask_for_bfloat16(monkeypatch):
    seen = []

    class Copying(registry.Layer):
        takes_bfloat16 = True

        def forward(self, x, y, batch):
            seen.append(x.dtype)
            self.ops.copy(y, x)

        def backward(self, x, y, dy, dx, batch):
            pass

    monkeypatch.setitem(registry.LAYERS, "copying", Copying)
    one_step(
        ReferenceBackend(), model_spec([layer("copying"), layer("connected")], (5,)), "bfloat16"
    )
    assert seen == [BFLOAT16]


def test_auto_follows_the_hardware(avx512):
    has_it = torch.cpu._is_avx512_bf16_supported()
    assert choose_precision("auto", host_backend()) == ("bfloat16" if has_it else "float32")
    assert choose_precision("auto", CpuBackend("avx512", "bfloat16_widened")) == "bfloat16"
    assert choose_precision("auto", ReferenceBackend()) == "float32"
    with pytest.raises(UserError, match="avx512_bf16"):
        choose_precision("bfloat16", CpuBackend("avx512"))
    assert {load_config(recipe_path(name), {}).train.precision for name in recipes()} == {"auto"}


@pytest.mark.mpi
@pytest.mark.any_mpi
def test_bfloat16_is_refused_once_if_one_rank_lacks_it(avx512, data, tmp_path):
    before = f"{PRETEND}if rank == 2: {WITHOUT}"
    result = train(data, tmp_path / "run", "train.precision=bfloat16", ranks=3, before=before)
    assert 'train.precision is "bfloat16", which this cpu' in refusal(result)
    assert not (tmp_path / "run").exists()
    succeeded(train(data, tmp_path / "run", "train.precision=auto", ranks=3, before=before))
    assert summary(tmp_path / "run")["precision"] == "mixed"


@pytest.mark.mpi
@pytest.mark.any_mpi
def test_a_run_changes_precision_on_resume_and_reports_it(avx512, data, tmp_path):
    options = {"resume": True, "splits": ["test"], "ranks": 3}
    result = train(data, tmp_path, before=PRETEND + dedent(at_commit(9)), **options)
    assert interrupted(result, tmp_path)["precision"] == "float32"
    printed = finished(
        train(data, tmp_path, "train.precision=auto", before=PRETEND, **options), tmp_path
    )
    result = summary(tmp_path)
    assert result["precision"] == "bfloat16" and result["test"]["accuracy"] > 0.9
    assert re.search(r"epoch 3.0/3 .* GFLOP/s bfloat16", printed)
    flops = 2 * (2 * 7 * 17 + 3 * 17 * 3)
    assert result["flops_per_second"] == pytest.approx(flops * result["samples_per_second"])
    state = load_model(tmp_path / "final.h5").state
    assert state.dtype == np.float32 and (state.view(np.uint32) & 0xFFFF).any()


def test_one_process_resumes_bit_for_bit(avx512, data, tmp_path):
    setting, stopping = "train.precision=bfloat16", PRETEND + dedent(at_commit(9))
    succeeded(train(data, tmp_path / "whole", setting, before=PRETEND))
    interrupted(train(data, tmp_path / "parts", setting, before=stopping), tmp_path / "parts")
    succeeded(train(data, tmp_path / "parts", setting, before=PRETEND, resume=True))
    assert np.array_equal(
        *(load_model(tmp_path / n / "final.h5").state for n in ("whole", "parts"))
    )


def test_a_stored_run_resumes_in_bfloat16(avx512, tmp_path):
    stored = ROOT / "tests/fixtures/v1"
    run, images = shutil.copytree(stored / "stopped-run", tmp_path / "run"), stored / "images"
    arguments = shutil.copy(run / "config.toml", tmp_path), "--data", images, "--valid", images
    options = "--out", run, "--resume", "--set=train.precision=auto"
    assert "Resuming from" in succeeded(hpcdl("train", *arguments, *options, before=PRETEND))
    expected = json.loads((stored / "resumed.json").read_text())["loss"]
    assert summary(run)["precision"] == "bfloat16"
    assert summary(run)["valid"]["loss"] == pytest.approx(expected, rel=0.02)
