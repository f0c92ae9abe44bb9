"""Rows as references into a corpus. No token is copied until a batch is built."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from data_tools.common.ragged import (
    Array,
    expand_ranges,
    get_segment_offsets,
    get_start_offsets,
    sum_segments,
)
from data_tools.corpus import Corpus


@dataclass(frozen=True)
class Rows:
    """A row is `[CLS] piece [SEP] piece [SEP] …`, and a piece is a range of corpus tokens.

    Attributes:
        start: (pieces,) The corpus index of each piece's first token.
        length: (pieces,) The token count of each piece.
        segment: (pieces,) The corpus segment in which each piece starts.
        piece_count: (rows,) The number of pieces in each row.
    """

    start: Array
    length: Array
    segment: Array
    piece_count: Array

    @classmethod
    def from_single_pieces(cls, start: Array, length: Array, segment: Array) -> "Rows":
        """Return one row for each piece."""
        return cls(start, length, segment, np.ones(len(start), np.int32))

    @classmethod
    def concatenate(cls, *parts: "Rows") -> "Rows":
        """Return the rows of all `parts`, in order."""
        if len(non_empty := [part for part in parts if len(part)]) == 1:
            return non_empty[0]
        columns = zip(*((p.start, p.length, p.segment, p.piece_count) for p in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.piece_count)

    @cached_property
    def first_piece(self) -> Array:
        """(rows,) The index of each row's first piece."""
        return get_start_offsets(self.piece_count)

    def find_labelled_pieces(self) -> Array:
        """Return the pieces with a label: a single text, the second of a pair, or each reply."""
        counts = self.piece_count
        return np.flatnonzero((get_segment_offsets(counts) > 0) | np.repeat(counts == 1, counts))

    def get_labels(self, corpus: Corpus) -> Array:
        """Return the label index of each labelled piece."""
        return corpus.label[self.segment[self.find_labelled_pieces()]]

    def count_missing_tokens(self, corpus: Corpus) -> Array:
        """Return, for each piece of labelled rows, the tokens that truncation removed from it."""
        return corpus.length[self.segment] - self.length

    def count_tokens(self) -> Array:
        """Return the length of each row, including [CLS] and [SEP]."""
        return sum_segments(self.length, self.piece_count) + self.piece_count + 1

    def select_rows(self, row_indices: Array) -> "Rows":
        """Return the rows at `row_indices`, in that order."""
        counts = self.piece_count[row_indices]
        return self.select_pieces(expand_ranges(self.first_piece[row_indices], counts), counts)

    def select_pieces(self, pieces: Array, piece_count: Array | None = None) -> "Rows":
        """Return rows of `piece_count` (by default unchanged) of the indices in `pieces`."""
        piece_count = self.piece_count if piece_count is None else piece_count
        return Rows(self.start[pieces], self.length[pieces], self.segment[pieces], piece_count)
