"""Metrics and decoders against scikit-learn and brute force."""

import numpy as np
import pytest
from sklearn import metrics as oracle

from dapt.metrics.classification import ClassificationMetric
from dapt.metrics.decoders import BOOST_CANDIDATES, BoostDecoder, ThresholdDecoder
from dapt.metrics.tagging import EntityMetric, PunctuationMetric
from dapt.workflows.compare.statistics import compute_test_score

seeds = pytest.mark.parametrize("seed", range(5))
BINARY = ClassificationMetric(decoder=ThresholdDecoder(), has_positive=True, primary_score="f1")
PUNCTUATION = PunctuationMetric(decoder=BoostDecoder(), marks="，。？", tunes_decoder=True)


def sample_outputs(seed, label_count):
    """Return 60 labels, and probabilities that are correlated with them."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(label_count, size=60)
    weights = rng.random((60, label_count)) + 0.3 * np.eye(label_count)[labels]
    return labels, weights / weights.sum(1, keepdims=True)


@seeds
def test_classification_scores_match_scikit_learn(seed):
    labels, outputs = sample_outputs(seed, 2)
    predictions = outputs.argmax(1)
    expected = {
        "accuracy": oracle.accuracy_score(labels, predictions),
        "precision": oracle.precision_score(labels, predictions),
        "recall": oracle.recall_score(labels, predictions),
        "f1": oracle.f1_score(labels, predictions),
        "macro_f1": oracle.f1_score(labels, predictions, average="macro"),
        "auc": oracle.roc_auc_score(labels, outputs[:, 1]),
    }
    scores = BINARY.compute_scores(labels, outputs)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("weights", [None, [1.0, 3.0, 0.5]])
def test_classification_loss_is_the_weighted_cross_entropy(weights):
    labels, outputs = sample_outputs(0, 3)
    sample_weights = np.array(weights or [1, 1, 1])[labels]
    total = oracle.log_loss(labels, outputs, normalize=False, sample_weight=sample_weights)
    loss = ClassificationMetric(class_weights=weights).compute_loss(labels, outputs)
    assert loss == pytest.approx(total / len(labels))


@seeds
def test_tuned_threshold_has_the_best_f1(seed):
    labels, outputs = sample_outputs(seed, 2)
    outputs = outputs.round(2)  # Some probabilities tie.
    best = max(oracle.f1_score(labels, outputs[:, 1] >= value) for value in outputs[:, 1])
    predictions = ThresholdDecoder().fit_decision_rule(labels, outputs).decode_scores(outputs)
    assert oracle.f1_score(labels, predictions) == pytest.approx(best)
    assert BINARY.fit_decision_rule(labels, outputs).decoder.threshold == 0.5


@seeds
def test_tuned_boost_has_the_best_micro_f1(seed):
    labels, outputs = sample_outputs(seed, 4)
    candidates = ((outputs * [1, boost, boost, boost]).argmax(1) for boost in BOOST_CANDIDATES)
    best = max(oracle.f1_score(labels, p, labels=[1, 2, 3], average="micro") for p in candidates)
    metric = PUNCTUATION.fit_decision_rule(labels, outputs)
    assert metric.compute_scores(labels, outputs)["f1"] == pytest.approx(best)


@seeds
@pytest.mark.parametrize(
    ("metric", "label_count"), [(BINARY, 2), (ClassificationMetric(), 3), (PUNCTUATION, 4)]
)
def test_outcome_counts_add_up_to_the_primary_score(metric, label_count, seed):
    labels, outputs = sample_outputs(seed, label_count)
    counts = metric.count_outcomes(labels, outputs, np.arange(60) % 7)
    expected = metric.compute_scores(labels, outputs)[metric.primary_score]
    assert (len(counts), compute_test_score(counts.sum(0))) == (7, pytest.approx(expected))


def test_entities_end_at_a_new_beginning_type_or_row():
    metric = EntityMetric(tags=["O", "B-LOC", "I-LOC", "B-PER", "I-PER"])
    gold, predicted = np.array([[1, 2, 1, 4, 0, 2, 2], [1, 0, 2, 3, 0, 1, 1]])
    labels = np.stack([gold, np.arange(7) % 6 == 0, gold * 0], 1)
    counts = metric.count_outcomes(labels, predicted, np.arange(7))[:, 0]
    assert counts[:, 0].tolist() == [1, 0, 1, 1, 0, 1, 1]
    assert counts[:, 2].tolist() == [0, 0, 1, 1, 0, 1, 1]
