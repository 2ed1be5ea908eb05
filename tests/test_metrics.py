"""Metrics against scikit-learn, merged from uneven parts."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as oracle

from hpcdl.data.scaling import Scaling
from hpcdl.tasks.classify import Classify
from hpcdl.tasks.regress import Regress


def merged(task, outputs, labels):
    parts = np.split(np.arange(len(labels)), [1, 34, 200])
    return task.metrics(sum(task.tally(outputs[part], labels[part]) for part in parts))


def test_classification(random):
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
