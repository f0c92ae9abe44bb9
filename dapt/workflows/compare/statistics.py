"""A difference in F1, with a confidence interval over both seeds and test rows.

`counts` are (seeds, units, classes, 3): the labels, the predictions and the true positives.
"""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from dapt.metrics.scores import compute_correlation
from data_tools.common.ragged import Array

RESAMPLE_COUNT, RESAMPLE_BATCH_SIZE = 1000, 100
MIN_SEED_COUNT = 3  # With two, the interval's error rate is twice the nominal one.
POWER = 0.8
# Assumed before any run: the standard deviations of a paired F1 difference, for one seed and for
# one unit. They are of the size that real-estate matching gives.
SEED_DEVIATION, UNIT_DEVIATION = 0.005, 0.15


def compute_test_score(totals: Array) -> Array:
    """Reduce (..., classes, 3) counts to the mean F1 of the classes that occur or are predicted.

    A regression has (..., 1, 6) moments instead, which give a correlation.
    """
    if totals.shape[-1] != 3:
        return compute_correlation(totals[..., 0, :])
    label_counts, prediction_counts, true_positives = np.moveaxis(totals, -1, 0)
    denominators = label_counts + prediction_counts
    class_scores = 2 * true_positives / np.maximum(denominators, 1)
    return class_scores.sum(-1) / np.maximum((denominators > 0).sum(-1), 1)


def compute_confidence_interval(
    counts: Array, baseline: Array, level: float = 0.95
) -> tuple[float, float] | None:
    """Return the interval of the mean difference, paired by seed and unit. None for too few seeds.

    The variance between seeds already includes each seed's noise on these units. So the units add
    only what all seeds share: the covariance of their bootstrapped differences.
    """
    seed_count, unit_count = counts.shape[:2]
    if seed_count < MIN_SEED_COUNT:
        return None
    differences = compute_test_score(counts.sum(1)) - compute_test_score(baseline.sum(1))
    rng, paired = np.random.default_rng(0), np.stack([counts, baseline]).astype(np.float32)
    uniform, resampled = np.full(unit_count, 1 / unit_count), []
    for _ in range(RESAMPLE_COUNT // RESAMPLE_BATCH_SIZE):
        weights = rng.multinomial(unit_count, uniform, RESAMPLE_BATCH_SIZE).astype(np.float32)
        scores = compute_test_score(np.tensordot(weights, paired, (1, 2)))
        resampled.append(scores[:, 0] - scores[:, 1])
    covariance = np.cov(np.concatenate(resampled).T)
    unit_variance = max(covariance[~np.eye(seed_count, dtype=bool)].mean(), 0)
    seed_variance = differences.var(ddof=1) / seed_count
    half_width = _compute_half_width(seed_variance, unit_variance, seed_count, level)
    return float(differences.mean() - half_width), float(differences.mean() + half_width)


def compute_mean_interval(scores: Sequence[float]) -> tuple[float, float] | None:
    """Return the 95% t interval of the mean of the seeds' `scores`. None for too few seeds."""
    if len(scores) < MIN_SEED_COUNT:
        return None
    mean, half_width = np.mean(scores), stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores)
    return float(mean - half_width), float(mean + half_width)


def compute_detectable_gain(half_width: float) -> float:
    """Return the gain at which a 95% interval of `half_width` excludes 0 with the power `POWER`."""
    return half_width * float(1 + stats.norm.ppf(POWER) / stats.norm.ppf(0.975))


def estimate_detectable_gain(unit_count: int, seed_count: int) -> float | None:
    """As `compute_detectable_gain`, from the assumed deviations. None for too few seeds."""
    if seed_count < MIN_SEED_COUNT:
        return None
    variances = SEED_DEVIATION**2 / seed_count, UNIT_DEVIATION**2 / unit_count
    return compute_detectable_gain(_compute_half_width(*variances, seed_count, 0.95))


def _compute_half_width(
    seed_variance: float, unit_variance: float, seed_count: int, level: float
) -> float:
    variance = seed_variance + unit_variance
    # Satterthwaite's degrees of freedom, which are few where the seeds dominate the variance.
    degrees = (seed_count - 1) * (variance / seed_variance) ** 2 if seed_variance else np.inf
    return float(stats.t.ppf((1 + level) / 2, degrees) * variance**0.5)
