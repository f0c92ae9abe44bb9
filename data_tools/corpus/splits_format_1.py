"""Recomputes the splits of format 1 runs, which stored none, so they resume on the same rows."""

from dataclasses import replace

import numpy as np

from data_tools.common.ragged import Array, get_segment_ids, get_segment_offsets
from data_tools.common.records import RecordType
from data_tools.corpus import Corpus
from data_tools.corpus.splits import choose_units, link_keys

MIN_DOCUMENT_COUNT, MAX_DOCUMENT_LINES = 40, 500


def split_validation(corpus: Corpus, fraction: float, max_tokens: int) -> tuple[Corpus, Corpus]:
    """Return (training, validation), holding out about `fraction` of tokens, up to `max_tokens`."""
    line_limit = min(max(len(corpus.length) // MIN_DOCUMENT_COUNT, 8), MAX_DOCUMENT_LINES)
    part_counts = np.where(
        corpus.kind == RecordType.TEXT, -(-corpus.segment_count // line_limit), 1
    )
    record, offset = get_segment_ids(part_counts), get_segment_offsets(part_counts) * line_limit
    count = corpus.segment_count[record] - offset
    count = np.where(part_counts[record] > 1, np.minimum(count, line_limit), count)
    corpus = replace(
        corpus, first_segment=corpus.first_segment[record] + offset, segment_count=count
    )
    is_held_out = choose_units(corpus, _assign_units(corpus), fraction, max_tokens)
    return corpus.select_records(~is_held_out), corpus.select_records(is_held_out)


def split_fold(corpus: Corpus, index: int, fold_count: int) -> tuple[Corpus, Corpus]:
    """Return (training, validation) for fold `index` of `fold_count`."""
    is_held_out = _assign_units(corpus) % fold_count == index
    return corpus.select_records(~is_held_out), corpus.select_records(is_held_out)


def _assign_units(corpus: Corpus) -> Array:
    keys, groups = corpus.digest[corpus.first_segment], corpus.group[corpus.first_segment]
    if groups.any():
        keys = np.where(groups > 0, groups, keys)
    elif (corpus.kind == RecordType.PAIR).any():
        linked_keys = link_keys(keys, [corpus.second_digest])
        keys = keys if linked_keys is None else linked_keys
    return np.unique(keys, return_inverse=True)[1]
