"""Precision, recall, F1 and AUC, fast enough for every logged step."""

from collections.abc import Sequence

import numpy as np

from data_tools.common.ragged import Array


def compute_f1_scores(
    label_count: int, prediction_count: int, true_positives: int
) -> dict[str, float]:
    """Return `precision`, `recall` and `f1`. Each is 0 where its denominator is."""
    return {
        "precision": true_positives / max(prediction_count, 1),
        "recall": true_positives / max(label_count, 1),
        "f1": 2 * true_positives / max(prediction_count + label_count, 1),
    }


def compute_micro_scores(labels: Array, predictions: Array) -> dict[str, float]:
    """Return micro precision, recall and F1 over all label indices except 0."""
    arrays = labels, predictions, (labels == predictions) & (labels > 0)
    return compute_f1_scores(*(int(np.count_nonzero(array)) for array in arrays))


def compute_class_scores(
    labels: Array, predictions: Array, class_count: int = 0
) -> list[dict[str, float]]:
    """Return the precision, recall and F1 of each label index, for `class_count` at least."""
    class_count = max(class_count, labels.max(initial=0) + 1, predictions.max(initial=0) + 1)
    arrays = labels, predictions, labels[labels == predictions]
    counts = (np.bincount(array, minlength=class_count).tolist() for array in arrays)
    return list(map(compute_f1_scores, *counts))


def compute_roc_auc(is_positive: Array, scores: Array) -> float:
    """Return the Mann-Whitney statistic. scikit-learn's takes as long as a small GPU step."""
    negatives, positives = np.sort(scores[~is_positive]), scores[is_positive]
    below, not_above = negatives.searchsorted(positives), negatives.searchsorted(positives, "right")
    return float((below + not_above).mean() / (2 * len(negatives)))


def compute_correlation(moments: Array) -> Array:
    """Return Pearson's r from (..., 6) sums of 1, x, y, x², y² and xy, or 0 for a constant."""
    count, x, y, xx, yy, xy = np.moveaxis(moments.astype(float), -1, 0)
    variances = (count * xx - x * x).clip(min=0) * (count * yy - y * y).clip(min=0)
    return np.where(variances > 0, count * xy - x * y, 0) / np.sqrt(variances).clip(min=1e-300)


def compute_mark_scores(
    labels: Array, predictions: Array, marks: Sequence[str]
) -> dict[str, float]:
    """Return micro and macro scores, and those of each of `marks` that occurs or is predicted.

    Index 0 is the absence of a punctuation mark, and is not scored. `marks` count from 1.
    """
    scores = compute_micro_scores(labels, predictions)
    by_class = compute_class_scores(labels, predictions)
    by_mark = {marks[i - 1]: by_class[i] for i in np.union1d(labels, predictions).tolist() if i}
    for name in list(scores):
        total = sum(mark_scores[name] for mark_scores in by_mark.values())
        scores[f"macro_{name}"] = total / max(len(by_mark), 1)
    for mark, mark_scores in by_mark.items():
        scores |= {f"{name}_{mark}": value for name, value in mark_scores.items()}
    return scores
