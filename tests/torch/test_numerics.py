"""Precision, determinism and frozen weights, which differ between a CPU and a GPU."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import TensorDataset

import hpcdl
from hpcdl.native.stored import load_model
from hpcdl.torch.numerics import float32_products, recurrent_layers_outside_autocast
from hpcdl.torch.tensors import checksum
from hpcdl.training.definitions import MODELS
from tests.support import ROOT, assert_close, blobs, python, succeeded, write_dataset
from tests.torch.models import fit, small
from tests.torch.test_registered import train


def test_a_checksum_is_the_same_on_any_device_and_sees_one_bit(device):
    """Past 20 million values, float32 sums drift apart by more than a thousandth."""
    values = torch.rand(600, 4, 100, 100, generator=torch.Generator().manual_seed(0))
    expected = checksum(values)
    moved = values.to(device, memory_format=torch.channels_last)
    assert checksum(moved) == expected
    assert checksum(moved.flip(0)) != expected
    moved[599, 3, 99, 98].view(torch.int32).add_(1)
    assert checksum(moved) != expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool, torch.complex64])
def test_a_checksum_takes_any_type(device, dtype):
    values = torch.eye(3).to(dtype)
    assert checksum(values.to(device)) == checksum(values) != checksum(values.flip(0))
    assert checksum(values[0, 0]) != checksum(values[:0])


def with_frozen_layer(change=lambda weight: weight):
    model = nn.Sequential(nn.Linear(8, 8, bias=False).requires_grad_(False), nn.Linear(8, 3))
    model[0].weight.data = change(torch.eye(8) + torch.arange(8) / 64)
    return model, torch.optim.SGD(model.parameters(), 0.1)


EXACT_POINTS = TensorDataset(torch.eye(8).repeat(5, 1), torch.arange(40) % 8 % 3, torch.arange(40))


@pytest.mark.parametrize(
    ("version", "change"),
    [
        ("v4", lambda weight: weight * 1.01),
        ("v5", lambda weight: weight.flip(0)),  # which no sum or norm can see
        ("v5", lambda weight: weight.nextafter(weight + torch.eye(8))),
    ],
)
def test_a_stored_script_resumes_only_with_its_frozen_weights(tmp_path, version, change):
    """Never change these samples."""
    run = shutil.copytree(ROOT / "tests/fixtures" / version / "stopped-script", tmp_path / "run")
    with pytest.raises(hpcdl.UserError, match=r"frozen 0\.weight has other values"):
        fit(*with_frozen_layer(change), run, EXACT_POINTS)
    resumed, seen = fit(*with_frozen_layer(), run, EXACT_POINTS)
    assert (resumed.summary["samples"], len(seen)) == (120, 40)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_keep_small_gradients_under_autocast(device, kind):
    torch.manual_seed(0)
    layer, x = kind(4, 8).to(device), torch.randn(5, 2, 4, device=device).bfloat16()

    def gradient(x):
        with torch.autocast(device.type, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
            _, state = layer(x)
            outputs, _ = layer(input=pack_sequence(x.unbind(1)), hx=state)
        return torch.autograd.grad(1e-9 * outputs.data.sum(), layer.weight_hh_l0)[0]

    with float32_products():
        expected = gradient(x.float())
        with recurrent_layers_outside_autocast(layer):
            actual = gradient(x)
    assert_close(1e9 * actual.cpu().numpy(), 1e9 * expected.cpu())
    assert layer.forward == kind.forward.__get__(layer)


class Watched(nn.Linear):
    """Notes what it is run under."""

    def __init__(self, schema, seen):
        super().__init__(schema.shape[0], schema.outputs)
        self.seen = seen

    def forward(self, x):
        y, backends = super().forward(x), torch.backends
        tf32 = backends.cudnn.allow_tf32 or backends.cuda.matmul.allow_tf32
        self.seen.append((y.dtype, tf32, torch.are_deterministic_algorithms_enabled()))
        return y


def test_a_module_is_scored_in_float32_whatever_the_caller_has_set(
    data, tmp_path, device, monkeypatch
):
    seen = []
    monkeypatch.setitem(MODELS, "watched", None)
    hpcdl.register_model("watched")(lambda schema: Watched(schema, seen))
    settings = {"train.device": device.type, "train.tf32": True, "train.precision": "bfloat16"}
    train("watched", data / "test", tmp_path, settings, test=data / "test")
    assert seen[-1] == (torch.float32, False, False)
    model = hpcdl.load(tmp_path, device=device.type)
    model.predict(blobs(3)[0])
    seen.clear()
    with float32_products(tf32=True), torch.autocast(device.type, torch.bfloat16):
        model.predict(blobs(3)[0])
        model.evaluate(data / "test")
        assert torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32
    assert set(seen) == {(torch.float32, False, False)}


def test_precision_is_put_back_in_whichever_way_it_was_set():
    code = """
        import torch
        from hpcdl.torch.numerics import float32_products
        backends = torch.backends
        ops = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
        def check():
            before = [op.fp32_precision for op in ops]
            with float32_products():
                assert {op.fp32_precision for op in ops} == {"ieee"}
                assert not backends.cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32
            assert [op.fp32_precision for op in ops] == before
        check()
        assert backends.cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32
        torch.set_float32_matmul_precision("medium")
        check()
        assert torch.get_float32_matmul_precision() == "medium"
        backends.cuda.matmul.fp32_precision = backends.cudnn.conv.fp32_precision = "ieee"
        check()
        backends.fp32_precision = "tf32"
        check()
    """
    succeeded(python(code))


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_repeatable_script_has_deterministic_algorithms_for_its_run(
    tmp_path, device, monkeypatch, repeatable
):
    def switches():
        return torch.are_deterministic_algorithms_enabled(), not torch.backends.cudnn.benchmark

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    seen, overrides = set(), {"train.repeatable": repeatable}
    fit(*small(on=device), tmp_path, before=lambda _: seen.add(switches()), overrides=overrides)
    assert (seen, switches()) == ({(repeatable, repeatable)}, (False, False))


@pytest.mark.parametrize("name", ["cnn", "strided"])
def test_a_repeatable_module_gives_the_same_bits(tmp_path, random, device, name):
    if name == "cnn":
        write_dataset(tmp_path / "data", random.normal(size=(99, 9, 9, 3)), np.arange(99) % 3)
    else:  # PyTorch's CTC loss has no deterministic form on a GPU
        with hpcdl.ShardWriter(tmp_path / "data") as writer:
            for length in range(20, 50):
                writer.append_utterance(random.normal(size=(length, 3)), "abba")
    settings = {"train.device": device.type, "train.repeatable": True}
    for run in "ab":
        train(name, tmp_path / "data", tmp_path / run, settings)
    assert np.array_equal(*(load_model(tmp_path / run / "final.h5").state for run in "ab"))
