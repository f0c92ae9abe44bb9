"""The pipeline of one embedding for each text."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from dapt.inference.pipelines.base import Pipeline
from dapt.inference.retrieval.entries import build_faq
from dapt.metrics.retrieval import NearestNeighborMetric
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array
from data_tools.common.records import Record, split_into_blocks
from data_tools.corpus import Corpus


class EmbeddingPipeline(Pipeline):
    """A bi-encoder. Texts beyond `spec.max_length` are truncated."""

    methods: ClassVar[tuple[str, ...]] = ("embed_texts",)

    @cached_property
    def embedding_size(self) -> int:
        return int(self.embed_texts([""]).shape[1])

    def embed_texts(self, texts: Sequence[str]) -> Array:
        """Return (texts, hidden size) float32 embeddings with an L2 norm of 1."""
        parts = []
        for block in split_into_blocks(texts):
            tokens = self.vocabulary.tokenize_texts(block)
            corpus = Corpus.from_texts(tokens.ids, tokens.flags, tokens.counts)
            parts.append(self.compute_outputs(corpus, self.build_rows(corpus)))
        return np.concatenate(parts) if parts else np.zeros((0, self.embedding_size), np.float32)

    def predict_records(
        self, records: Iterable[Record], with_input: bool = False
    ) -> Iterator[dict[str, Any]]:
        raise UserError("This model gives embeddings. Use dapt embed, or dapt index for an FAQ.")

    def evaluate_records(self, records: Iterable[Record], error_count: int) -> dict[str, Any]:
        """Score how often a question's nearest other question has its intent."""
        faq = build_faq(records, "The input")
        if faq.intent_sizes.max() < 2:
            raise UserError("There is nothing to score: no intent of the input has two questions.")
        ones = np.ones_like(faq.intent_array)
        labels = np.stack([faq.intent_array, faq.intent_array, ones, ones], 1)
        scores = NearestNeighborMetric().compute_scores(labels, self.embed_texts(faq.questions))
        return {"count": len(labels), **scores}
