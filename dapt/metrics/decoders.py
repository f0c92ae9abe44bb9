"""Decoders convert a model's outputs to label indices. A predictor stores its decoder."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from dapt.metrics.scores import compute_micro_scores
from data_tools.common.ragged import Array

BOOST_CANDIDATES = (1.0, 1.25, 1.5, 2.0, 2.5, 3.0)


class Decoder(BaseModel):
    """An immutable decision rule."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def decode_scores(self, outputs: Array) -> Array:
        """Return (targets,) label indices from (targets, labels) probabilities, or from indices."""
        return outputs.argmax(1) if outputs.ndim == 2 else outputs

    def fit_decision_rule(self, labels: Array, outputs: Array) -> Self:
        """Return a decoder whose parameters are tuned on `labels` and `outputs`."""
        return self


class ArgmaxDecoder(Decoder):
    """The most probable label."""

    kind: Literal["argmax"] = "argmax"


class ThresholdDecoder(Decoder):
    """The second of two labels if its probability is at least `threshold`."""

    kind: Literal["threshold"] = "threshold"
    threshold: float = 0.5

    def decode_scores(self, outputs: Array) -> Array:
        return (outputs[:, 1] >= self.threshold).astype(np.int64)

    def fit_decision_rule(self, labels: Array, outputs: Array) -> Self:
        """Maximize F1, with a threshold halfway between two consecutive probabilities."""
        if labels.min() == labels.max() or not np.isfinite(outputs).all():
            return self
        from sklearn.metrics import precision_recall_curve

        precision, recall, thresholds = precision_recall_curve(labels, outputs[:, 1])
        best = np.argmax((precision * recall / np.maximum(precision + recall, 1e-9))[:-1])
        lower = float(thresholds[best - 1]) if best else 0
        return self.model_copy(update={"threshold": (float(thresholds[best]) + lower) / 2})


class MultiLabelDecoder(Decoder):
    """Every label whose probability is at least `threshold`, as (targets, labels) indicators."""

    kind: Literal["multi_label"] = "multi_label"
    threshold: float = 0.5

    def decode_scores(self, outputs: Array) -> Array:
        return (outputs >= self.threshold).astype(np.int64)

    def fit_decision_rule(self, labels: Array, outputs: Array) -> Self:
        """Maximize micro F1."""
        pairs = np.stack([1 - outputs.ravel(), outputs.ravel()], 1)
        tuned = ThresholdDecoder(threshold=self.threshold).fit_decision_rule(labels.ravel(), pairs)
        return self.model_copy(update={"threshold": tuned.threshold})


class BoostDecoder(Decoder):
    """The most probable label, after multiplying that of every label but the first by `boost`."""

    kind: Literal["boost"] = "boost"
    boost: float = 1.0

    def decode_scores(self, outputs: Array) -> Array:
        factors = np.full(outputs.shape[1], self.boost)
        factors[0] = 1
        return (outputs * factors).argmax(1)

    def fit_decision_rule(self, labels: Array, outputs: Array) -> Self:
        """Maximize micro F1 over `BOOST_CANDIDATES`."""

        def compute_f1(decoder: Self) -> float:
            return compute_micro_scores(labels, decoder.decode_scores(outputs))["f1"]

        candidates = (self.model_copy(update={"boost": boost}) for boost in BOOST_CANDIDATES)
        return max(candidates, key=compute_f1)


AnyDecoder = Annotated[
    ArgmaxDecoder | ThresholdDecoder | MultiLabelDecoder | BoostDecoder, Field(discriminator="kind")
]
