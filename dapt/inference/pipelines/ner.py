"""The pipeline of named entities, as character spans of the input."""

from collections.abc import Iterable, Iterator
from heapq import nlargest
from operator import itemgetter
from typing import Any

import numpy as np

from dapt.inference.pipelines.base import Pipeline, add_input_fields
from dapt.metrics.scores import compute_f1_scores
from data_tools.common.errors import UserError
from data_tools.common.labels import match_labels
from data_tools.common.records import Record, get_single_text, split_into_blocks
from data_tools.corpus.entity_boundaries import find_gold_entities
from data_tools.readers.annotations import Span, find_entity_spans
from data_tools.readers.cleaning import select_labelled_rows


class EntityPipeline(Pipeline):
    """Results have `entities`. Evaluation compares them with the file's own character spans."""

    def predict_records(
        self, records: Iterable[Record], with_input: bool = False
    ) -> Iterator[dict[str, Any]]:
        for record, spans in self._find_entities(records):
            result = {"row": record.row, "entities": _format_entities(record, spans)}
            yield add_input_fields(result, record.get_input_fields(0)) if with_input else result

    def evaluate_records(self, records: Iterable[Record], error_count: int) -> dict[str, Any]:
        types = list(dict.fromkeys(tag[2:] for tag in self.spec.labels if tag[2:]))
        counts, row_count = {name: np.zeros(3, np.int64) for name in types}, 0
        tagged = filter(None, (select_labelled_rows(record, ()) for record in records))
        errors: list[dict[str, Any]] = []
        for record, confidences in self._find_entities(tagged):
            gold, predicted = _read_gold_entities(record, types), set(confidences)
            for column, spans in enumerate((gold, predicted, gold & predicted)):
                for *_, name in spans:
                    counts[name][column] += 1
            if error_count and gold != predicted:
                spurious = predicted - gold
                error: dict[str, Any] = {"line": record.line, "texts": record.texts}
                error["missed"] = _format_entities(record, gold - predicted)
                error["spurious"] = _format_entities(record, spurious)
                error["probability"] = max(map(confidences.__getitem__, spurious), default=0.0)
                errors = nlargest(error_count, [*errors, error], key=itemgetter("probability"))
            row_count += 1
        if not row_count:
            raise UserError("There is nothing to score: the input has no tagged text.")
        by_label = {
            n: compute_f1_scores(*c.tolist()) | {"count": int(c[0])} for n, c in counts.items()
        }
        report = compute_f1_scores(*np.sum(list(counts.values()), 0).tolist())
        return {**report, "labels": by_label} | ({"errors": errors} if error_count else {})

    def _find_entities(
        self, records: Iterable[Record]
    ) -> Iterator[tuple[Record, dict[Span, float]]]:
        """Yield each entity with its least probable tag's probability. A CRF's is always 1."""
        for block in split_into_blocks(records):
            results = self.compute_token_outputs([get_single_text(r, "ner") for r in block])
            for record, (offsets, outputs) in zip(block, results, strict=True):
                indices = self.spec.decoder.decode_scores(outputs).tolist()
                spans = find_entity_spans([self.spec.labels[index] for index in indices])
                best = outputs.max(1) if outputs.ndim == 2 else np.ones(len(outputs))
                entities = {
                    (int(offsets[a, 0]), int(offsets[b - 1, 1]), name): float(best[a:b].min())
                    for a, b, name in spans
                }
                yield record, entities


def _read_gold_entities(record: Record, types: list[str]) -> set[Span]:
    gold, entities = set(), find_gold_entities(record)
    indices = match_labels([label for *_, label in entities], types)
    for (start, end, label), index in zip(entities, indices, strict=True):
        if index is None:
            raise UserError(
                f"{record.location} has the label '{label}', which is not among the labels of "
                f"training ({', '.join(types[:20])})."
            )
        gold.add((start, end, types[index]))
    return gold


def _format_entities(record: Record, spans: Iterable[Span]) -> list[dict[str, Any]]:
    return [
        {"text": record.texts[0][start:end], "label": label, "start": start, "end": end}
        for start, end, label in sorted(spans)
    ]
