"""The pipeline of one score for each text, pair or reply."""

from collections.abc import Iterator
from typing import Any

from dapt.inference.pipelines.classification import ClassificationPipeline
from dapt.metrics.regression import RegressionMetric
from data_tools.common.labels import parse_scores
from data_tools.common.ragged import Array
from data_tools.corpus import Corpus


class RegressionPipeline(ClassificationPipeline):
    """Results have `score`, which is None for an empty text."""

    result_fields, error_key = ("score",), "error"

    def format_outputs(self, outputs: Array) -> Iterator[dict[str, Any]]:
        return ({"score": score} for score in outputs[:, 0].tolist())

    def encode_labels(self, corpus: Corpus, segments: Array) -> Array:
        return parse_scores(corpus.label_names, corpus.name)[corpus.label[segments]]

    def find_errors(self, labels: Array, outputs: Array) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, pair in enumerate(zip(labels.tolist(), outputs[:, 0].tolist(), strict=True)):
            yield index, {"label": pair[0], "predicted": pair[1], "error": abs(pair[0] - pair[1])}

    def build_report(self, labels: Array, outputs: Array) -> dict[str, Any]:
        return {"count": len(labels), **RegressionMetric().compute_scores(labels, outputs)}
