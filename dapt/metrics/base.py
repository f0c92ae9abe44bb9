"""The `Metric` interface, and the metrics that pretraining objectives use."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from dapt.metrics.decoders import ArgmaxDecoder, Decoder
from dapt.metrics.scores import compute_micro_scores
from data_tools.common.ragged import Array


@dataclass(frozen=True, kw_only=True)
class Metric:
    """Scores from the `labels` and `outputs` of an objective's `LossOutput`.

    Attributes:
        decoder: Converts outputs to label indices.
        tunes_decoder: Whether each validation tunes `decoder`.
        primary_score: The score that selects the best checkpoint. Only `loss` is minimized.
        baseline: The accuracy of chance. The default is that of the majority class.
    """

    decoder: Decoder = field(default_factory=ArgmaxDecoder)
    tunes_decoder: bool = False
    primary_score: str = "loss"
    baseline: float | None = None
    comparison_score: ClassVar[str] = "F1"
    """The name of the score that follows from `count_outcomes`."""

    def fit_decision_rule(self, labels: Array, outputs: Array) -> Self:
        """Return this metric with its decoder tuned on validation outputs, if `tunes_decoder`."""
        if not self.tunes_decoder:
            return self
        return replace(self, decoder=self.decoder.fit_decision_rule(labels, outputs))

    def compute_scores(self, labels: Array, outputs: Array) -> dict[str, float]:
        """Return scores by name for at least one target: here `accuracy` and `baseline`."""
        if labels.dtype.kind == "f":  # Soft labels and regression targets have no accuracy.
            return {}
        return {
            "accuracy": float(np.mean(self.decoder.decode_scores(outputs) == labels)),
            "baseline": self.baseline or float(np.bincount(labels).max() / len(labels)),
        }

    def count_outcomes(self, labels: Array, outputs: Array, unit_ids: Array) -> Array:
        """Return (units, classes, 3) counts of labels, predictions and true positives.

        `unit_ids` assigns each target to a unit of resampling. The counts are additive, and the
        mean F1 over their classes is the score that a comparison ranks by.
        """
        predictions = self.decoder.decode_scores(outputs)
        counts = np.zeros((unit_ids.max() + 1, outputs.shape[1], 3), np.int32)
        for column, classes in enumerate((labels, predictions, labels)):
            np.add.at(counts, (unit_ids, classes, column), column < 2 or labels == predictions)
        return counts


class DetectionMetric(Metric):
    """Adds the fraction of targets with label 1, as `replaced`, and the F1 of detecting them."""

    def compute_scores(self, labels: Array, outputs: Array) -> dict[str, float]:
        scores = super().compute_scores(labels, outputs) | {"replaced": float(labels.mean())}
        return scores | compute_micro_scores(labels, outputs[:, 1] > 0.5)
