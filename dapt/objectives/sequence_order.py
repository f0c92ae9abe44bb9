"""Objectives that corrupt the order in half of the rows, and predict which rows those are."""

from abc import abstractmethod
from typing import Self

import numpy as np

from dapt.artifacts.encoder_config import Head
from dapt.artifacts.weight_mapping import STANDARD_HEADS
from dapt.data.batch import Batch, Targets
from dapt.data.layouts import truncate_pair
from dapt.data.rows import Rows
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.objectives.base import Objective
from dapt.objectives.traits import Stage, TaskInfo, Traits
from data_tools.common.errors import UserError
from data_tools.common.ragged import (
    Array,
    expand_ranges,
    get_segment_ids,
    get_segment_offsets,
    get_start_offsets,
    sum_segments,
)
from data_tools.common.records import RecordType
from data_tools.corpus import Corpus
from data_tools.tokenization.tokens import WORD_START


class SequenceOrder(Objective):
    """A binary classifier on [CLS]. Rows that corruption cannot change have no target."""

    @abstractmethod
    def corrupt_rows(self, batch: Batch, is_selected: Array, rng: np.random.Generator) -> Array:
        """Corrupt the selected rows. Return, for every row, whether corruption would change it."""

    @property
    def head_name(self) -> str:
        return self.name.replace(".", "_")

    def heads(self) -> dict[str, Head]:
        return {"pooler": Head("pooler"), self.head_name: Head("classifier", ("kept", "changed"))}

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        is_selected = rng.random(len(batch.rows)) < 0.5
        can_change = self.corrupt_rows(batch, is_selected, rng)
        return Targets(batch.row_start[can_change], is_selected[can_change])

    def judge(self, forward: ForwardContext) -> LossOutput:
        logits = forward.head(self.head_name, forward.head("pooler", forward.states(self.name)))
        return forward.classify(logits, forward.targets(self.name).label)

    def _require_multiword_texts(self, corpus: Corpus) -> None:
        if np.count_nonzero(corpus.flags & WORD_START) <= np.count_nonzero(corpus.length):
            raise UserError(
                f"{self.name} needs texts of two words or more, and {corpus.name} has none."
            )


class SentenceOrder(SequenceOrder):
    """Sentence order prediction: predict whether two segments were swapped."""

    traits = Traits(
        stage=Stage.ARRANGE,
        layouts=("pair", "document", "single"),
        preferred_layout="pair",
        added_token_count=1,  # The [SEP] between the halves of a single text.
    )

    def resolve_options(self, task: TaskInfo) -> Self:
        if task.corpus.segment_count.max() < 2:
            self._require_multiword_texts(task.corpus)
        return self

    def corrupt_rows(self, batch: Batch, is_selected: Array, rng: np.random.Generator) -> Array:
        rows = _split_single_texts(batch, rng)
        can_change = (rows.piece_count == 2) & _has_distinct_pieces(rows, batch.corpus, skip=0)
        order = np.arange(len(rows.start))
        swapped = rows.first_piece[is_selected & can_change]
        order[swapped], order[swapped + 1] = swapped + 1, swapped
        batch.arrange_rows(rows.select_pieces(order))
        return can_change


class NextSentence(SequenceOrder):
    """Next sentence prediction: predict whether the second segment is from another record."""

    traits = Traits(stage=Stage.ARRANGE, layouts=("pair",))

    @property
    def head_name(self) -> str:
        return "next_sentence"

    def heads(self) -> dict[str, Head]:
        return {name: STANDARD_HEADS[name] for name in ("pooler", "next_sentence")}

    def resolve_options(self, task: TaskInfo) -> Self:
        if np.count_nonzero(task.corpus.segment_count > 1) < 2:
            raise UserError(
                "nsp needs pairs, dialogues, or documents of several lines with a blank line "
                f"between documents. {task.corpus.name} has fewer than two; sop takes single texts."
            )
        return self

    def corrupt_rows(self, batch: Batch, is_selected: Array, rng: np.random.Generator) -> Array:
        corpus, rows, candidates = batch.corpus, batch.rows, batch.corpus.multi_segment_records
        can_change = (rows.piece_count == 2) & (len(candidates) > 1)
        first = rows.first_piece[is_selected & can_change]
        second = first + 1
        indices = np.searchsorted(candidates, corpus.find_records(rows.segment[first]))
        indices += rng.integers(1, max(len(candidates), 2), len(indices))
        negative_records = candidates[indices % max(len(candidates), 1)]
        start, length, segment = rows.start.copy(), rows.length.copy(), rows.segment.copy()
        offsets = rng.integers(1, corpus.segment_count[negative_records])
        segment[second] = corpus.first_segment[negative_records] + offsets
        start[second] = corpus.start[segment[second]]
        # Truncated again, as a true pair is, so that the row length does not reveal the label.
        length[first], length[second] = truncate_pair(
            corpus.length[segment[first]], corpus.length[segment[second]], batch.max_length - 3
        )
        batch.arrange_rows(Rows(start, length, segment, rows.piece_count))
        return can_change


