"""Every op, on every back end, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from hpcdl.config import OptimizerSettings
from hpcdl.native.backends.base import ACTIVATIONS, BFLOAT16, NormArrays
from hpcdl.native.optimizer import Optimizer
from tests import twin
from tests.support import assert_close, get, put, unset

SHAPES = [(1, 1), (2, 33), (33, 257), (257, 1), (3, 600)]


def normal(random, *shape):
    """Values that float32 holds exactly, so that both sides start from the same numbers."""
    return random.normal(size=shape).astype(np.float32).astype(np.float64)


def leaf(values):
    return torch.tensor(values, requires_grad=True)


def norm_arrays(ops, scale, shift, mean, variance):
    given = (put(ops, each) for each in (scale, shift, mean, variance))
    return NormArrays(*given, *(unset(ops, len(scale)) for _ in range(4)))


@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (33, 1, 7), (1, 33, 257), (5, 257, 33), (31, 129, 257)]
)
def test_matmul_matches_numpy(ops, random, m, k, n, transposed):
    a, b, out = normal(random, m, k), normal(random, k, n), unset(ops, m, n)
    stored = [put(ops, x.T if flip else x) for x, flip in zip((a, b), transposed, strict=True)]
    ops.matmul(*stored, out, *transposed)
    assert_close(get(ops, out), torch.tensor(a) @ torch.tensor(b))


@pytest.mark.parametrize("ops", ["numpy", "generic", "avx2", "avx512"], indirect=True)
def test_matmul_on_the_cpu_takes_large_strided_and_overlapping_arrays(ops, random):
    a, b, out = (
        put(ops, normal(random, 600, 530)),
        put(ops, normal(random, 530, 140)),
        unset(ops, 600, 140),
    )
    ops.matmul(a, b, out)
    assert_close(out, a.astype(float) @ b)
    ops.matmul(a[::2, :9], b[:9], out[::2])
    assert_close(out[::2], a[::2, :9].astype(float) @ b[:9])
    expected = out.astype(float) @ b[:140]
    ops.matmul(out, b[:140], out)
    assert_close(out, expected)
    with pytest.raises(ValueError):
        ops.matmul(a, a, out)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_bias_and_activation_match_pytorch(ops, random, shape, activation):
    x, bias, upstream = normal(random, *shape), normal(random, shape[1]), normal(random, *shape)
    leaves = leaf(x), leaf(bias)
    expected = twin.ACTIVATIONS[activation](leaves[0] + leaves[1])
    expected.backward(torch.tensor(upstream))

    y, delta, bias_gradient = put(ops, x), put(ops, upstream), unset(ops, shape[1])
    ops.bias_forward(y, put(ops, bias), activation)
    ops.bias_backward(delta, y, bias_gradient, activation)
    assert_close(get(ops, y), expected)
    assert_close(get(ops, delta), leaves[0].grad)
    assert_close(get(ops, bias_gradient), leaves[1].grad)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_at_every_scale_and_keep_nan(ops, activation):
    sizes = np.logspace(-8, 30, 200).astype(np.float32)
    x = np.concatenate([sizes, -sizes, [0, np.nan]])[None]
    y = put(ops, x)
    ops.bias_forward(y, put(ops, np.zeros(x.size)), activation)
    expected = twin.ACTIVATIONS[activation](torch.tensor(x)).numpy()
    near_zero = 1e-7 if activation == "logistic" else 0
    np.testing.assert_allclose(get(ops, y), expected, rtol=3e-6, atol=near_zero, equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(5, 33), (33, 257), (257, 1), (7, 600), (300, 36)])
def test_batchnorm_matches_pytorch(ops, random, shape, activation):
    x, upstream = normal(random, *shape) * 2 + 1, normal(random, *shape)
    scale, shift, mean, variance = normal(random, 4, shape[1])
    variance = variance**2 + 0.5
    leaves, running = (leaf(x), leaf(scale), leaf(shift)), torch.tensor(np.stack([mean, variance]))

    def oracle(training):
        normalised = functional.batch_norm(leaves[0], *running, *leaves[1:], training=training)
        return twin.ACTIVATIONS[activation](normalised)

    norm = norm_arrays(ops, scale, shift, mean, variance)
    inputs, y, delta = put(ops, x), unset(ops, *shape), put(ops, upstream)
    ops.batchnorm_forward(inputs, y, norm, activation, training=True)
    ops.batchnorm_backward(delta, inputs, y, norm, activation)
    expected = oracle(training=True)
    expected.backward(torch.tensor(upstream))
    assert_close(get(ops, y), expected)
    for ours, theirs in zip((delta, norm.scale_gradient, norm.shift_gradient), leaves, strict=True):
        assert_close(get(ops, ours), theirs.grad)

    ops.batchnorm_forward(inputs, y, norm, activation, training=False)
    assert_close(get(ops, y), oracle(training=False))
    assert_close(get(ops, norm.running_mean), running[0])
    assert_close(get(ops, norm.running_variance), running[1])


@pytest.mark.parametrize("rows", [33, 20_001])
def test_batchnorm_variance_survives_a_large_mean(ops, random, rows):
    x = (random.normal(size=(rows, 3)) + 1e4).astype(np.float32)
    norm = norm_arrays(ops, np.ones(3), np.zeros(3), np.zeros(3), np.zeros(3))
    ops.batchnorm_forward(put(ops, x), unset(ops, rows, 3), norm, "linear", training=True)
    assert_close(get(ops, norm.running_variance), 0.1 * x.astype(float).var(axis=0, ddof=1))


def test_batchnorm_of_one_row_leaves_the_running_statistics(ops):
    norm = norm_arrays(ops, [2.0], [0.5], [3.0], [4.0])
    x, y, delta = put(ops, [[7.0]]), unset(ops, 1, 1), put(ops, [[1.0]])
    ops.batchnorm_forward(x, y, norm, "linear", training=True)
    ops.batchnorm_backward(delta, x, y, norm, "linear")
    results = [
        get(ops, each).item() for each in (y, delta, norm.running_mean, norm.running_variance)
    ]
    assert results == [0.5, 0, 3, 4]


@pytest.mark.parametrize("spread", [1, 300])
@pytest.mark.parametrize("shape", SHAPES)
def test_cross_entropy_matches_pytorch(ops, random, shape, spread):
    scores = (normal(random, *shape) * spread).astype(np.float32).astype(float)
    labels, x = random.integers(-1, shape[1], size=shape[0]), leaf(scores)
    class_weights = random.uniform(0.5, 2, shape[1])
    expected = functional.cross_entropy(
        x, torch.tensor(labels), torch.tensor(class_weights), ignore_index=-1, reduction="none"
    )
    expected.sum().backward()
    weights, scores = (
        class_weights[labels] * (labels >= 0),
        np.where(labels[:, None] < 0, np.nan, scores),
    )
    losses, delta = unset(ops, shape[0]), unset(ops, *shape)
    ops.cross_entropy(put(ops, scores), put(ops, labels), put(ops, weights), losses, delta)
    assert_close(get(ops, losses), expected)
    assert_close(get(ops, delta), x.grad)


@pytest.mark.parametrize("shape", SHAPES)
def test_label_smoothing_matches_pytorch(ops, random, shape):
    scores, labels = 3 * normal(random, *shape), random.integers(shape[1], size=shape[0])
    x, weights = leaf(scores), random.integers(3, size=shape[0]) / 2
    each = functional.cross_entropy(x, torch.tensor(labels), reduction="none", label_smoothing=0.2)
    (expected := each * torch.tensor(weights)).sum().backward()
    losses, delta = unset(ops, shape[0]), unset(ops, *shape)
    ops.cross_entropy(put(ops, scores), put(ops, labels), put(ops, weights), losses, delta, 0.2)
    assert_close(get(ops, losses), expected)
    assert_close(get(ops, delta), x.grad)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_cross_entropy_shows_a_bad_score_in_any_column(ops, bad):
    scores, losses = np.where(np.eye(40), bad, 0.0), unset(ops, 40)
    ops.cross_entropy(
        put(ops, scores),
        put(ops, np.zeros(40, int)),
        put(ops, np.ones(40)),
        losses,
        unset(ops, 40, 40),
    )
    assert not np.isfinite(get(ops, losses)).any()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_default_pointwise_loss_is_pytorchs_squared_error(ops, random, shape):
    outputs, targets = normal(random, 2, *shape)
    x = leaf(outputs)
    expected = functional.mse_loss(x, torch.tensor(targets), reduction="none").mean(1)
    weights = random.integers(3, size=shape[0]) / 2
    expected, outputs = (
        expected * torch.tensor(weights),
        np.where(weights[:, None], outputs, np.nan),
    )
    expected.sum().backward()
    losses, delta = unset(ops, shape[0]), unset(ops, *shape)
    ops.pointwise_loss(put(ops, outputs), put(ops, targets), put(ops, weights), losses, delta)
    assert_close(get(ops, losses), expected)
    assert_close(get(ops, delta), x.grad)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["mse", "mae", "huber", "binary"])
def test_pointwise_losses_match_pytorch_and_skip_missing_targets(ops, random, shape, kind):
    outputs, targets = normal(random, 2, *shape)
    if kind == "binary":
        outputs, targets = outputs * random.choice([1, 90], shape), 2.5 * (targets > 0)
    x, y = leaf(outputs), torch.tensor(targets)
    each = {
        "mse": lambda: functional.mse_loss(x, y, reduction="none"),
        "mae": lambda: functional.l1_loss(x, y, reduction="none"),
        "huber": lambda: functional.huber_loss(x, y, reduction="none", delta=0.7),
        "binary": lambda: functional.binary_cross_entropy_with_logits(
            x, y / 2.5, reduction="none", pos_weight=torch.tensor(2.5)
        ),
    }[kind]()
    known, weights = random.random(shape) < 0.8, random.integers(3, size=shape[0]) / 2
    expected = (each * torch.tensor(known)).mean(1) * torch.tensor(weights)
    expected.sum().backward()
    losses, delta = unset(ops, shape[0]), unset(ops, *shape)
    given = np.where(weights[:, None], outputs, np.nan), np.where(known, targets, np.nan), weights
    ops.pointwise_loss(*(put(ops, each) for each in given), losses, delta, kind, 0.7)
    assert_close(get(ops, losses), expected)
    assert_close(get(ops, delta), x.grad)


@pytest.mark.parametrize("kind", ["mse", "mae", "huber", "binary"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_output_of_nan_shows_in_a_pointwise_loss(ops, kind):
    losses, ones = ops.zeros((1,)), put(ops, [[1.0]])
    ops.pointwise_loss(unset(ops, 1, 1), ones, put(ops, [1.0]), losses, unset(ops, 1, 1), kind)
    assert np.isnan(get(ops, losses)).all()


@pytest.mark.parametrize("size", [1, 257, 5003])
@pytest.mark.parametrize("clip", [0.0, 0.5, 1e3])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {"momentum": 0.0}),
        ("sgd", {"momentum": 0.9, "weight_decay": 0.1}),
        ("sgd", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("adam", {"weight_decay": 0.1}),
        ("adamw", {"weight_decay": 0.1, "betas": (0.8, 0.99)}),
    ],
)
def test_optimizer_steps_match_pytorch(ops, random, name, options, clip, size):
    start = normal(random, size)
    theirs = leaf(start)
    oracle = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name](
        [theirs], **options
    )
    parameters, gradients = put(ops, start), unset(ops, size)
    settings = OptimizerSettings(name=name, clip_norm=clip, **options)
    optimizer = Optimizer(settings, ops, parameters, gradients)
    for rate in 0.1, 0.3, 0.02, 0.2:
        gradient = normal(random, size)
        theirs.grad, oracle.param_groups[0]["lr"] = torch.tensor(gradient), rate
        if clip:
            torch.nn.utils.clip_grad_norm_(theirs, clip)
        oracle.step()
        ops.copy(gradients, put(ops, gradient))
        ops.copy(optimizer.scalars, put(ops, optimizer.next_scalars(rate)))
        optimizer.step()
    assert_close(get(ops, parameters) - start, theirs.detach() - torch.tensor(start), 1e-4)


@pytest.mark.parametrize("size", [1, 33, 257])
def test_elastic_move_and_add_follow_their_formulas(ops, random, size):
    centre, worker = normal(random, 2, size)
    moved, step, x = put(ops, centre), put(ops, worker), put(ops, worker)
    ops.elastic_move(moved, step, 0.3)
    ops.add(x, step, -1.0)
    assert_close(get(ops, moved), torch.lerp(torch.tensor(centre), torch.tensor(worker), 0.3))
    assert_close(get(ops, x), torch.lerp(torch.tensor(worker), torch.tensor(centre), 0.3))


@pytest.mark.parametrize("ops", ["numpy", "generic", "avx2", "avx512"], indirect=True)
def test_copy_rounds_as_bfloat16_does(ops, random):
    ties_and_nans = [0x3F808000, 0x3F818000, 0x7F7FFFFF, 0xFF800000, 0x7FFFFFFF, 0xFF800001, 1]
    x = np.array([*ties_and_nans, *random.integers(2**32, size=4090)], np.uint32).view(np.float32)
    halves, back = np.zeros(len(x), np.int16).view(BFLOAT16), unset(ops, len(x))
    ops.copy(halves, x)
    ops.copy(back, halves)
    np.testing.assert_array_equal(back, torch.tensor(x).bfloat16().float())


def test_clamp_limits_both_signs(ops):
    values = np.resize([-np.inf, -2, -0.25, 0, 0.5, 3, np.nan], 257)
    x = put(ops, values)
    ops.clamp(x, 0.5)
    np.testing.assert_array_equal(get(ops, x), torch.tensor(values).clamp(-0.5, 0.5))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("ops", ["numpy", "generic", "avx2", "avx512"], indirect=True)
def test_all_finite_finds_a_bad_value_anywhere(ops, bad):
    values = np.full(67, 3e38)
    assert ops.all_finite(put(ops, values))
    for place in range(len(values)):
        assert not ops.all_finite(put(ops, np.where(np.arange(67) == place, bad, values)))
