"""Metrics against scikit-learn, merged from uneven parts."""

from collections import Counter
from itertools import groupby

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics as oracle
from torch.nn import functional

from hpcdl.data.scaling import Scaling
from hpcdl.tasks.classify import Classify
from hpcdl.tasks.regress import Regress
from hpcdl.tasks.transcribe import Transcribe, greedy, prefix_beam


def merged(task, outputs, labels):
    parts = np.split(np.arange(len(labels)), [1, 34, 200])
    return task.metrics(sum(task.tally(outputs[part], labels[part]) for part in parts))


def test_classification_metrics_match_scikit_learn(random):
    labels = random.integers(4, size=257)  # the fifth class is predicted, the sixth never
    scores = random.normal(size=(257, 6)) + 1.5 * np.eye(6)[labels] - 20 * np.eye(6)[5]
    guesses, result = scores.argmax(axis=1), merged(Classify("abcdef"), scores, labels)
    assert result["confusion"] == oracle.confusion_matrix(labels, guesses, labels=range(6)).tolist()
    expected = {
        "samples": 257,
        "loss": oracle.log_loss(labels, softmax(scores, axis=1), labels=range(6)),
        "accuracy": oracle.accuracy_score(labels, guesses),
        "macro_f1": oracle.f1_score(labels, guesses, average="macro"),
        "kappa": oracle.cohen_kappa_score(labels, guesses),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-12)
    assert result["f1"] == pytest.approx([*oracle.f1_score(labels, guesses, average=None), 0])


def test_regression_is_scored_in_the_users_units(random):
    task = Regress(Scaling(np.array([1e5, -3.0]), np.array([900.0, 2.0])))
    labels = random.normal(size=(257, 2)) * [1000, 1] + [1e5, -3]
    outputs = (labels - [1e5, -3]) / [900, 2] + random.normal(size=(257, 2)) / 3
    result, predictions = merged(task, outputs, labels), task.decode(outputs)
    assert result["mse"] == pytest.approx(oracle.mean_squared_error(labels, predictions))
    assert result["r2"] == pytest.approx(oracle.r2_score(labels, predictions))


def test_unscored_steps_count_in_no_metric(random):
    labels, scores = random.integers(-1, 3, 257), random.normal(size=(257, 3))
    result, scored = merged(Classify("abc"), scores, labels), labels >= 0
    assert result["samples"] == scored.sum()
    assert result["accuracy"] == oracle.accuracy_score(
        labels[scored], scores[scored].argmax(axis=1)
    )


def spoken(path, alphabet=" abc"):
    """Scores whose best path is `path`, in which _ is the blank."""
    return 9 * np.eye(len(alphabet) + 1, dtype=np.float32)[[f"_{alphabet}".index(c) for c in path]]


def test_error_rates_are_pooled_over_utterances():
    task = Transcribe(" abc")
    outputs = [spoken("aa_ab  c_"), spoken("_c_"), spoken("b"), spoken(" a ")]
    texts = ["aab c", "ab c", "bb", "az"]
    assert task.examples(outputs, texts) == [("aab c", "aab c"), ("ab c", "c"), ("bb", "b")]
    result = task.metrics(task.tally(outputs[:1], texts[:1]) + task.tally(outputs[1:], texts[1:]))
    assert (result["samples"], result["cer"], result["wer"]) == (4, 5 / 13, 3 / 6)

    # The second and third have too few frames, and the model has no z.
    losses = [
        functional.ctc_loss(
            torch.tensor(scores).log_softmax(1), torch.tensor(labels), [len(scores)], [len(labels)]
        )
        for scores, labels in ((outputs[0], [2, 2, 3, 1, 4]), (outputs[3], [2]))
    ]
    assert result["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_wide_beam_finds_the_likeliest_labelling(random):
    greedy_misses = 0
    for _ in range(30):
        scores, totals = random.normal(size=(5, 3)), Counter()
        for path in np.ndindex(*[3] * 5):
            labelling = tuple(label for label, _ in groupby(path) if label)
            totals[labelling] += softmax(scores, axis=1)[range(5), path].prod()
        assert prefix_beam(scores, width=100) == max(totals, key=totals.get)
        greedy_misses += greedy(scores) != max(totals, key=totals.get)
    assert greedy_misses > 5


def test_a_beam_survives_a_long_utterance_and_an_empty_one():
    assert prefix_beam(spoken("aa_ab" * 900) / 1.5, 4) == (2, 2, 3) * 900
    assert prefix_beam(np.empty((0, 3)), 4) == greedy(np.empty((0, 3))) == ()
