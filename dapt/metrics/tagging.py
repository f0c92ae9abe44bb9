"""The metrics of one tag for each token: punctuation marks and named entities."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dapt.metrics.base import Metric
from dapt.metrics.scores import compute_f1_scores, compute_mark_scores
from data_tools.common.ragged import Array
from data_tools.readers.annotations import Span, find_entity_spans
from data_tools.tokenization.tokens import MISALIGNED, MISALIGNED_COUNT_SHIFT


@dataclass(frozen=True, kw_only=True)
class PunctuationMetric(Metric):
    """Micro, macro and per-mark F1. Label 0 is no punctuation mark, and `marks` count from 1."""

    marks: Sequence[str]
    primary_score: str = "macro_f1"

    def compute_scores(self, labels: Array, outputs: Array) -> dict[str, float]:
        return compute_mark_scores(labels, self.decoder.decode_scores(outputs), self.marks)

    def count_outcomes(self, labels: Array, outputs: Array, unit_ids: Array) -> Array:
        return super().count_outcomes(labels, outputs, unit_ids)[:, 1:]


@dataclass(frozen=True, kw_only=True)
class EntityMetric(Metric):
    """The F1 of complete entities.

    Labels are (tokens, 3): the index in `tags`, 1 at a row's first token, and the corpus flags.
    A gold entity with a boundary inside a token counts, and no prediction matches it.
    """

    tags: Sequence[str]
    primary_score: str = "f1"

    def compute_scores(self, labels: Array, outputs: Array) -> dict[str, float]:
        counts = self.count_outcomes(labels, outputs, np.zeros(len(labels), np.int64))
        return compute_f1_scores(*counts.ravel().tolist())

    def count_outcomes(self, labels: Array, outputs: Array, unit_ids: Array) -> Array:
        gold_tags, starts_row, flags = labels.T
        gold = self._find_spans(gold_tags, starts_row)
        gold = {span for span in gold if not (flags[span[0] : span[1]] & MISALIGNED).any()}
        predicted = self._find_spans(self.decoder.decode_scores(outputs), starts_row)
        counts = np.zeros((unit_ids.max() + 1, 1, 3), np.int32)
        for column, spans in enumerate((gold, predicted, gold & predicted)):
            np.add.at(counts[:, 0, column], unit_ids[[start for start, *_ in spans]], 1)
        np.add.at(counts[:, 0, 0], unit_ids, flags >> MISALIGNED_COUNT_SHIFT)
        return counts

    def _find_spans(self, tag_indices: Array, starts_row: Array) -> set[Span]:
        # An entity does not continue across rows, so there an I is a B.
        names = np.array([self.tags, [re.sub("^I", "B", tag) for tag in self.tags]], object)
        return set(find_entity_spans(names[starts_row, tag_indices].tolist()))
