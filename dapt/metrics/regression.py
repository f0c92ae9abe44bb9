"""The metric of a real-valued score."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dapt.metrics.base import Metric
from dapt.metrics.scores import compute_correlation
from data_tools.common.ragged import Array


@dataclass(frozen=True, kw_only=True)
class RegressionMetric(Metric):
    """Correlations and errors, from (targets,) scores and (targets, 1) predictions."""

    primary_score: str = "spearman"
    comparison_score: ClassVar[str] = "Spearman"

    def compute_scores(self, labels: Array, outputs: Array) -> dict[str, float]:
        errors, unit_ids = outputs[:, 0].astype(float) - labels, np.zeros(len(labels), np.int64)
        moments = {
            "spearman": self.count_outcomes(labels, outputs, unit_ids),
            "pearson": _sum_moments(labels, outputs[:, 0], unit_ids),
        }
        scores = {name: float(compute_correlation(sums[0, 0])) for name, sums in moments.items()}
        return scores | {"mae": float(abs(errors).mean()), "rmse": float(np.mean(errors**2) ** 0.5)}

    def count_outcomes(self, labels: Array, outputs: Array, unit_ids: Array) -> Array:
        """Return the (units, 1, 6) moments of the ranks, which are additive as counts are."""
        return _sum_moments(_rank_values(labels), _rank_values(outputs[:, 0]), unit_ids)


def _rank_values(values: Array) -> Array:
    """Ties get their mean rank. The deployed package has no SciPy."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / len(values)


def _sum_moments(first: Array, second: Array, unit_ids: Array) -> Array:
    x, y = (
        values - values.mean(dtype=float) for values in (first.astype(float), second.astype(float))
    )
    columns = np.ones_like(x), x, y, x * x, y * y, x * y
    return np.stack([np.bincount(unit_ids, column) for column in columns], 1)[:, None]
