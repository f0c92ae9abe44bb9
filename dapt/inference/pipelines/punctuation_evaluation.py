"""The scores of punctuation restoration and correction, on the text that a user would get."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from heapq import nlargest
from operator import itemgetter
from typing import Any

import numpy as np

from dapt.metrics.scores import compute_mark_scores
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array
from data_tools.common.records import Record, split_into_blocks
from data_tools.punctuation.edits import Corruption, Edit, apply_edits, corrupt_marks
from data_tools.punctuation.marks import NO_MARK, MarkSet
from data_tools.punctuation.pieces import FindEdits

CONTEXT = 15  # Characters on each side of an error.
SCORE_NAMES = ("precision", "recall", "f1")


class _ErrorList:
    """The `count` wrong marks of the highest confidence. A missed mark has none, and comes last."""

    def __init__(self, marks: MarkSet, count: int) -> None:
        self.marks, self.count, self.errors = marks, count, list[dict[str, Any]]()

    def add_result(self, gold_text: str, text: str, edits: list[Edit]) -> str:
        """Return `text` with `edits` applied, after comparing that with `gold_text`."""
        result, marks = apply_edits(text, edits), self.marks
        if not self.count:
            return result
        gold, predicted = marks.index_by_position(gold_text), marks.index_by_position(result)
        offsets = [offset for offset, character in enumerate(text) if marks.is_content(character)]
        confidences = {bisect_left(offsets, edit.position): edit.confidence for edit in edits}
        for position in sorted(gold.keys() | predicted.keys()):
            if gold.get(position) != predicted.get(position):
                end = offsets[position - 1] + 1 if 0 < position <= len(offsets) else 0
                texts = text[max(end - CONTEXT, 0) : end], text[end : end + CONTEXT]
                error: dict[str, Any] = {"texts": list(texts), "label": gold.get(position, NO_MARK)}
                error["predicted"] = predicted.get(position, NO_MARK)
                self.errors.append(error | {"probability": confidences.get(position, 0.0)})
        self.errors = nlargest(self.count, self.errors, key=itemgetter("probability"))
        return result

    def build_report(self) -> dict[str, Any]:
        return {"errors": self.errors} if self.count else {}


def score_restoration(
    find_edits: FindEdits, marks: MarkSet, records: Iterable[Record], error_count: int
) -> dict[str, Any]:
    """Remove and restore the marks. Lines are joined, so that their ends reveal no mark."""
    errors = _ErrorList(marks, error_count)
    versions = (
        (text, errors.add_result(text, stripped, edits))
        for text in map(" ".join, _read_blocks(records))
        for stripped, edits in find_edits([marks.strip_marks(text)])
    )
    labels, predictions = align_marks(versions, marks)
    return _build_report(labels, predictions, marks) | errors.build_report()


def score_correction(
    find_edits: FindEdits,
    marks: MarkSet,
    records: Iterable[Record],
    corruption: Corruption,
    error_count: int,
) -> dict[str, Any]:
    """Corrupt and correct the marks, and compare both versions with the original."""
    rng, errors = np.random.default_rng(0), _ErrorList(marks, error_count)

    def iterate_versions() -> Iterator[tuple[str, str, str]]:
        for block in _read_blocks(records):
            results = find_edits([corrupt_marks(line, marks, corruption, rng) for line in block])
            for line, (corrupted_line, edits) in zip(block, results, strict=True):
                yield line, corrupted_line, errors.add_result(line, corrupted_line, edits)

    labels, corrupted, corrected = align_marks(iterate_versions(), marks)
    is_error, is_intact = corrupted != labels, (corrupted == labels) & (labels > 0)
    uncorrected_scores = compute_mark_scores(labels, corrupted, marks.marks)
    return _build_report(labels, corrected, marks) | {
        "uncorrected_f1": uncorrected_scores["f1"],
        "uncorrected_macro_f1": uncorrected_scores["macro_f1"],
        "errors_fixed": _compute_ratio(is_error & (corrected == labels), is_error),
        "good_marks_broken": _compute_ratio(is_intact & (corrected != labels), is_intact),
        "edits_per_mark": _compute_ratio(corrected != corrupted, corrupted > 0),
        **errors.build_report(),
    }


def align_marks(versions: Iterable[tuple[str, ...]], marks: MarkSet) -> Array:
    """Return (versions, positions) label indices, at each position where any version has a mark.

    Each item of `versions` has the same text with different marks, and the gold ones first.
    """
    indices = {mark: index for index, mark in enumerate(marks.marks, 1)}
    columns = []
    for texts in versions:
        by_version = [marks.index_by_position(text) for text in texts]
        for position in set().union(*by_version):
            columns.append([indices.get(version.get(position, ""), 0) for version in by_version])
    if not any(column[0] for column in columns):
        raise UserError(f"There is nothing to score: the text has none of {' '.join(marks.marks)}.")
    return np.array(columns).T


def _read_blocks(records: Iterable[Record]) -> Iterator[tuple[str, ...]]:
    return split_into_blocks(text for record in records for text in record.punctuated_texts)


def _build_report(labels: Array, predictions: Array, marks: MarkSet) -> dict[str, Any]:
    scores = compute_mark_scores(labels, predictions, marks.marks)
    by_mark = {
        mark: {name: scores.pop(f"{name}_{mark}") for name in SCORE_NAMES}
        | {"count": int(np.count_nonzero(labels == index))}
        for index, mark in enumerate(marks.marks, 1)
        if f"f1_{mark}" in scores
    }
    return {"count": int(np.count_nonzero(labels)), **scores, "labels": by_mark}


def _compute_ratio(numerator_mask: Array, denominator_mask: Array) -> float:
    return int(numerator_mask.sum()) / max(int(denominator_mask.sum()), 1)
