"""Convolution, pooling, dropout, the LSTM and CTC, on every back end, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from hpcdl.native.backends import winograd
from hpcdl.native.backends.base import LstmArrays, Padding, Pick, Pooling, Transcripts, Window
from hpcdl.native.backends.reference import ReferenceBackend
from tests.native.backends.test_ops import leaf, norm_arrays, normal
from tests.support import assert_close, get, put, unset


def window_for(x, y, kernel, stride, padding=(0, 0)):
    return Window(*x.shape, *kernel, *stride, *padding, *y.shape[1:3])


@pytest.mark.parametrize(
    ("shape", "filters", "kernel", "stride", "padding"),
    [
        ((1, 1, 1, 1), 1, (1, 1), (1, 1), (0, 0)),
        ((2, 7, 9, 3), 5, (3, 3), (1, 1), (1, 1)),
        ((3, 8, 7, 2), 33, (2, 5), (3, 2), (0, 2)),
        ((2, 1, 257, 1), 3, (1, 50), (1, 6), (0, 24)),
        ((1, 33, 3, 17), 4, (5, 1), (2, 1), (2, 0)),
        ((2, 2, 2, 2), 3, (1, 2), (1, 1), (2, 3)),  # windows that see only zeros
        ((3, 33, 33, 1), 2, (2, 2), (1, 1), (1, 0)),  # several tiles
        ((2, 17, 16, 16), 2, (2, 3), (1, 2), (1, 1)),  # taps, over several blocks
        ((1, 4, 5, 15), 130, (3, 3), (1, 1), (1, 1)),  # a patch in two pieces
    ],
)
def test_conv_matches_pytorch(ops, random, shape, filters, kernel, stride, padding):
    check_convolution(ops, random, shape, filters, kernel, stride, padding)


@pytest.mark.parametrize(
    ("shape", "filters", "side", "padding"),
    [
        ((1, 1, 1, 16), 16, 3, (1, 1)),
        ((3, 7, 10, 32), 48, 3, (0, 1)),  # tiles that reach over the edges
        ((2, 6, 5, 16), 32, 5, (2, 2)),
        ((2, 3, 2, 16), 16, 3, (4, 3)),  # windows that see only zeros
        ((5, 13, 17, 16), 80, 3, (1, 1)),  # the tiles and the weights take turns
        ((1, 9, 6, 272), 144, 5, (0, 3)),  # more channels than one chunk of a product
    ],
)
def test_winograds_convolution_matches_pytorch(
    c_kernels, random, monkeypatch, shape, filters, side, padding
):
    monkeypatch.setattr("hpcdl.native.backends.cpu.LEAST_WINOGRAD_SPEEDUP", 1e-9)
    monkeypatch.setattr("hpcdl.native.backends.winograd.SHARED_WEIGHT_FLOATS", 1)
    check_convolution(c_kernels, random, shape, filters, (side, side), (1, 1), padding)
    assert "transformed 0" in c_kernels._temporaries


@pytest.mark.parametrize(
    ("changes", "pays"),
    [
        ({}, True),
        ({"images": 1, "height": 2, "width": 2, "out_height": 2, "out_width": 2}, False),
        ({"channels": 3}, False),
        ({"stride_x": 2, "out_width": 8}, False),
        ({"kernel_width": 1, "left": 0}, False),
    ],
)
def test_winograds_convolution_is_taken_only_where_it_applies_and_pays(changes, pays):
    window = Window(32, 16, 16, 64, 3, 3, 1, 1, 1, 1, 16, 16)._replace(**changes)
    assert (winograd.speedup(window, 64) > 1) == pays


def check_convolution(ops, random, shape, filters, kernel, stride, padding):
    x, weight = normal(random, *shape), normal(random, filters, *kernel, shape[-1])
    leaves = leaf(x), leaf(weight)
    expected = functional.conv2d(*(t.movedim(-1, 1) for t in leaves), None, stride, padding)
    expected = expected.movedim(1, -1)
    upstream = normal(random, *expected.shape)
    expected.backward(torch.tensor(upstream))

    window = window_for(x, expected, kernel, stride, padding)
    arrays, workspace = (
        (put(ops, x), put(ops, weight.reshape(filters, -1))),
        ops.conv_workspace(window),
    )
    y, dx, gradient = (
        unset(ops, window.windows, filters),
        unset(ops, *shape),
        unset(ops, *arrays[1].shape),
    )
    ops.conv_forward(*arrays, y, window, workspace)
    ops.conv_backward(*arrays, put(ops, upstream.reshape(y.shape)), gradient, dx, window, workspace)
    assert_close(get(ops, y).reshape(expected.shape), expected)
    assert_close(get(ops, dx), leaves[0].grad)
    assert_close(get(ops, gradient).reshape(weight.shape), leaves[1].grad)


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(
    ("shape", "kernel", "stride"),
    [
        ((1, 1, 1, 1), (1, 1), (1, 1)),
        ((2, 7, 9, 33), (2, 2), (2, 2)),
        ((3, 8, 7, 2), (3, 2), (2, 1)),
        ((2, 1, 257, 3), (1, 8), (1, 11)),
    ],
)
def test_pooling_matches_pytorch(ops, random, shape, kernel, stride, kind):
    x = normal(random, *shape).round()  # with ties, as after a ReLU
    theirs = leaf(x)
    pool = getattr(functional, f"{kind}_pool2d")
    expected = pool(theirs.movedim(-1, 1), kernel, stride).movedim(1, -1)
    upstream = normal(random, *expected.shape)
    expected.backward(torch.tensor(upstream))

    window, y, dx = (
        window_for(x, expected, kernel, stride),
        unset(ops, *expected.shape),
        unset(ops, *shape),
    )
    choices = put(ops, np.full(y.size, 99)) if kind == "max" else None
    ops.pool_forward(put(ops, x), y, choices, window)
    ops.pool_backward(put(ops, upstream), dx, choices, window)
    assert_close(get(ops, y), expected)
    assert_close(get(ops, dx), theirs.grad)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((3, 4, 6, 36), (2, 2)),
        ((2, 7, 9, 33), (2, 2)),
        ((5, 1, 101, 4), (1, 3)),
        ((9, 8, 8, 8), (2, 2)),
    ],
)
def test_fusing_batchnorm_with_pooling_changes_no_result(ops, random, shape, kernel, activation):
    x, (scale, shift) = normal(random, *shape) + 3, normal(random, 2, shape[-1])
    leaves = leaf(x), leaf(scale), leaf(shift)
    normalised = functional.batch_norm(leaves[0].movedim(-1, 1), None, None, *leaves[1:], True)
    expected = functional.max_pool2d(getattr(torch, activation)(normalised), kernel).movedim(1, -1)
    upstream = normal(random, *expected.shape)
    expected.backward(torch.tensor(upstream))

    norm = norm_arrays(ops, scale, shift, scale, scale)
    inputs, y = put(ops, x.reshape(-1, shape[-1])), unset(ops, *expected.shape)
    pooling = Pooling(window_for(x, y, kernel, kernel), put(ops, np.full(y.size, 99)))
    ops.batchnorm_pool_forward(inputs, y, norm, activation, True, None, pooling)
    ops.batchnorm_pool_backward(put(ops, upstream), inputs, y, norm, activation, None, pooling)
    assert_close(get(ops, y), expected)
    for ours, theirs in zip(
        (inputs, norm.scale_gradient, norm.shift_gradient), leaves, strict=True
    ):
        assert_close(get(ops, ours).reshape(theirs.shape), theirs.grad)


@pytest.mark.parametrize("stored", [np.uint8, np.float32])
@pytest.mark.parametrize("period", [1, 3, 60])
def test_gather_picks_moves_and_normalises_rows(ops, random, stored, period):
    pool = random.integers(256, size=(6, 5, 4, 3)).astype(stored)
    mean, deviation = random.uniform(50, 150, (2, 2, period)).astype(np.float32)
    picks = np.zeros((40, len(Pick)), np.int32)
    picks[:, : Pick.DELAY] = random.integers([-1, 0, 0], [6, 2, 6], (40, 3))
    picks[:10, Pick.DELAY] = random.integers(-59, 60, 10)
    moves = random.integers([-6, -5, 0], [7, 6, 2], (25, 3)) // [2, 1, 1]
    picks[15:, Pick.DOWN : Pick.CUT_TOP] = moves
    picks[::2, Pick.CUT_TOP :] = random.integers([-3, -3, 0], [6, 5, 5], (20, 3))
    expected = []
    for source, scaling, neighbour, delay, down, right, flip, top, left, side in picks:
        signal = pool[[neighbour, source, neighbour]].ravel()[60 - delay :][:60].reshape(-1, period)
        image = ((signal - mean[scaling]) / deviation[scaling]).clip(-1, 1).reshape(5, 4, 3)
        framed = np.pad(image[:, ::-1] if flip else image, [(6, 6), (6, 6), (0, 0)])
        expected.append(framed[6 - down :][:5, 6 - right :][:, :4] * (source >= 0))
        cut = [np.isin(range(n), range(at, at + side)) for n, at in ((5, top), (4, left))]
        expected[-1][np.outer(*cut)] = 0

    x, arrays = unset(ops, 40, 5, 4, 3), (put(ops, each) for each in (picks, mean, deviation))
    ops.gather(ops.load_pool(pool), *arrays, 1.0, x)
    np.testing.assert_array_equal(get(ops, x), expected)


def test_max_pooling_keeps_nan(ops):
    x, y = np.where(np.eye(4), np.nan, 1.0), unset(ops, 4)
    window = Window(4, 1, 4, 1, 1, 4, 1, 4, 0, 0, 1, 1)
    ops.pool_forward(put(ops, x), y, put(ops, np.zeros(4, int)), window)
    assert np.isnan(get(ops, y)).all()


def test_dropout_is_fair_and_the_same_on_every_back_end(ops):
    def dropped(ops, key, salt):
        y = unset(ops, 20_001)
        ops.dropout(put(ops, np.ones(20_001)), y, put(ops, [key]), salt, 0.2)
        return get(ops, y)

    y = dropped(ops, 2**31 - 1, 7)
    assert_close(y, dropped(ReferenceBackend(), 2**31 - 1, 7), 1e-6)
    assert np.unique(y) == pytest.approx([0, 1.25])
    assert y.mean() == pytest.approx(1, abs=0.015)
    for other in dropped(ops, 2**31 - 2, 7), dropped(ops, 2**31 - 1, 8), np.roll(y, 1):
        assert abs(np.corrcoef(y, other)[0, 1]) < 0.03


def test_batchnorm_does_not_read_padding(ops, random):
    lengths, steps, repeat = np.array([0, 5, 2]), 6, 4
    real = (np.arange(steps)[:, None] < lengths).ravel().repeat(repeat)
    x, upstream = np.where(real[:, None], normal(random, 2, len(real), 33) + 3, np.nan)
    theirs, running = leaf(x[real]), torch.zeros(2, 33).double()
    expected = functional.batch_norm(theirs, *running, training=True).tanh()
    expected.backward(torch.tensor(upstream[real]))

    norm, padding = (
        norm_arrays(ops, np.ones(33), *np.zeros((3, 33))),
        Padding(put(ops, lengths), steps),
    )
    inputs, y, delta = put(ops, x), unset(ops, *x.shape), put(ops, upstream)
    ops.batchnorm_forward(inputs, y, norm, "tanh", True, padding)
    ops.batchnorm_backward(delta, inputs, y, norm, "tanh", padding)
    assert_close(get(ops, norm.running_variance), running[1])
    for ours, oracle in (y, expected), (delta, theirs.grad):
        assert_close(get(ops, ours)[real], oracle)
        assert not get(ops, ours)[~real].any()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("lengths", "size"), [([1], 1), ([7, 0, 3], 33), ([2, 4], 70), ([5, 0, 2], 20), ([2], 256)]
)
def test_lstm_matches_pytorch(ops, random, lengths, size, reverse):
    steps, lanes = max(lengths) + 1, len(lengths)
    products, upstream = (
        normal(random, steps, lanes, 4 * size),
        normal(random, steps, lanes, 2 * size),
    )
    state, reset = normal(random, 2, lanes, size), np.arange(lanes) % 2
    cell = torch.nn.LSTMCell(4 * size, size).double()
    cell.weight_ih.data = torch.eye(4 * size).double()
    inputs, expected = leaf(products), torch.zeros(steps, lanes, size).double()
    last = torch.tensor(state * (reset == 0)[:, None])
    for lane, length in enumerate(lengths):
        carried = tuple(last[:, lane].clone())
        for t in range(length)[:: -1 if reverse else 1]:
            carried = cell(inputs[t, lane], carried)
            expected[t, lane] = carried[0]
        last[:, lane] = torch.stack(carried).detach()
    columns = slice(size * reverse, size * reverse + size)
    expected.backward(torch.tensor(upstream[..., columns]))

    rows, padding = steps * lanes, Padding(put(ops, lengths), steps)
    lstm = LstmArrays(
        *(put(ops, each.detach()) for each in (cell.weight_hh, cell.bias_ih, cell.bias_hh)),
        put(ops, products.reshape(rows, -1)),
        *(unset(ops, rows, size) for _ in range(2)),
        *(put(ops, each) for each in state),
        *(unset(ops, lanes, width) for width in (size, size, 4 * size)),
        unset(ops, size, 4 * size),
    )
    y = unset(ops, rows, 2 * size)
    ops.lstm_forward(lstm, y, padding, put(ops, reset), reverse)
    ops.lstm_backward(lstm, put(ops, upstream.reshape(rows, -1)), padding, reverse)
    assert_close(get(ops, y)[:, columns], expected.reshape(rows, -1))
    assert np.isnan(get(ops, y)).sum() == rows * size  # the other direction's half is untouched
    assert_close(np.stack([get(ops, lstm.hidden), get(ops, lstm.cell)]), last)
    gates = get(ops, lstm.gates)
    assert_close(gates, inputs.grad.reshape(rows, -1))
    assert_close(gates.T @ get(ops, lstm.old_hidden), cell.weight_hh.grad)


@pytest.mark.parametrize(
    ("classes", "lengths", "texts"),
    [
        (2, [1], [[1]]),
        (33, [9, 5, 3, 4], [[3, 3, 32, 1], [], [1, 1], [2, 2, 2]]),  # the last cannot be spelt
        (3, [290, 0], [[1, 2] * 65, []]),  # more states than a block has threads
    ],
)
def test_ctc_matches_pytorch(ops, random, classes, lengths, texts):
    steps, lanes, counts = max(lengths) + 1, len(lengths), list(map(len, texts))
    scores, weights = normal(random, steps, lanes, classes) * 2, 1 + np.arange(lanes) / 2
    labels = np.array([text + [0] * (max(counts) + 1 - len(text)) for text in texts])
    theirs = leaf(scores)
    arguments = theirs.log_softmax(2), torch.tensor(labels), lengths, counts
    expected = functional.ctc_loss(*arguments, reduction="none", zero_infinity=True)
    expected = expected * torch.tensor(weights)
    expected.sum().backward()

    rows = steps * lanes
    losses, delta = unset(ops, lanes), unset(ops, rows, classes)
    ops.ctc_loss(
        put(ops, scores.reshape(rows, -1)),
        Padding(put(ops, lengths), steps),
        Transcripts(put(ops, labels), put(ops, counts)),
        put(ops, weights),
        losses,
        delta,
        unset(ops, 2 * rows * (2 * labels.shape[1] + 1)),
    )
    assert_close(get(ops, losses), expected)
    # A gradient is the exponential of sums as large as the loss, so it has their float32 rounding.
    assert_close(
        get(ops, delta), theirs.grad.reshape(rows, -1), 2e-5 + 2e-6 * expected.max().item()
    )
