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
from hpcdl.tasks import Multilabel, Segment
from hpcdl.tasks.classify import Classify
from hpcdl.tasks.regress import Regress
from hpcdl.tasks.transcribe import Transcribe, greedy, prefix_beam


def merged(task, outputs, labels):
    parts = np.split(np.arange(len(labels)), [1, 34, 200])
    pairs = [(outputs[part], labels[part]) for part in parts if len(part)]
    rankings = [task.ranking(*pair) for pair in pairs if task.ranked_columns]
    return task.total_metrics(sum(task.tally(*pair) for pair in pairs), rankings)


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
    assert result["f1"] == pytest.approx([*oracle.f1_score(labels, guesses, average=None), None])


def test_regression_is_scored_in_the_users_units(random):
    task = Regress(Scaling(np.array([1e5, -3.0]), np.array([900.0, 2.0])))
    labels = random.normal(size=(257, 2)) * [1000, 1] + [1e5, -3]
    outputs = (labels - [1e5, -3]) / [900, 2] + random.normal(size=(257, 2)) / 3
    result, predictions = merged(task, outputs, labels), task.decode(outputs)
    assert result["mse"] == pytest.approx(oracle.mean_squared_error(labels, predictions))
    assert result["r2"] == pytest.approx(oracle.r2_score(labels, predictions))


@pytest.mark.parametrize("spread", [0.01, 1, 25])
@pytest.mark.parametrize("decimals", [0, 9])
def test_auroc_and_average_precision_match_scikit_learn(random, spread, decimals):
    """With ties, with nearly equal scores, and with probabilities that round to 1."""
    labels = (random.random(257) < 0.1).astype(int)
    odds = spread * (random.normal(size=257) + labels).round(decimals)
    result = merged(Classify("ab"), np.column_stack([-odds, odds]) / 2, labels)
    bound = 2e-3 if spread < 1 else 1e-12
    assert result["auroc"] == pytest.approx(oracle.roc_auc_score(labels, odds), abs=bound)
    for key, truth, scores in ("", labels, odds), (":a", 1 - labels, -odds):
        expected = oracle.average_precision_score(truth, scores)
        assert result[f"average_precision{key}"] == pytest.approx(expected, abs=bound)


def test_more_classes_are_each_ranked_against_the_rest(random):
    labels = random.integers(3, size=257)  # the fourth never comes
    scores = random.normal(size=(257, 4)) + np.eye(4)[labels]
    result, chances = merged(Classify("abcd"), scores, labels), softmax(scores, axis=1)[:, :3]
    truths = np.eye(3)[labels]
    assert result["auroc"] == pytest.approx(oracle.roc_auc_score(truths, chances))
    assert result["average_precision"] == pytest.approx(
        oracle.average_precision_score(truths, chances)
    )
    assert "auroc:c" in result and "auroc:d" not in result


def test_each_target_is_scored_where_it_is_known(random):
    task = Regress(Scaling(np.array([1e5, -3.0]), np.array([900.0, 2.0])), ["price", "age"])
    labels = random.normal(size=(257, 2)) * [1000, 1] + [1e5, -3]
    outputs = (labels - [1e5, -3]) / [900, 2] + random.normal(size=(257, 2)) / 3
    known = random.random((257, 2)) < 0.7
    result = merged(task, outputs, np.where(known, labels, np.nan))
    assert result["samples"] == known.any(axis=1).sum()
    for name, of in (
        ("mse", oracle.mean_squared_error),
        ("mae", oracle.mean_absolute_error),
        ("r2", oracle.r2_score),
    ):
        columns = zip(labels.T, task.decode(outputs).T, known.T, strict=True)
        expected = [of(truth[own], guess[own]) for truth, guess, own in columns]
        assert [result[f"{name}:price"], result[f"{name}:age"]] == pytest.approx(expected)
        assert result[name] == pytest.approx(np.mean(expected))


def test_a_field_is_scored_by_channel(random):
    labels = random.normal(size=(257, 12))
    outputs, task = (
        labels + random.normal(size=(257, 12)),
        Regress(Scaling(np.zeros(12), np.ones(12)), "uv"),
    )
    result, brief = (
        merged(task, outputs, labels),
        task.metrics(task.brief(task.tally(outputs, labels))),
    )
    assert result["r2"] == pytest.approx(oracle.r2_score(labels, outputs))
    assert result["mae:v"] == pytest.approx(
        oracle.mean_absolute_error(labels[:, 1::2], outputs[:, 1::2])
    )
    assert brief == pytest.approx({k: v for k, v in result.items() if not k.startswith("r2")})


