"""Validation splits and folds that keep groups, equal texts and swapped pairs together.

A split assigns one role to each segment. It depends only on the text, not on a seed.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from data_tools.common.errors import UserError
from data_tools.common.ragged import Array, get_segment_ids, get_segment_offsets, is_member
from data_tools.common.records import RecordType
from data_tools.corpus import Corpus

TRAINING, VALIDATION, TEST, FIRST_FOLD = range(4)
# Long documents are split, so that the validation data comes from about this many parts.
VALIDATION_PART_COUNT = 20
MAX_UNSPLIT_LINES, MAX_PART_LINES = 8, 64


def select_validation_segments(corpus: Corpus, fraction: float, max_tokens: int) -> Array:
    """Return the segment indices to hold out: about `fraction` of tokens, up to `max_tokens`."""
    token_counts = corpus.record_token_counts
    budget = min(fraction * token_counts.sum(), max_tokens)
    line_budget = budget * corpus.segment_count.sum() / max(token_counts.sum(), 1)
    part_lines = int(np.clip(line_budget // VALIDATION_PART_COUNT, 2, MAX_PART_LINES))
    is_long = (token_counts > budget / 4) & (corpus.segment_count > MAX_UNSPLIT_LINES)
    has_documents = ((corpus.segment_count > 1) & (corpus.kind == RecordType.TEXT)).any()
    parts = _split_documents(corpus, np.where(is_long, part_lines, corpus.segment_count))
    is_held_out = choose_units(parts, _assign_units(parts), fraction, max_tokens)
    held_out = parts.select_records(is_held_out)
    if has_documents:
        leaks = find_leaks(held_out, [parts.select_records(~is_held_out)])
        # If documents have many lines in common, split by line instead.
        if 2 * corpus.length[leaks].sum() > held_out.record_token_counts.sum():
            return select_validation_segments(_split_documents(corpus, 1), fraction, max_tokens)
    return held_out.segments


def assign_folds(corpus: Corpus, fold_count: int) -> Array:
    """Return the fold index of each segment in `corpus.segments`."""
    units = _assign_units(corpus)
    if (unit_count := units.max() + 1) < fold_count:
        raise UserError(
            f"{corpus.name} has {unit_count} unrelated questions or groups, too few for "
            f"{fold_count} folds. Lower train.folds, or add data."
        )
    return np.repeat(units % fold_count, corpus.segment_count)


def find_leaks(corpus: Corpus, others: Sequence[Corpus], by_group: bool = False) -> Array:
    """Return the indices of the segments whose line, question or swapped pair is in `others`.

    With `by_group`, a record whose group is in `others` also counts.
    """
    segments, is_text = corpus.segments, corpus.kind == RecordType.TEXT
    anchors = np.concatenate([_get_anchor_digests(other) for other in others])
    is_leaked = is_member(corpus.digest[corpus.first_segment], anchors) & ~is_text
    if (is_pair := corpus.kind == RecordType.PAIR).any():
        pair_keys = [_get_pair_keys(other)[other.kind == RecordType.PAIR] for other in others]
        is_leaked |= is_pair & is_member(_get_pair_keys(corpus), np.concatenate(pair_keys))
    if by_group:
        groups = np.concatenate([other.group[other.first_segment] for other in others])
        is_leaked |= is_member(corpus.group[corpus.first_segment], groups[groups > 0])
    is_leaked_line = is_text.repeat(corpus.segment_count) & is_member(
        corpus.digest[segments], anchors
    )
    return segments[is_leaked.repeat(corpus.segment_count) | is_leaked_line]


def choose_units(corpus: Corpus, units: Array, fraction: float, max_tokens: int) -> Array:
    """Return a mask of the records in the first units that fit the token budget.

    `units` contains the unit index of each record.
    """
    token_counts = np.bincount(units, corpus.record_token_counts)
    if np.count_nonzero(token_counts) < 2:
        raise UserError(
            f"{corpus.name} is too small to split off validation data. "
            "Add more text, or specify a 'validation' file."
        )
    min_budget = token_counts[token_counts > 0].min()
    budget = max(min(fraction * token_counts.sum(), max_tokens), min_budget)
    candidates = np.flatnonzero((token_counts > 0) & (token_counts <= budget))
    is_held_out = np.zeros(len(token_counts), bool)
    is_held_out[candidates[token_counts[candidates].cumsum() <= budget]] = True
    return is_held_out[units]


def link_keys(keys: Array, neighbors: list[Array]) -> Array | None:
    """Return the smallest key in each record's connected component.

    Record `i` links `keys[i]` to element `i` of each array in `neighbors`. Return None if one
    component contains more than half of the records.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    values, nodes = np.unique(np.concatenate([keys, *neighbors]), return_inverse=True)
    key_nodes = nodes[: len(keys)]
    edges = np.tile(key_nodes, len(neighbors)), nodes[len(keys) :]
    graph = coo_array((np.ones(len(edges[0]), bool), edges), (len(values), len(values)))
    component = connected_components(graph, directed=False)[1]
    if np.bincount(component[key_nodes]).max() > len(keys) / 2:
        return None
    smallest_values: Array = values[np.unique(component, return_index=True)[1]]
    return smallest_values[component[key_nodes]]


def _assign_units(corpus: Corpus) -> Array:
    """Return each record's unit index, in hash order.

    A unit is a set of records that stay together. A link type that would connect most records is
    omitted, and `find_leaks` handles the resulting leaks.
    """
    first, groups = corpus.digest[corpus.first_segment], corpus.group[corpus.first_segment]
    keys = group_keys = np.where(groups > 0, groups, first)
    if groups.any() or (corpus.kind == RecordType.PAIR).any():
        second = corpus.second_digest
        # A generic reply links unrelated questions, so the fallback links only swapped pairs.
        is_swapped = is_member(3 * first + second, 3 * second + first)
        for neighbor in (second, np.where(is_swapped, second, first)):
            if (linked_keys := link_keys(first, [neighbor, group_keys])) is not None:
                keys = linked_keys
                break
    return np.unique(keys, return_inverse=True)[1]


def _split_documents(corpus: Corpus, line_limits: Array | int) -> Corpus:
    limits = np.where(corpus.kind == RecordType.TEXT, line_limits, corpus.segment_count)
    if (limits >= corpus.segment_count).all():
        return corpus
    part_counts = -(-corpus.segment_count // limits)
    record = get_segment_ids(part_counts)
    offset = get_segment_offsets(part_counts) * limits[record]
    count = np.minimum(corpus.segment_count[record] - offset, limits[record])
    return replace(corpus, first_segment=corpus.first_segment[record] + offset, segment_count=count)


def _get_anchor_digests(corpus: Corpus) -> Array:
    """Return the digests of non-empty lines and non-empty first texts of pairs and dialogues."""
    segments = corpus.segments
    is_anchor = (corpus.kind == RecordType.TEXT).repeat(corpus.segment_count) | (
        corpus.record_start_type[segments] > 0
    )
    return corpus.digest[segments[is_anchor & (corpus.length[segments] > 0)]]


def _get_pair_keys(corpus: Corpus) -> Array:
    return corpus.digest[corpus.first_segment] + corpus.second_digest
