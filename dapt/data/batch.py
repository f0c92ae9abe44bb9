"""One task's batch on the host, which objectives corrupt and label."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dapt.data.rows import Rows
from data_tools.common.ragged import (
    Array,
    expand_ranges,
    get_segment_ids,
    get_segment_offsets,
    get_start_offsets,
    sum_segments,
)
from data_tools.corpus import Corpus
from data_tools.tokenization.tokens import IN_ENTITY, WORD_START, Vocabulary


@dataclass
class Targets:
    """The tokens or spans of a batch at which an objective predicts.

    Attributes:
        start: (targets,) The batch index of each target's first token.
        label: (targets, ...) Integers, booleans or floats. None at inference.
        length: (targets,) The token count of each span, or None if every target is one token.
        extra: Further (targets, ...) arrays, which are copied to the device with the labels.
    """

    start: Array
    label: Array | None = None
    length: Array | None = None
    extra: dict[str, Array] = field(default_factory=dict)


class Batch:
    """The concatenated rows of one step, over all processes. `len(batch)` is the token count.

    Attributes:
        ids: (tokens,) The encoder's input.
        original: (tokens,) `ids` before corruption.
        type_ids, positions: (tokens,) Token type ids, and position ids that restart in each row.
        row: (tokens,) The row index of each token.
        source: (tokens,) The corpus index of each token, or -1 for a template token.
        is_text: (tokens,) False for [CLS], [SEP] and other template tokens.
        starts_word, in_entity, corrupted: (tokens,) Boolean flags.
        row_start, row_length: (rows,) The token range of each row.
        piece_start: (pieces,) The first token of each piece of `rows`.
        training: False in validation and inference.
    """

    def __init__(
        self,
        rows: Rows,
        corpus: Corpus,
        vocabulary: Vocabulary,
        max_length: int,
        training: bool,
        keeps_tails: bool = False,
    ) -> None:
        """With `keeps_tails`, a piece shorter than its segment is the segment's head and tail."""
        self.keeps_tails = keeps_tails
        self.corpus = corpus
        self.vocabulary = vocabulary
        self.max_length = max_length
        self.training = training
        self.arrange_rows(rows)

    def arrange_rows(self, rows: Rows, template_ids: Sequence[Sequence[int]] = ()) -> None:
        """Rebuild every array from `rows`, which discards any corruption.

        `template_ids` has the tokens before the first piece, and then those after each piece.
        Its last entry repeats. The default is [CLS], and [SEP] after each piece.
        """
        template_ids = template_ids or ([self.vocabulary.cls_id], [self.vocabulary.sep_id])
        part_lengths = np.array([len(part) for part in template_ids])
        piece_offsets = get_segment_offsets(rows.piece_count)
        suffix_parts = np.minimum(piece_offsets + 1, len(template_ids) - 1)
        prefix_lengths = (piece_offsets == 0) * part_lengths[0]
        suffix_lengths = part_lengths[suffix_parts]
        total_lengths = prefix_lengths + rows.length + suffix_lengths

        self.rows = rows
        self.piece_start = get_start_offsets(total_lengths) + prefix_lengths
        self.row_length = sum_segments(total_lengths, rows.piece_count)
        self.row_start = get_start_offsets(self.row_length)
        self.row = get_segment_ids(self.row_length)
        self.positions = get_segment_offsets(self.row_length)

        text_indices = expand_ranges(self.piece_start, rows.length)
        piece_ends = self.piece_start + rows.length
        self.source = np.full(len(self.row), -1)
        self.source[text_indices] = expand_ranges(rows.start, rows.length)
        if self.keeps_tails:
            tail_lengths = rows.length // 2
            tails = expand_ranges(piece_ends - tail_lengths, tail_lengths)
            self.source[tails] += np.repeat(rows.count_missing_tokens(self.corpus), tail_lengths)
        self.is_text = self.source >= 0
        self.ids = np.empty(len(self.row), np.int64)
        self.ids[text_indices] = self.corpus.ids[self.source[text_indices]]
        self.ids[self.row_start[:, None] + np.arange(part_lengths[0])] = template_ids[0]
        flat_template = np.array([token for part in template_ids for token in part])
        suffixes = expand_ranges(get_start_offsets(part_lengths)[suffix_parts], suffix_lengths)
        self.ids[expand_ranges(piece_ends, suffix_lengths)] = flat_template[suffixes]
        self.original = self.ids.copy()
        self.corrupted = np.zeros(len(self.row), bool)

        separator_counts = get_start_offsets(self.ids == self.vocabulary.sep_id)
        self.type_ids = separator_counts > separator_counts[self.row_start][self.row]
        flags = np.full(len(self.row), WORD_START, np.uint8)
        flags[text_indices] = self.corpus.flags[self.source[text_indices]]
        self.in_entity = flags & IN_ENTITY > 0
        self.starts_word = flags & WORD_START > 0
        self.starts_word[self.piece_start] = True

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def available(self) -> Array:
        """(tokens,) True for text tokens that are neither [UNK] nor corrupted already."""
        return self.is_text & (self.original != self.vocabulary.unknown_id) & ~self.corrupted

    def tags(self, token_indices: Array) -> Array:
        """Return the corpus's tag index of each token, or zeros if the corpus has no tags."""
        tags = self.corpus.tags
        return tags[self.source[token_indices]] if len(tags) else np.zeros(len(token_indices), int)

    def corrupt_tokens(self, token_indices: Array, ids: Array) -> None:
        """Replace the inputs at `token_indices`, and make them unavailable to later objectives."""
        self.ids[token_indices] = ids
        self.corrupted[token_indices] = True

    def move_tokens(self, destinations: Array, origins: Array) -> None:
        """Reorder tokens. Later objectives treat the new order as the original text."""
        for column in (self.ids, self.original, self.source, self.starts_word, self.in_entity):
            column[destinations] = column[origins]

    def sample_split_offsets(self, rng: np.random.Generator) -> Array:
        """Return a word boundary near the middle of each piece, or 0 if it is a single word."""
        lengths = self.rows.length
        pieces, offsets = get_segment_ids(lengths), get_segment_offsets(lengths)
        is_boundary = self.starts_word[expand_ranges(self.piece_start, lengths)] & (offsets > 0)
        pieces, offsets = pieces[is_boundary], offsets[is_boundary]
        # Symmetric about the middle, or the longer half would reveal the order.
        ideal_offsets = rng.uniform(0.3, 0.7, len(lengths)) * lengths
        order = np.lexsort((np.abs(offsets - ideal_offsets[pieces]), pieces))
        split_pieces, nearest = np.unique(pieces[order], return_index=True)
        split_offsets = np.zeros(len(lengths), np.int64)
        split_offsets[split_pieces] = offsets[order][nearest]
        return split_offsets
