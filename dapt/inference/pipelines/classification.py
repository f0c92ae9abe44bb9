"""The pipeline of one label for each text, pair or reply."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from heapq import nlargest
from operator import itemgetter
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from dapt.artifacts.predictor_spec import PredictorSpec
from dapt.data.layouts import check_record_types
from dapt.inference.pipelines.base import Pipeline, add_input_fields
from dapt.metrics.classification import ClassificationMetric
from dapt.metrics.scores import compute_class_scores
from data_tools.common.errors import UserError
from data_tools.common.labels import get_label_key
from data_tools.common.ragged import Array
from data_tools.common.records import Record, RecordType, split_into_blocks
from data_tools.corpus import Corpus
from data_tools.corpus.corpus_builder import build_corpus_in_memory
from data_tools.readers.cleaning import select_labelled_rows

log = logging.getLogger(__name__)
MAX_CONFUSION_LABELS = 500


class InputRow(NamedTuple):
    """A text, a pair or a reply. `row` is its index in the input."""

    record: Record
    text_index: int
    row: int
    is_truncated: bool = False

    @property
    def texts(self) -> list[str]:
        texts = self.record.texts
        return [texts[0], texts[self.text_index]] if self.text_index else texts

    @property
    def keys(self) -> dict[str, str]:
        return self.record.keys[self.text_index - 1] if self.record.keys else {}

    @property
    def ids(self) -> dict[str, str]:
        """The `qid` and `rid` of a reply, if its file has them."""
        return {key: value for key, value in self.keys.items() if key != "line"}


class ClassificationPipeline(Pipeline):
    """Results have `label`, `probability` and `probabilities`, which are None for an empty text."""

    result_fields: ClassVar[tuple[str, ...]] = ("label", "probability", "probabilities")
    error_key: ClassVar[str] = "probability"

    def format_outputs(self, outputs: Array) -> Iterator[dict[str, Any]]:
        """Yield the `result_fields` of each row."""
        predictions = self.spec.decoder.decode_scores(outputs).tolist()
        return map(partial(format_prediction, self.spec), predictions, outputs.tolist())

    def encode_labels(self, corpus: Corpus, segments: Array) -> Array:
        """Return the labels of `segments`, as the metric takes them."""
        return corpus.reindex_labels(self.spec.labels).label[segments]

    def find_errors(self, labels: Array, outputs: Array) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the index and the description of each wrong row. `error_key` ranks them."""
        names, predictions = self.spec.labels, self.spec.decoder.decode_scores(outputs)
        for index in np.flatnonzero(predictions != labels).tolist():
            error = {"label": names[labels[index]], "predicted": names[predictions[index]]}
            yield index, error | {"probability": float(outputs[index, predictions[index]])}

    def predict_records(
        self, records: Iterable[Record], with_input: bool = False
    ) -> Iterator[dict[str, Any]]:
        truncated_count = 0
        for block in _read_blocks(records):
            non_empty = [record for record in block if any(map(str.strip, record.texts))]
            rows, _, outputs = self._run_block(non_empty, labelled=False)
            pairs = zip(rows, self.format_outputs(outputs), strict=True)
            by_row = {pair[0].row: pair for pair in pairs}
            for row in list_input_rows(block):
                result = {"row": row.row, **row.ids, **dict.fromkeys(self.result_fields)}
                if all(map(str.strip, row.texts)):
                    row, fields = by_row[row.row]
                    result |= fields
                truncated_count += row.is_truncated
                result["truncated"] = row.is_truncated
                if with_input:
                    result = add_input_fields(result, row.record.get_input_fields(row.text_index))
                yield result
        self._report_truncation(truncated_count)

    def evaluate_records(self, records: Iterable[Record], error_count: int) -> dict[str, Any]:
        ignored_keys = tuple(map(get_label_key, self.spec.ignore_labels))
        has_lists = self.spec.pipeline == "multi_label"
        parts, errors = [], list[dict[str, Any]]()
        truncated_count = skipped_count = 0
        for block in _read_blocks(records):
            selected = filter(
                None, (select_labelled_rows(r, ignored_keys, has_lists) for r in block)
            )
            rows, labels, outputs = self._run_block(
                list(selected), "optional" if has_lists else True
            )
            parts += [(labels, outputs)] if rows else []
            truncated_count += sum(row.is_truncated for row in rows)
            skipped_count += len(list_input_rows(block)) - len(rows)
            for index, error in self.find_errors(labels, outputs) if error_count and rows else ():
                line = int(rows[index].keys.get("line", rows[index].record.line))
                errors.append({"line": line, "texts": rows[index].texts, **error})
            errors = nlargest(error_count, errors, key=itemgetter(self.error_key))
        if not parts:
            raise UserError("There is nothing to score: the input has no labelled rows.")
        self._report_truncation(truncated_count)
        report = self.build_report(*map(np.concatenate, zip(*parts, strict=True)))
        report |= {"truncated": truncated_count, "skipped": skipped_count}
        return report | ({"errors": errors} if error_count else {})

    def _run_block(
        self, records: list[Record], labelled: bool | Literal["optional"]
    ) -> tuple[list[InputRow], Array, Array]:
        """Return the rows of `records`, their labels if `labelled`, and their outputs."""
        if not (input_rows := list_input_rows(records)):
            return [], np.zeros(0, np.int32), np.zeros((0, len(self.spec.labels)), np.float32)
        corpus = build_corpus_in_memory(records, self.vocabulary, str(records[0].path), labelled)
        check_record_types(corpus, self.spec.rows, self.spec.objective_name)
        rows = self.build_rows(corpus)
        pieces = rows.find_labelled_pieces()
        expected_segments = np.flatnonzero(corpus.record_start_type <= RecordType.TEXT)
        is_aligned = np.array_equal(rows.segment[pieces], expected_segments)
        if not is_aligned or len(pieces) != len(input_rows):
            location = records[0].location
            raise RuntimeError(f"the model's rows differ from the input's, from {location} on")
        is_truncated = rows.count_missing_tokens(corpus) > 0
        # The question is part of each reply's row.
        is_truncated |= is_truncated[rows.first_piece].repeat(rows.piece_count)
        flags = zip(input_rows, is_truncated[pieces].tolist(), strict=True)
        input_rows = [row._replace(is_truncated=flag) for row, flag in flags]
        labels = self.encode_labels(corpus, expected_segments) if labelled else np.zeros(0)
        return input_rows, labels, self.compute_outputs(corpus, rows)

    def build_report(self, labels: Array, outputs: Array) -> dict[str, Any]:
        spec, label_count = self.spec, len(self.spec.labels)
        metric = ClassificationMetric(decoder=spec.decoder, has_positive=bool(spec.positive))
        predictions = spec.decoder.decode_scores(outputs)
        class_scores = compute_class_scores(labels, predictions, label_count)
        counts = np.bincount(labels, minlength=label_count).tolist()
        by_label = {
            name: scores | {"count": count}
            for name, scores, count in zip(spec.labels, class_scores, counts, strict=True)
        }
        report = {
            "count": len(labels),
            **metric.compute_scores(labels, outputs),
            "labels": by_label,
        }
        if spec.positive:
            report["positive"] = spec.positive
        if label_count <= MAX_CONFUSION_LABELS:
            confusion = np.zeros((label_count, label_count), int)
            np.add.at(confusion, (labels, predictions), 1)
            report["confusion"] = confusion.tolist()
        return report

    def _report_truncation(self, row_count: int) -> None:
        if row_count:
            log.warning("%d rows were truncated to %d tokens.", row_count, self.spec.max_length)


def format_prediction(
    spec: PredictorSpec, index: int, probabilities: list[float]
) -> dict[str, Any]:
    """Return the result fields for the predicted label `index`."""
    by_label = dict(zip(spec.labels, probabilities, strict=True))
    return {
        "label": spec.labels[index],
        "probability": probabilities[index],
        "probabilities": by_label,
    }


def _read_blocks(records: Iterable[Record]) -> Iterator[tuple[Record, ...]]:
    unanswered_count = 0
    for block in split_into_blocks(records):
        unanswered_count += sum(not record.rows for record in block)
        yield block
    if unanswered_count:
        log.warning("%d questions have no replies, and so no results.", unanswered_count)


def list_input_rows(records: Iterable[Record]) -> list[InputRow]:
    """Return each text, pair and reply of `records`."""
    return [
        InputRow(record, index, row)
        for record in records
        for index, row in enumerate(record.rows, record.kind != RecordType.TEXT)
    ]
