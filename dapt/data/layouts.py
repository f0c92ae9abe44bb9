"""The conversion of records to rows of at most `max_length` tokens.

Unlabelled text that does not fit continues in further rows. A labelled text must stay in one
row with its label, so it is truncated, and the caller reports how often.
"""

from typing import Literal

import numpy as np

from dapt.data.rows import Rows
from data_tools.common.errors import UserError
from data_tools.common.ragged import (
    Array,
    expand_ranges,
    get_segment_ids,
    get_segment_offsets,
    get_start_offsets,
)
from data_tools.common.records import RecordType
from data_tools.corpus import Corpus
from data_tools.tokenization.tokens import WORD_START

Layout = Literal["single", "pair", "dialogue", "document"]
Truncation = Literal["head", "head_and_tail"]
"""The part of an overlong labelled text that is kept. Format 1 has `head`."""
MAX_WORD_LENGTH = 16
RECORD_TYPE_NAMES = {
    RecordType.TEXT: "single texts",
    RecordType.PAIR: "pairs",
    RecordType.DIALOGUE: "dialogues",
}


def build_rows(corpus: Corpus, layout: Layout, max_length: int, labelled: bool) -> Rows:
    """Return the rows of `corpus`. If `labelled`, texts are truncated and keep their order."""
    capacity = max_length - 2
    if layout == "document":
        first = corpus.first_segment
        rows = Rows.from_single_pieces(corpus.start[first], corpus.record_token_counts, first)
        return _split_long_rows(corpus, rows, capacity)
    if layout == "single":
        rows = _build_segment_rows(corpus)
        if labelled:
            return Rows(rows.start, rows.length.clip(max=capacity), rows.segment, rows.piece_count)
        return _split_long_rows(corpus, rows, capacity)
    rows = (_build_pair_rows if layout == "pair" else _build_dialogue_rows)(corpus, max_length)
    if labelled:
        return rows
    rows = rows.select_rows(np.flatnonzero(rows.count_tokens() > rows.piece_count + 1))
    remainder = _split_long_rows(corpus, _build_remainder_rows(corpus, rows), capacity)
    return Rows.concatenate(rows, remainder)


def check_record_types(corpus: Corpus, layout: Layout, consumer: str) -> None:
    """Raise `UserError` unless every record of `corpus` gives labelled rows in `layout`."""
    needs_single = layout == "single"
    if len(invalid := corpus.kind[(corpus.kind == RecordType.TEXT) != needs_single]):
        raise UserError(
            f"{consumer} needs {'single texts' if needs_single else 'pairs or dialogues'}, but "
            f"{corpus.name} has {RECORD_TYPE_NAMES[invalid[0]]}. "
            "Set 'text' to the column, or the two columns, to read."
        )


def find_max_row_length(corpus: Corpus) -> int:
    """Return the length of the longest row of one text, or of a question and one reply."""
    lengths, starts = corpus.length[corpus.segments], get_start_offsets(corpus.segment_count)
    first_lengths = lengths[starts]
    lengths[starts] = -1  # Cancels the second [SEP] of a single text.
    return int((first_lengths + np.maximum.reduceat(lengths, starts) + 3).max(initial=0))


def truncate_pair(first: Array, second: Array, capacity: int) -> tuple[Array, Array]:
    """Return the lengths `first` and `second`, truncated longest first to a sum of `capacity`.

    The rule is symmetric, so that the lengths do not reveal the order of the texts.
    """

    def truncate_length(length: Array, other_length: Array) -> Array:
        half = capacity // 2 + capacity % 2 * (length > other_length)
        return np.minimum(length, np.maximum(half, capacity - other_length))

    return truncate_length(first, second), truncate_length(second, first)


def _build_segment_rows(corpus: Corpus) -> Rows:
    segments = corpus.segments
    return Rows.from_single_pieces(corpus.start[segments], corpus.length[segments], segments)


