"""The pipeline of a set of labels for each text."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np

from dapt.inference.pipelines.classification import ClassificationPipeline
from dapt.metrics.multi_label import MultiLabelMetric
from dapt.metrics.scores import compute_f1_scores
from data_tools.common.errors import UserError
from data_tools.common.labels import encode_label_lists
from data_tools.common.ragged import Array
from data_tools.corpus import Corpus


class MultiLabelPipeline(ClassificationPipeline):
    """Results have `labels` and `probabilities`, which are None for an empty text."""

    result_fields = ("labels", "probabilities")

    def format_outputs(self, outputs: Array) -> Iterator[dict[str, Any]]:
        names, predictions = self.spec.labels, self.spec.decoder.decode_scores(outputs).tolist()
        for is_predicted, probabilities in zip(predictions, outputs.tolist(), strict=True):
            by_label = dict(zip(names, probabilities, strict=True))
            yield {"labels": list(compress(names, is_predicted)), "probabilities": by_label}

    def encode_labels(self, corpus: Corpus, segments: Array) -> Array:
        indicators = encode_label_lists(corpus.label_names, self.spec.labels, corpus.name)
        return indicators[corpus.label[segments]]

    def find_errors(self, labels: Array, outputs: Array) -> Iterator[tuple[int, dict[str, Any]]]:
        names, predictions = self.spec.labels, self.spec.decoder.decode_scores(outputs)
        confidences = np.where(predictions != labels, abs(outputs - labels), 0).max(1)
        for index in np.flatnonzero((predictions != labels).any(1)).tolist():
            gold, predicted = (list(compress(names, side[index])) for side in (labels, predictions))
            probability = float(confidences[index])
            yield index, {"label": gold, "predicted": predicted, "probability": probability}

    def build_report(self, labels: Array, outputs: Array) -> dict[str, Any]:
        if not labels.any():
            raise UserError("There is nothing to score: no row of the input has a label.")
        metric = MultiLabelMetric(decoder=self.spec.decoder)
        (counts,) = metric.count_outcomes(labels, outputs, np.zeros(len(labels), np.int64)).tolist()
        by_label = {
            name: compute_f1_scores(*row) | {"count": row[0]}
            for name, row in zip(self.spec.labels, counts, strict=True)
        }
        return {"count": len(labels), **metric.compute_scores(labels, outputs), "labels": by_label}
