"""The LSTM and the CTC loss in NumPy."""

import numpy as np

from hpcdl.native.backends.base import Array, LstmArrays, Padding, Transcripts
from hpcdl.native.backends.reference.functions import ACTIVATE, SLOPE, log_softmax, narrowed, wide


def lstm_forward(
    lstm: LstmArrays, y: Array, padding: Padding, reset: Array | None, reverse: bool
) -> None:
    (lanes, size), logistic = lstm.hidden.shape, ACTIVATE["logistic"]
    fresh = slice(None) if reset is None else reset != 0
    lstm.hidden[fresh] = lstm.cell[fresh] = 0
    out = y[:, size * reverse :][:, :size]
    out[...] = lstm.old_hidden[: len(y)] = 0
    for t in range(padding.steps)[:: -1 if reverse else 1]:
        real = np.flatnonzero(t < padding.lengths)
        rows = t * lanes + real
        lstm.old_hidden[rows] = narrowed(lstm.hidden[real], y)
        lstm.old_cell[rows] = cell = lstm.cell[real]
        recurrent = wide(lstm.old_hidden[rows]) @ wide(lstm.weight).T
        sums = wide(lstm.gates[rows]) + recurrent + lstm.input_bias + lstm.hidden_bias
        i, f, g, o = np.split(sums, 4, axis=1)
        i, f, g, o = logistic(i), logistic(f), np.tanh(g), logistic(o)
        lstm.gates[rows] = narrowed(np.hstack([i, f, g, o]), y)
        lstm.cell[real] = f * cell + i * g
        lstm.hidden[real] = o * np.tanh(lstm.cell[real])
        out[rows] = narrowed(lstm.hidden[real], y)


def lstm_backward(lstm: LstmArrays, dy: Array, padding: Padding, reverse: bool) -> None:
    (lanes, size), gate_slope, tanh_slope = lstm.hidden.shape, SLOPE["logistic"], SLOPE["tanh"]
    lstm.hidden_delta[...] = lstm.cell_delta[...] = 0
    for t in range(padding.steps)[:: 1 if reverse else -1]:
        real = np.flatnonzero(t < padding.lengths)
        rows = t * lanes + real
        (i, f, g, o), before = np.split(wide(lstm.gates[rows]), 4, axis=1), lstm.old_cell[rows]
        squashed = np.tanh(f * before + i * g)
        dh = lstm.hidden_delta[real] + wide(dy[rows, size * reverse :][:, :size])
        dc = lstm.cell_delta[real] + dh * o * tanh_slope(squashed)
        di, df = dc * g * gate_slope(i), dc * before * gate_slope(f)
        dg, do = dc * i * tanh_slope(g), dh * squashed * gate_slope(o)
        lstm.gates[t * lanes : (t + 1) * lanes] = 0
        lstm.gates[rows] = narrowed(np.hstack([di, df, dg, do]), dy)
        lstm.cell_delta[real] = dc * f
        lstm.hidden_delta[real] = wide(lstm.gates[rows]) @ wide(lstm.weight)


def ctc_loss(
    scores: Array,
    padding: Padding,
    transcripts: Transcripts,
    weights: Array,
    losses: Array,
    delta: Array,
    workspace: Array,
) -> None:
    lanes = len(padding.lengths)
    losses[...] = delta[...] = 0
    for lane in np.flatnonzero(padding.lengths):
        rows = lane + lanes * np.arange(padding.lengths[lane])
        states = np.zeros(2 * transcripts.counts[lane] + 1, int)
        states[1::2] = transcripts.labels[lane, : transcripts.counts[lane]]
        log_probabilities = log_softmax(scores[rows].astype(np.float64))
        emitted = log_probabilities[:, states]
        forward = _paths(emitted, states)
        backward = _paths(emitted[::-1, ::-1], states[::-1])[::-1, ::-1]
        total = np.logaddexp.reduce(backward[0, :2])
        if total != -np.inf:
            through = np.exp(forward + backward - emitted - total)
            shares = through @ (states[:, None] == np.arange(scores.shape[1]))
            losses[lane] = -weights[lane] * total
            delta[rows] = weights[lane] * (np.exp(log_probabilities) - shares)


def _paths(emitted: Array, states: Array) -> Array:
    """Returns the log probability of all paths up to each step and state."""
    skip_cost = np.where(states[2:] != states[:-2], 0, -np.inf)
    paths = np.full(emitted.shape, -np.inf)
    paths[0, :2] = emitted[0, :2]
    for t in range(1, len(emitted)):
        before, now = paths[t - 1], paths[t - 1].copy()
        now[1:] = np.logaddexp(now[1:], before[:-1])
        now[2:] = np.logaddexp(now[2:], before[:-2] + skip_cost)
        paths[t] = now + emitted[t]
    return paths