def _split_long_rows(corpus: Corpus, rows: Rows, capacity: int) -> Rows:
    """Drop empty one-piece rows, and split long ones at word boundaries into similar lengths."""
    fits = (rows.length > 0) & (rows.length <= capacity)
    parts = []
    for row in np.flatnonzero(rows.length > capacity):
        start = int(rows.start[row])
        end = start + int(rows.length[row])
        while end - start > capacity:
            remaining_part_count = -((start - end) // capacity)
            split = start - (start - end) // remaining_part_count
            preceding_flags = corpus.flags[split : max(start, split - MAX_WORD_LENGTH) : -1]
            split -= int((preceding_flags & WORD_START).argmax())
            parts.append((start, split - start))
            start = split
        parts.append((start, end - start))
    starts, lengths = np.array(parts, np.int64).reshape(-1, 2).T
    segments = np.searchsorted(corpus.start, starts, "right") - 1
    return Rows.concatenate(
        Rows.from_single_pieces(rows.start[fits], rows.length[fits], rows.segment[fits]),
        Rows.from_single_pieces(starts, lengths.astype(np.int32), segments),
    )


def _build_pair_rows(corpus: Corpus, max_length: int) -> Rows:
    """Pair a question with each of its replies, and a document's consecutive lines."""
    is_text, counts = corpus.kind == RecordType.TEXT, corpus.segment_count
    pair_counts = np.where(is_text, (counts + 1) // 2 * (counts > 1), counts - 1)
    records, offsets = get_segment_ids(pair_counts), get_segment_offsets(pair_counts)
    in_document = is_text[records]
    second = np.where(in_document, np.minimum(2 * offsets + 1, counts[records] - 1), offsets + 1)
    first = np.where(in_document, second - 1, 0)
    segments = np.stack([first, second], 1) + corpus.first_segment[records, None]
    first_lengths, second_lengths = corpus.length[segments].T
    lengths = np.stack(truncate_pair(first_lengths, second_lengths, max_length - 3), 1)
    segments = segments.ravel()
    return Rows(corpus.start[segments], lengths.ravel(), segments, np.full(len(records), 2))


def _build_dialogue_rows(corpus: Corpus, max_length: int) -> Rows:
    """A long dialogue continues in further rows, each with the question, so no reply is lost."""
    counts = corpus.segment_count
    fits = corpus.record_token_counts + counts + 1 <= max_length
    records = np.flatnonzero(fits & (counts > 1))
    segments = expand_ranges(corpus.first_segment[records], counts[records])
    short_rows = Rows(corpus.start[segments], corpus.length[segments], segments, counts[records])

    pieces: list[tuple[int, int]] = []
    piece_counts: list[int] = []
    for record in np.flatnonzero(~fits & (counts > 1)):
        question = int(corpus.first_segment[record])
        lengths = corpus.length[question : question + counts[record]]
        question_length = int(truncate_pair(lengths[0], lengths[1:].max(), max_length - 3)[0])
        reply_lengths = lengths[1:].clip(max=max_length - 3 - question_length).tolist()
        remaining_capacity = 0
        for reply, length in enumerate(reply_lengths, question + 1):
            if length + 1 > remaining_capacity:
                pieces.append((question, question_length))
                piece_counts.append(1)
                remaining_capacity = max_length - 2 - question_length
            pieces.append((reply, length))
            piece_counts[-1] += 1
            remaining_capacity -= length + 1
    segments, lengths = np.array(pieces, np.int64).reshape(-1, 2).T
    long_rows = Rows(corpus.start[segments], lengths, segments, np.array(piece_counts, np.int32))
    rows = Rows.concatenate(short_rows, long_rows)
    return rows.select_rows(np.argsort(rows.segment[rows.first_piece], kind="stable"))


def _build_remainder_rows(corpus: Corpus, rows: Rows) -> Rows:
    """Return the text that `rows` omit: unpaired segments, and the ends of truncated ones."""
    used = np.zeros(len(corpus.length), np.int32)
    np.maximum.at(used, rows.segment, rows.length.astype(np.int32))
    segments = corpus.segments
    used = used[segments]
    starts, lengths = corpus.start[segments] + used, corpus.length[segments] - used
    return Rows.from_single_pieces(starts, lengths, segments)
