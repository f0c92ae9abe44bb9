"""The metric of a set of labels for each text."""

from dataclasses import dataclass

import numpy as np

from dapt.metrics.base import Metric
from dapt.metrics.scores import compute_f1_scores
from data_tools.common.ragged import Array


@dataclass(frozen=True, kw_only=True)
class MultiLabelMetric(Metric):
    """Micro and macro F1, and the `accuracy` of complete sets. Arrays are (targets, labels)."""

    primary_score: str = "f1"

    def compute_scores(self, labels: Array, outputs: Array) -> dict[str, float]:
        (counts,) = self.count_outcomes(labels, outputs, np.zeros(len(labels), np.int64))
        by_label = [compute_f1_scores(*row)["f1"] for row in counts.tolist() if any(row)]
        accuracy = (self.decoder.decode_scores(outputs) == labels).all(1).mean()
        scores = {"macro_f1": float(np.mean(by_label or [0])), "accuracy": float(accuracy)}
        return compute_f1_scores(*counts.sum(0).tolist()) | scores

    def count_outcomes(self, labels: Array, outputs: Array, unit_ids: Array) -> Array:
        gold, predicted = labels > 0, self.decoder.decode_scores(outputs) > 0
        counts = np.zeros((unit_ids.max() + 1, labels.shape[1], 3), np.int32)
        np.add.at(counts, unit_ids, np.stack([gold, predicted, gold & predicted], 2))
        return counts