def test_several_labels_at_once_match_scikit_learn(random):
    labels = (random.random((257, 3)) < 0.3).astype(np.float32)
    odds = random.normal(size=(257, 3)) + labels - 0.5
    result, guesses = merged(Multilabel("abc", 3), odds, labels), odds > 0
    expected = {
        "loss": oracle.log_loss(labels.ravel(), 1 / (1 + np.exp(-odds.ravel()))),
        "accuracy": 1 - oracle.hamming_loss(labels, guesses),
        "macro_f1": oracle.f1_score(labels, guesses, average="macro"),
        "dice": oracle.f1_score(labels, guesses, average="micro"),
        "iou": oracle.jaccard_score(labels, guesses, average="micro"),
        "auroc": oracle.roc_auc_score(labels, odds),
        "average_precision": oracle.average_precision_score(labels, odds),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    labels[::2, 1] = np.nan
    result = merged(Multilabel("abc", 3), odds, labels)
    assert result["auroc:b"] == pytest.approx(oracle.roc_auc_score(labels[1::2, 1], odds[1::2, 1]))
    assert result["f1:b"] == pytest.approx(oracle.f1_score(labels[1::2, 1], guesses[1::2, 1]))


@pytest.mark.filterwarnings("ignore::UserWarning:sklearn", "ignore::RuntimeWarning")
def test_undefined_scores_are_left_out_of_means_and_results(random):
    for rows in random.integers(1, 7, size=40):
        labels, scores = random.integers(4, size=rows), random.normal(size=(rows, 5))
        pair, result = (labels, scores.argmax(axis=1)), merged(Classify("abcde"), scores, labels)
        each = oracle.f1_score(*pair, labels=range(5), average=None, zero_division=np.nan)
        expected = dict(zip((f"f1:{name}" for name in "abcde"), each, strict=True))
        expected |= {"macro_f1": np.nanmean(each), "kappa": oracle.cohen_kappa_score(*pair)}
        assert {k: result.get(k, np.nan) for k in expected} == pytest.approx(expected, nan_ok=True)

        truth = random.choice([0, 0, 1, np.nan], (rows, 5))
        result, known = merged(Multilabel("abcde", 5), scores - 1, truth), ~np.isnan(truth)
        pair = truth == 1, (scores > 1) & known
        expected = {
            name: oracle.f1_score(*pair, average=average, zero_division=np.nan)
            for name, average in [("macro_f1", "macro"), ("dice", "micro")]
        }
        assert {k: result.get(k, np.nan) for k in expected} == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(("classes", "average"), [("ab", "binary"), ("abc", "macro")])
def test_dice_and_iou_match_scikit_learn(random, classes, average):
    masks = random.integers(-1, len(classes), size=(257, 3, 5))
    scores = random.normal(size=(*masks.shape, len(classes))) + np.eye(len(classes))[masks]
    result = merged(Segment(classes, (3, 5)), scores.reshape(257, -1), masks)
    pair = masks[masks >= 0], scores.argmax(axis=-1)[masks >= 0]
    assert result["samples"] == 257
    assert result["dice"] == pytest.approx(oracle.f1_score(*pair, average=average))
    assert result["iou"] == pytest.approx(oracle.jaccard_score(*pair, average=average))
    assert result["iou:a"] == pytest.approx(oracle.jaccard_score(*pair, average=None)[0])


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
        probabilities = softmax(scores, axis=1)
        for path in np.ndindex(*[3] * 5):
            labelling = tuple(label for label, _ in groupby(path) if label)
            totals[labelling] += probabilities[range(5), path].prod()
        assert prefix_beam(scores, width=100) == max(totals, key=totals.get)
        greedy_misses += greedy(scores) != max(totals, key=totals.get)
    assert greedy_misses > 5


def test_a_beam_survives_a_long_utterance_and_an_empty_one():
    assert prefix_beam(spoken("aa_ab" * 900) / 1.5, 4) == (2, 2, 3) * 900
    assert prefix_beam(np.empty((0, 3)), 4) == greedy(np.empty((0, 3))) == ()
