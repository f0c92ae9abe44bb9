"""Approximate nearest-neighbor search in subquadratic time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from data_tools.common.progress import ProgressLogger
from data_tools.common.ragged import Array

Vectors = Any  # A dense or sparse array whose rows have unit L2 norm.
LEAF_SIZE, TREE_COUNT = 2048, 3


def compute_character_ngrams(texts: Sequence[str]) -> Vectors:
    """Return sparse TF-IDF vectors of hashed character unigrams and bigrams, one row per text."""
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

    hashing = HashingVectorizer(
        analyzer="char", ngram_range=(1, 2), n_features=1 << 18, alternate_sign=False, norm=None
    )
    return TfidfTransformer().fit_transform(hashing.transform(texts).astype(np.float32))


def find_hard_negatives(
    vectors: Vectors, cluster: Array, count: int, rng: np.random.Generator
) -> Array:
    """Return the indices of each vector's `count` nearest neighbors in other clusters.

    `vectors` has shape (n, features) and `cluster` (n,). The result has shape (n, count), nearest
    first, padded with -1. The search is exact up to `LEAF_SIZE` vectors; above that, it is limited
    to each vector's leaves in randomized trees.
    """
    size = len(cluster)
    nearest, best_scores = np.full((size, count), -1), np.full((size, count), -np.inf, np.float32)
    tree_count = TREE_COUNT if size > LEAF_SIZE else 1
    progress = ProgressLogger(f"of {tree_count * size:,} neighbor searches")
    for _ in range(tree_count):
        leaves = _split_into_leaves(np.arange(size), vectors, rng)
        for leaf, leaf_vectors in progress.track_items(leaves, lambda item: len(item[0])):
            similarity = leaf_vectors @ leaf_vectors.T
            similarity = similarity.toarray() if sparse.issparse(leaf_vectors) else similarity
            similarity[cluster[leaf, None] == cluster[leaf]] = -np.inf
            rows, candidates, scores = np.arange(len(leaf)), [nearest[leaf]], [best_scores[leaf]]
            for _ in range(count):
                best = similarity.argmax(1)
                is_new = (nearest[leaf] != leaf[best, None]).all(1)
                candidates.append(leaf[best, None])
                scores.append(np.where(is_new, similarity[rows, best], -np.inf)[:, None])
                similarity[rows, best] = -np.inf
            order = np.argsort(-np.hstack(scores), 1, "stable")[:, :count]
            nearest[leaf] = np.take_along_axis(np.hstack(candidates), order, 1)
            best_scores[leaf] = np.take_along_axis(np.hstack(scores), order, 1)
    return nearest


def _split_into_leaves(
    members: Array, vectors: Vectors, rng: np.random.Generator
) -> Iterator[tuple[Array, Vectors]]:
    """Yield (indices, vectors) per leaf, bisecting recursively along a high-variance direction."""
    if len(members) <= LEAF_SIZE:
        yield members, vectors
        return
    projection = rng.normal(size=len(members)).astype(np.float32)
    for _ in range(3):  # Power iteration toward the first principal component.
        standardized = (projection - projection.mean()) / (projection.std() + 1e-9)
        projection = vectors @ (vectors.T @ standardized)
    for half in np.array_split(np.argsort(projection), 2):
        yield from _split_into_leaves(members[half], vectors[half], rng)
