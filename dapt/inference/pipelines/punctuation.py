"""The pipeline that restores and corrects punctuation, as edits to the input string."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from dapt.inference.pipelines.base import Pipeline
from dapt.inference.pipelines.punctuation_correction import (
    DEFAULT_CONFIDENCE,
    select_corrections,
    select_final_mark,
)
from dapt.inference.pipelines.punctuation_evaluation import score_restoration
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array
from data_tools.common.records import Record, split_into_blocks
from data_tools.punctuation.edits import Edit
from data_tools.punctuation.english import adapt_to_english
from data_tools.punctuation.marks import (
    CLOSERS,
    PROTECTED,
    SENTENCE_ENDS,
    MarkSet,
    MarkSpan,
    can_remove,
    find_insertion_points,
)
from data_tools.readers.lines import is_valid_unicode


class PunctuationPipeline(Pipeline):
    """It changes punctuation marks only, and never inside a word, a number or a URL."""

    methods = ("punctuate",)

    @cached_property
    def marks(self) -> MarkSet:
        return self.spec.marks or MarkSet.from_definition(self.spec.labels[1:])

    @cached_property
    def label_texts(self) -> list[str]:
        """The text that each label index inserts."""
        return ["", *self.marks.marks]

    def predict_records(
        self, records: Iterable[Record], with_input: bool = False
    ) -> Iterator[dict[str, Any]]:
        raise UserError("This model predicts punctuation marks, not labels. Use `dapt punctuate`.")

    def evaluate_records(self, records: Iterable[Record], error_count: int) -> dict[str, Any]:
        return score_restoration(self.find_edits, self.marks, records, error_count)

    def find_edits(
        self,
        lines: Iterable[str],
        correct: bool = False,
        confidence: float | None = None,
        ends_sentences: bool = True,
    ) -> Iterator[tuple[str, list[Edit]]]:
        """Yield each line with its edits, which are all insertions unless `correct` is set.

        With `ends_sentences`, a line that lacks a final mark gets one that ends a sentence.
        """
        confidence = DEFAULT_CONFIDENCE if confidence is None else confidence
        for block in split_into_blocks(lines):
            results = self.compute_token_outputs(list(map(self.hide_marks, block)))
            for line, (offsets, probabilities) in zip(block, results, strict=True):
                if not len(offsets):
                    edits = []
                elif correct:
                    edits = self._find_corrections(line, offsets, probabilities, confidence)
                else:
                    edits = self._find_insertions(line, offsets, probabilities, ends_sentences)
                yield line, adapt_to_english(line, edits, self.marks)

    def hide_marks(self, line: str) -> str:
        """Return the model's input, which has the offsets of `line`."""
        if not is_valid_unicode(line):
            raise UserError("The text has an unpaired surrogate code point. Remove it.")
        return self.marks.replace_with_spaces(line)

    def _find_insertions(
        self, line: str, offsets: Array, probabilities: Array, ends_sentence: bool
    ) -> list[Edit]:
        labels = self.spec.decoder.decode_scores(probabilities)
        if ends_sentence:
            labels[-1] = select_final_mark(probabilities[-1], self.label_texts) or labels[-1]
        return [
            Edit(offset, "", self.label_texts[labels[i]], float(probabilities[i, labels[i]]))
            for i, offset in self._locate_insertions(line, offsets, np.flatnonzero(labels))
        ]

    def _find_corrections(
        self, line: str, offsets: Array, probabilities: Array, min_confidence: float
    ) -> list[Edit]:
        texts, spans = self.label_texts, defaultdict[int, list[MarkSpan]](list)
        protected = {i for match in PROTECTED.finditer(line) for i in range(*match.span())}
        for span in self.marks.find_spans(line):  # By the token before them.
            spans[int(np.searchsorted(offsets[:, 0], span.start)) - 1].append(span)
        spans.pop(-1, None)
        current = np.zeros(len(offsets), np.int64)
        current[list(spans)] = [texts.index(first.mark) for first, *_ in spans.values()]
        selected, confidences = select_corrections(current, probabilities, texts, min_confidence)
        is_changed = selected != current

        inserted = np.flatnonzero(is_changed & (current == 0))
        edits = [
            Edit(offset, "", texts[selected[token]], float(confidences[token]))
            for token, offset in self._locate_insertions(line, offsets, inserted)
        ]
        for token in np.flatnonzero(is_changed & (current > 0)).tolist():
            (span, *others), mark = spans[token], texts[selected[token]]
            # Such as ！？, or the marks of a title.
            is_deliberate = others or span.end - span.start > 1 or span.start in protected
            ends_line = token == len(selected) - 1 and span.mark in SENTENCE_ENDS
            if is_deliberate or (ends_line and not (mark and mark in SENTENCE_ENDS)):
                continue
            if mark or can_remove(line, span):
                edits.append(Edit(span.start, line[span.start], mark, float(confidences[token])))
        return sorted(edits)

    def _locate_insertions(
        self, line: str, offsets: Array, token_indices: Array
    ) -> Iterator[tuple[int, int]]:
        """Yield each of the tokens that a mark may follow, with the mark's character offset."""
        is_allowed = find_insertion_points(line, self.marks) if len(token_indices) else []
        for token in token_indices.tolist():
            # Spaces, accents, joiners and hidden marks can precede the next token.
            limit = offsets[token + 1, 0] if token + 1 < len(offsets) else len(line)
            offset = next((i for i in range(offsets[token, 1], limit + 1) if is_allowed[i]), None)
            if offset is not None:
                while offset < limit and line[offset] in CLOSERS and is_allowed[offset + 1]:
                    offset += 1
                yield token, offset
