"""Labelled text pairs from FAQ clusters."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from data_tools.common.errors import UserError
from data_tools.common.labels import get_label_key
from data_tools.common.ragged import Array, get_start_offsets
from data_tools.common.records import Record, RecordType
from data_tools.mining.nearest_neighbors import (
    Vectors,
    compute_character_ngrams,
    find_hard_negatives,
)
from data_tools.readers.cleaning import select_labelled_rows

log = logging.getLogger(__name__)
MIN_GROUP_SIZE = 20


def mine_pairs(
    records: Iterable[Record],
    positives: int = 1,
    negatives: int = 1,
    embed: Callable[[Sequence[str]], Vectors] = compute_character_ngrams,
    seed: int = 0,
    max_group_count: int = 1,
) -> Iterator[tuple[str, str, int, int]]:
    """Yield (text_a, text_b, label, group) for each question.

    Each gets up to `positives` partners from its cluster (label 1) and up to `negatives` nearest
    neighbors from other clusters (label 0). No text is in two groups, so a split by group does not
    leak.
    """
    texts, cluster = _collect_questions(records)
    log.info("Pairing %s questions of %s clusters", f"{len(texts):,}", f"{cluster.max() + 1:,}")
    rng, vectors = np.random.default_rng(seed), embed(texts)
    group = _assign_groups(cluster, max_group_count, positives + 1, rng)
    partners = np.full((len(texts), positives + negatives), -1)
    for index in range(group.max() + 1):
        members = np.flatnonzero(group == index)
        local_cluster = np.unique(cluster[members], return_inverse=True)[1]
        positive_ids = _sample_positives(local_cluster, positives, rng)
        negative_ids = find_hard_negatives(vectors[members], local_cluster, negatives, rng)
        # These members' leaves contained no other cluster.
        unmatched = np.flatnonzero(negative_ids[:, 0] < 0)
        negative_ids[unmatched, 0] = _sample_negatives(local_cluster, unmatched, rng)
        local_ids = np.hstack([positive_ids, negative_ids])
        partners[members] = np.where(local_ids >= 0, members[local_ids], -1)
    for text, row, group_index in zip(texts, partners.tolist(), group.tolist(), strict=True):
        for rank, partner in enumerate(row):
            if partner >= 0:
                yield text, texts[partner], int(rank < positives), group_index


def _assign_groups(
    cluster: Array, max_group_count: int, chunk_size: int, rng: np.random.Generator
) -> Array:
    """Distribute each cluster over the groups in chunks, so that no question loses a positive."""
    order, sizes = np.lexsort((rng.random(len(cluster)), cluster)), np.bincount(cluster)
    chunk_counts = np.maximum(sizes // chunk_size, 1)
    rank = np.argsort(order) - get_start_offsets(sizes)[cluster]
    chunk = np.minimum(rank // chunk_size, chunk_counts[cluster] - 1)
    chunk += get_start_offsets(chunk_counts)[cluster]
    for group_count in range(min(max_group_count, len(cluster) // MIN_GROUP_SIZE), 1, -1):
        group = chunk % group_count
        combinations = np.unique(group * len(sizes) + cluster)
        if np.bincount(combinations // len(sizes), minlength=group_count).min() > 1:
            return group  # Every group has at least two clusters, and therefore negatives.
    return np.zeros(len(cluster), np.int64)


def _collect_questions(records: Iterable[Record]) -> tuple[list[str], Array]:
    """Return the distinct questions and their cluster indices, dropping ambiguous questions."""
    clusters: dict[str, str | None] = {}
    for record in filter(None, (select_labelled_rows(record, ()) for record in records)):
        if record.kind != RecordType.TEXT or not record.labels or not record.labels[0]:
            raise UserError(
                f"{record.location}: each row needs one question and its cluster. "
                "Name their columns with --text and --label."
            )
        label = get_label_key(record.labels[0])
        if (text := record.texts[0].strip()) and clusters.setdefault(text, label) != label:
            clusters[text] = None
    unambiguous = {text: label for text, label in clusters.items() if label}
    if ambiguous_count := len(clusters) - len(unambiguous):
        log.warning("%d questions are in more than one cluster, and are dropped.", ambiguous_count)
    cluster_ids: dict[str, int] = {}
    cluster = np.array(
        [cluster_ids.setdefault(label, len(cluster_ids)) for label in unambiguous.values()]
    )
    if len(cluster_ids) < 2:
        raise UserError(
            f"Pairs need at least 2 clusters, but found {len(cluster_ids)}. Check --label."
        )
    return list(unambiguous), cluster


def _sample_positives(cluster: Array, count: int, rng: np.random.Generator) -> Array:
    """Return shape (n, count): the next members in a random cyclic order of each cluster, or -1."""
    order, sizes = np.lexsort((rng.random(len(cluster)), cluster)), np.bincount(cluster)
    first, size = get_start_offsets(sizes)[cluster, None], sizes[cluster, None]
    position, steps = np.argsort(order)[:, None], np.arange(1, count + 1)
    return np.where(steps < size, order[first + (position - first + steps) % size], -1)


def _sample_negatives(cluster: Array, members: Array, rng: np.random.Generator) -> Array:
    """Return, for each of `members`, the index of a random question in another cluster."""
    sizes, member_cluster = np.bincount(cluster), cluster[members]
    position = sizes.cumsum()[member_cluster] + rng.integers(len(cluster) - sizes[member_cluster])
    return np.argsort(cluster, kind="stable")[position % len(cluster)]
