"""The confidence interval of a comparison, on simulated classifiers."""

import numpy as np
import pytest
from sklearn.metrics import f1_score

from dapt.workflows.compare import statistics

ROW_COUNT = 400
# Each is (seed_std, row_std, noise_std).
DEVIATIONS = [(0, 0, 0.4), (0.15, 0, 0.4), (0, 0.4, 0.2), (0.05, 0.2, 0.4)]


def simulate_counts(rng, gain, seed_std, row_std, noise_std, seed_count=3):
    """Return the counts of a model whose margin is `gain` higher, and those of its baseline.

    Both share one offset per row. Each adds independent Gaussian effects: per seed (`seed_std`),
    per row (`row_std`), and per seed and row (`noise_std`).
    """
    labels = rng.random(ROW_COUNT) < 0.3
    signs, shared_offsets = 2 * labels - 1, rng.normal(size=ROW_COUNT)

    def sample_counts(mean_margin):
        margins = mean_margin + seed_std * rng.normal(size=(seed_count, 1))
        row_offsets = row_std * rng.normal(size=ROW_COUNT)
        model_offsets = row_offsets + noise_std * rng.normal(size=(seed_count, ROW_COUNT))
        predictions = signs * margins + shared_offsets + model_offsets > 0
        columns = np.broadcast_arrays(labels, predictions, labels & predictions)
        return np.stack(columns, -1)[:, :, None].astype(int)

    return sample_counts(1 + gain), sample_counts(1)


def simulate_intervals(trial_count, gain, deviations):
    """Return the lower bounds and the upper bounds of `trial_count` simulated comparisons."""
    rng = np.random.default_rng(0)
    trials = (simulate_counts(rng, gain, *deviations) for _ in range(trial_count))
    return np.array([statistics.compute_confidence_interval(*counts) for counts in trials]).T


@pytest.fixture(autouse=True)
def reduced_resample_count(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLE_COUNT", 100)


@pytest.mark.parametrize("deviations", DEVIATIONS)
def test_confidence_interval_has_nominal_false_positive_rate(deviations):
    lower_bounds, upper_bounds = simulate_intervals(500, 0, deviations)
    assert 0.025 <= np.mean((lower_bounds > 0) | (upper_bounds < 0)) <= 0.08


def test_confidence_interval_detects_true_difference():
    lower_bounds, _ = simulate_intervals(50, 0.5, (0.03, 0.2, 0.3))
    assert np.mean(lower_bounds > 0) > 0.9


def test_confidence_interval_is_none_for_two_seeds_and_zero_for_equal_models():
    counts, baseline = simulate_counts(np.random.default_rng(0), 0, 0, 0, 0.4)
    assert statistics.compute_confidence_interval(counts[:2], baseline[:2]) is None
    assert statistics.compute_confidence_interval(counts, counts) == (0, 0)


def test_macro_f1_matches_scikit_learn():
    labels, predictions = np.eye(5, dtype=int)[np.random.default_rng(0).integers(4, size=(2, 60))]
    totals = np.stack([labels, predictions, labels * predictions], -1).sum(0)
    expected = f1_score(labels.argmax(1), predictions.argmax(1), average="macro")
    assert statistics.compute_test_score(totals) == pytest.approx(expected)