class ReplyShuffle(SequenceOrder):
    """Predict whether the replies of a dialogue were shuffled."""

    traits = Traits(stage=Stage.ARRANGE, layouts=("dialogue",))

    def resolve_options(self, task: TaskInfo) -> Self:
        corpus = task.corpus
        if not ((corpus.kind == RecordType.DIALOGUE) & (corpus.segment_count > 2)).any():
            raise UserError(
                f"reply_shuffle needs questions with two replies or more, and {corpus.name} has "
                "none. Give 'queries' and 'replies' files, or dialogues as JSON lines."
            )
        return self

    def corrupt_rows(self, batch: Batch, is_selected: Array, rng: np.random.Generator) -> Array:
        rows = batch.rows
        can_change = _has_distinct_pieces(rows, batch.corpus, skip=1)
        is_shuffled = is_selected & can_change
        reply_counts = rows.piece_count[is_shuffled] - 1
        replies = expand_ranges(rows.first_piece[is_shuffled] + 1, reply_counts)
        hashes = _hash_pieces(rows, batch.corpus)[replies]
        order = np.arange(len(rows.start))
        order[replies] = replies[shuffle_within_groups(hashes, reply_counts, rng)]
        batch.arrange_rows(rows.select_pieces(order))
        return can_change


class HalfSwap(SequenceOrder):
    """Predict whether the two halves of each text in the row were swapped."""

    traits = Traits(
        stage=Stage.SWAP, layouts=("pair", "single", "dialogue"), preferred_layout="pair"
    )

    def resolve_options(self, task: TaskInfo) -> Self:
        self._require_multiword_texts(task.corpus)
        return self

    def corrupt_rows(self, batch: Batch, is_selected: Array, rng: np.random.Generator) -> Array:
        lengths = batch.rows.length
        pieces, token_indices = get_segment_ids(lengths), expand_ranges(batch.piece_start, lengths)
        offsets = get_segment_offsets(lengths) + batch.sample_split_offsets(rng)[pieces]
        origins = batch.piece_start[pieces] + offsets % lengths[pieces]
        row_ids, is_changed = (
            batch.row[token_indices],
            batch.ids[token_indices] != batch.ids[origins],
        )
        batch.move_tokens(token_indices[is_selected[row_ids]], origins[is_selected[row_ids]])
        return np.bincount(row_ids, is_changed, len(is_selected)) > 0


def shuffle_within_groups(values: Array, group_sizes: Array, rng: np.random.Generator) -> Array:
    """Return a permutation within consecutive groups, which changes `values` wherever it can."""
    groups = get_segment_ids(group_sizes)
    order = np.lexsort((rng.random(len(groups)), groups))
    is_unchanged = sum_segments(values[order] != values, group_sizes) == 0
    rotated_offsets = (get_segment_offsets(group_sizes) + 1) % group_sizes[groups]
    rotation = get_start_offsets(group_sizes)[groups] + rotated_offsets
    return np.where(is_unchanged[groups], rotation, order)


def _split_single_texts(batch: Batch, rng: np.random.Generator) -> Rows:
    """Return the rows of `batch`, with each one-piece row split in two at a word boundary."""
    rows = batch.rows
    splits = batch.sample_split_offsets(rng) * np.repeat(rows.piece_count == 1, rows.piece_count)
    part_counts = 1 + (splits > 0)
    pieces, is_second = get_segment_ids(part_counts), get_segment_offsets(part_counts) == 1
    splits, offsets = splits[pieces], splits[pieces] * is_second
    lengths = np.where((splits > 0) & ~is_second, splits, rows.length[pieces] - offsets)
    piece_counts = sum_segments(part_counts, rows.piece_count)
    return Rows(rows.start[pieces] + offsets, lengths, rows.segment[pieces], piece_counts)


def _hash_pieces(rows: Rows, corpus: Corpus) -> Array:
    """Return a polynomial hash of each piece's tokens."""
    ids = corpus.ids[expand_ranges(rows.start, rows.length)].astype(np.int64) + 1
    return sum_segments(ids * np.int64(1_000_003) ** get_segment_offsets(rows.length), rows.length)


def _has_distinct_pieces(rows: Rows, corpus: Corpus, skip: int) -> Array:
    """Return, for each row, whether its pieces after the first `skip` have different texts."""
    hashes, counts = _hash_pieces(rows, corpus), rows.piece_count
    differs_from_last = hashes != np.repeat(hashes[rows.first_piece + counts - 1], counts)
    return sum_segments(differs_from_last & (get_segment_offsets(counts) >= skip), counts) > 0
