"""A tokenized corpus: flat arrays, in memory or memory-mapped from the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from data_tools.common.errors import UserError
from data_tools.common.labels import match_labels
from data_tools.common.ragged import (
    Array,
    expand_ranges,
    get_segment_offsets,
    is_member,
    sum_segments,
)
from data_tools.common.records import RecordType

NO_LABEL = -1
COLUMN_TYPES = {
    "ids": np.int32,
    "flags": np.uint8,
    "tags": np.int16,
    "length": np.int32,
    "label": np.int32,
    "digest": np.uint64,
    "record_start_type": np.uint8,
    "group": np.uint64,
}


@dataclass(frozen=True)
class Corpus:
    """Tokens grouped into segments (a line, question or reply), and segments into records."""

    name: str
    fingerprint: str
    label_names: list[str]
    # One entry per token.
    ids: Array
    flags: Array
    tags: Array
    """Indices into `label_names`. Empty unless the corpus is for punctuation or entities."""
    # One entry per segment.
    length: Array
    label: Array
    digest: Array
    """A hash of the segment's text."""
    record_start_type: Array
    """The `RecordType` of the record that starts here, or 0."""
    group: Array
    """A hash of the record's `group` column, or 0."""
    start: Array
    # One entry per record. Selecting records changes only these.
    first_segment: Array
    segment_count: Array
    ignored_count: int = 0
    """The number of rows dropped by `ignore_labels`."""
    source_segment_counts: Sequence[int] = ()
    label_values: Array = field(default_factory=lambda: np.zeros(0))
    """For each of `label_names`: its score, or its (classes,) indicators, if it is not a class."""
    soft_labels: Array | None = None
    """A teacher's probabilities: (segments, labels), or (tokens, labels) for tags."""

    @classmethod
    def from_columns(
        cls, name: str, fingerprint: str, label_names: list[str], columns: dict[str, Array]
    ) -> Self:
        """Build a corpus from one array per key of `COLUMN_TYPES`."""
        first = np.flatnonzero(columns["record_start_type"])
        start = np.cumsum(columns["length"], dtype=np.int64)
        start -= columns["length"]
        count = np.diff(first, append=len(start)).astype(np.int32)
        arrays: dict[str, Any] = columns | {
            "start": start,
            "first_segment": first,
            "segment_count": count,
        }
        return cls(name, fingerprint, label_names, **arrays)

    @classmethod
    def from_texts(cls, ids: Array, flags: Array, lengths: Array) -> Self:
        """Build an unlabelled corpus from `ids` and `flags` per token and `lengths` per text."""
        columns: dict[str, Array] = {
            name: np.zeros(len(lengths), dtype) for name, dtype in COLUMN_TYPES.items()
        }
        columns |= {"ids": ids, "flags": flags, "length": lengths, "tags": columns["tags"][:0]}
        columns["record_start_type"] += RecordType.TEXT.value
        return cls.from_columns("The input", "", [], columns)

    @property
    def kind(self) -> Array:
        """The `RecordType` of each record. Every part of a split document is `TEXT`."""
        return np.maximum(self.record_start_type[self.first_segment], 1)

    @property
    def second_digest(self) -> Array:
        """For each record: the digest of a pair's second text, or else of its first text."""
        return self.digest[self.first_segment + (self.kind == RecordType.PAIR)]

    @property
    def segments(self) -> Array:
        """The segment indices of the selected records."""
        return expand_ranges(self.first_segment, self.segment_count)

    @property
    def tokens(self) -> Array:
        """The token indices of the selected records."""
        return expand_ranges(self.start[self.first_segment], self.record_token_counts)

    @cached_property
    def record_token_counts(self) -> Array:
        """The token count of each selected record."""
        return sum_segments(self.length[self.segments], self.segment_count)

    @cached_property
    def multi_segment_records(self) -> Array:
        """The indices of the records that have more than one segment."""
        return np.flatnonzero(self.segment_count > 1)

    def find_records(self, segments: Array) -> Array:
        """Return the record index of each segment index in `segments`."""
        return np.searchsorted(self.first_segment, segments, "right") - 1

    def compute_overlap(self, *others: "Corpus") -> float:
        """Return the fraction of lines, pairs and dialogues whose texts are all in `others`."""
        segments = self.segments
        is_nonempty = self.length[segments] > 0
        other_digests = np.concatenate([other.digest[other.segments] for other in others])
        is_missing = ~is_member(self.digest[segments], other_digests) & is_nonempty
        is_text = self.kind == RecordType.TEXT
        missing_lines = is_missing[is_text.repeat(self.segment_count) & is_nonempty]
        return 1 - float(
            np.r_[missing_lines, sum_segments(is_missing, self.segment_count)[~is_text] > 0].mean()
        )

    def select_records(self, records: Array) -> Self:
        """Return the subset that `records`, an index array or a mask, selects."""
        return replace(
            self,
            first_segment=self.first_segment[records],
            segment_count=self.segment_count[records],
        )

    def select_segments(self, is_selected: Array) -> Self:
        """Return the subset for a mask over all segments. Documents split at dropped lines."""
        segments = self.segments
        is_kept = is_selected[segments]
        is_first = get_segment_offsets(self.segment_count) == 0
        is_first[1:] |= ~is_kept[:-1]
        starts = np.flatnonzero(is_first[is_kept])
        count = np.diff(starts, append=np.count_nonzero(is_kept)).astype(np.int32)
        return replace(self, first_segment=segments[is_kept][starts], segment_count=count)

    def drop_segments(self, segments: Array) -> Self:
        """Return the corpus without the segments at the indices `segments`."""
        is_selected = np.ones(len(self.length), bool)
        is_selected[segments] = False
        return self.select_segments(is_selected) if len(segments) else self

    def reindex_labels(self, names: list[str]) -> Self:
        """Return the corpus with its labels and tags as indices into `names`."""
        indices = match_labels(self.label_names, names)
        if None in indices:
            unknown_label = self.label_names[indices.index(None)]
            raise UserError(
                f"{self.name} has the label '{unknown_label}', which is not among the training "
                f"labels ({', '.join(names[:20])}). Fix those rows, train with that label, or drop "
                "them with 'ignore_labels' in the recipe."
            )
        index_map = np.array([*indices, NO_LABEL], np.int32)
        label, tags = index_map[self.label], index_map.astype(np.int16)[self.tags]
        return replace(self, label=label, tags=tags, label_names=names)
