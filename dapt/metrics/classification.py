"""The metric of one label for each text, pair or reply."""

from dataclasses import dataclass

import numpy as np

from dapt.metrics.base import Metric
from dapt.metrics.decoders import ThresholdDecoder
from dapt.metrics.scores import compute_class_scores, compute_micro_scores, compute_roc_auc
from data_tools.common.ragged import Array


@dataclass(frozen=True, kw_only=True)
class ClassificationMetric(Metric):
    """Accuracy and macro F1 from (targets, labels) probabilities.

    Attributes:
        has_positive: Whether the second of two labels is the positive one, for F1 and AUC.
        class_weights: The loss weight of each label, if the loss has any.
    """

    primary_score: str = "macro_f1"
    has_positive: bool = False
    class_weights: list[float] | None = None

    def compute_scores(self, labels: Array, outputs: Array) -> dict[str, float]:
        predictions = self.decoder.decode_scores(outputs)
        by_class = compute_class_scores(labels, predictions)
        macro_f1 = np.mean([by_class[index]["f1"] for index in np.union1d(labels, predictions)])
        scores = super().compute_scores(labels, outputs) | {"macro_f1": float(macro_f1)}
        if self.has_positive and isinstance(self.decoder, ThresholdDecoder):
            scores |= compute_micro_scores(labels, predictions)
            scores["threshold"] = self.decoder.threshold
            scores["f1_at_half"] = compute_micro_scores(labels, outputs[:, 1] >= 0.5)["f1"]
            if labels.min() != labels.max() and np.isfinite(outputs).all():
                scores["auc"] = compute_roc_auc(labels == 1, outputs[:, 1])
        return scores

    def count_outcomes(self, labels: Array, outputs: Array, unit_ids: Array) -> Array:
        counts = super().count_outcomes(labels, outputs, unit_ids)
        return counts[:, 1:] if self.primary_score == "f1" else counts

    def compute_loss(self, labels: Array, outputs: Array) -> float:
        """Return the mean cross-entropy of the probabilities, weighted as in training."""
        probabilities = outputs[np.arange(len(labels)), labels]
        losses = -np.log(probabilities.clip(min=np.finfo(np.float32).tiny), dtype=np.float64)
        return float(np.mean(losses * np.take(self.class_weights or [1], labels, mode="clip")))
