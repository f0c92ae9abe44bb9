"""The `Operation` of each endpoint: one call of a predictor on several requests' inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from more_itertools import split_into

from dapt.inference.inputs import convert_to_records
from dapt.inference.predictor import Predictor
from data_tools.common.records import assign_row_indices

Requests = Sequence[list[Any]]


@dataclass(frozen=True)
class Predict:
    predictor: Predictor

    def run_requests(self, requests: Requests) -> list[Any]:
        """A dialogue has a result for each reply, and `row` counts within each request."""
        groups = [list(convert_to_records(inputs)) for inputs in requests]
        counts = [sum(len(record.rows) for record in group) for group in groups]
        results = self.predictor.pipeline.predict_records(assign_row_indices(chain(*groups)))
        return [
            [result | {"row": row} for row, result in enumerate(part)]
            for part in split_into(list(results), counts)
        ]


@dataclass(frozen=True)
class Punctuate:
    predictor: Predictor
    correct: bool
    confidence: float | None

    def run_requests(self, requests: Requests) -> list[Any]:
        texts = self.predictor.punctuate(list(chain(*requests)), self.correct, self.confidence)
        return list(split_into(texts, map(len, requests)))


@dataclass(frozen=True)
class Search:
    predictor: Predictor
    top_k: int

    def run_requests(self, requests: Requests) -> list[Any]:
        results = self.predictor.search_intents(list(chain(*requests)), self.top_k)
        return [
            [result | {"row": row} for row, result in enumerate(part)]
            for part in split_into(results, map(len, requests))
        ]


@dataclass(frozen=True)
class Embed:
    predictor: Predictor

    def run_requests(self, requests: Requests) -> list[Any]:
        embeddings = self.predictor.embed_texts(list(chain(*requests)))
        return list(split_into(embeddings.tolist(), map(len, requests)))
