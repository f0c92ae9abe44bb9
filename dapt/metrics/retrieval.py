"""The metric of a bi-encoder: whether each text's nearest neighbor is one of its positives."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dapt.metrics.base import Metric
from data_tools.common.ragged import Array

# The columns of a text's label. Two texts are related if any of their keys are equal.
KEYS, IS_ANCHOR, IS_CANDIDATE = slice(0, 2), 2, 3
MAX_MATRIX_ELEMENTS = 1 << 22


def relate_texts(labels: Any, indices: Any, anchors: slice = slice(None)) -> tuple[Any, Any]:
    """Return (anchors, texts) masks of the positives and the negatives of each text in `anchors`.

    `labels` is (texts, 4), and `indices` is `arange(texts)`. Both are arrays, or both tensors.
    """
    keys = labels[:, KEYS]
    is_related = (keys[anchors, :1] == keys[:, 0]) | (keys[anchors, :1] == keys[:, 1])
    is_related |= (keys[anchors, 1:] == keys[:, 0]) | (keys[anchors, 1:] == keys[:, 1])
    is_compared = (labels[anchors, IS_ANCHOR, None] > 0) & (labels[:, IS_CANDIDATE] > 0)
    is_compared &= indices[anchors, None] != indices
    return is_compared & is_related, is_compared & ~is_related


@dataclass(frozen=True, kw_only=True)
class NearestNeighborMetric(Metric):
    """`recall_at_1` from (texts, hidden size) embeddings, over the anchors that have a positive."""

    primary_score: str = "recall_at_1"
    comparison_score: ClassVar[str] = "Recall@1"

    def compute_scores(self, labels: Array, outputs: Array) -> dict[str, float]:
        counts = self.count_outcomes(labels, outputs, np.zeros(len(labels), np.int64))
        anchor_count, _, hit_count = counts.ravel().tolist()
        return {"recall_at_1": hit_count / max(anchor_count, 1)}

    def count_outcomes(self, labels: Array, outputs: Array, unit_ids: Array) -> Array:
        """Each anchor has one label and one prediction, so the F1 of the counts is the recall."""
        counts, indices = np.zeros((unit_ids.max() + 1, 1, 3), np.int32), np.arange(len(labels))
        step = max(MAX_MATRIX_ELEMENTS // len(labels), 1)
        for anchors in (slice(start, start + step) for start in range(0, len(labels), step)):
            positives, negatives = relate_texts(labels, indices, anchors)
            similarities = np.where(positives | negatives, outputs[anchors] @ outputs.T, -np.inf)
            is_hit = np.take_along_axis(positives, similarities.argmax(1, keepdims=True), 1)
            has_positive = positives.any(1, keepdims=True)
            outcomes = np.hstack([has_positive, has_positive, is_hit])
            np.add.at(counts[:, 0], unit_ids[anchors], outcomes)
        return counts
