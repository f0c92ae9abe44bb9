"""Nearest neighbors by inner product: exact, or for a large index approximate, with Faiss."""

import logging
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from data_tools.common.errors import UserError
from data_tools.common.ragged import Array

log = logging.getLogger(__name__)
MAX_EXACT_SIZE = 100_000
MAX_MATRIX_ELEMENTS = 1 << 24
# The build tunes on the index's own vectors, which are easier than queries, so it aims above 0.98.
TARGET_RECALL, RECALL_DEPTH, RECALL_SAMPLE_SIZE = 0.99, 10, 500
TRAINING_VECTORS_PER_LIST = 40


class Neighbors(NamedTuple):
    """(queries, count) arrays, nearest first."""

    indices: Array
    similarities: Array


@dataclass
class VectorSearch:
    """`embeddings` is (entries, size). `inverted_file` is the result of `build_inverted_file`."""

    embeddings: Array
    inverted_file: Any = None

    def find_neighbors(self, queries: Array, count: int) -> Neighbors:
        """Return at most `count` neighbors of each of at least one query."""
        count, search = min(count, len(self.embeddings)), self._search_exactly
        step = max(MAX_MATRIX_ELEMENTS // len(self.embeddings), 64)
        if self.inverted_file is not None:
            search, step = self._search_approximately, 256
        parts = [search(queries[i : i + step], count) for i in range(0, len(queries), step)]
        indices, similarities = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((indices, -similarities))
        return Neighbors(*(np.take_along_axis(a, order, 1) for a in (indices, similarities)))

    def _search_exactly(self, queries: Array, count: int) -> Neighbors:
        similarities = queries @ self.embeddings.T
        # Row by row, since the indices of a whole matrix would be twice its size.
        indices = np.array([np.argpartition(row, -count)[-count:].copy() for row in similarities])
        return Neighbors(indices, np.take_along_axis(similarities, indices, 1))

    def _search_approximately(self, queries: Array, count: int) -> Neighbors:
        """The candidates come from 8-bit codes, and their similarities from the embeddings."""
        indices = self.inverted_file.search(queries, count)[1]
        if (is_incomplete := indices[:, -1] < 0).any():  # The probed lists were too short.
            indices[is_incomplete] = self._search_exactly(queries[is_incomplete], count).indices
        return Neighbors(indices, (self.embeddings[indices] @ queries[..., None])[..., 0])


def import_faiss() -> Any:
    if not find_spec("faiss"):
        raise UserError(f"Over {MAX_EXACT_SIZE:,} questions need Faiss: pip install faiss-cpu.")
    import faiss

    return faiss


def build_inverted_file(embeddings: Array) -> Any:
    """Return a Faiss index that probes enough lists for `TARGET_RECALL`, or None if it is small."""
    if len(embeddings) <= MAX_EXACT_SIZE:
        return None
    faiss, rng = import_faiss(), np.random.default_rng(0)
    list_count = int(2 * len(embeddings) ** 0.5)
    log.info("Clustering %s embeddings into %d lists", f"{len(embeddings):,}", list_count)

    def sample_embeddings(count: int) -> Array:
        return embeddings[np.sort(rng.permutation(len(embeddings))[:count])]

    # For unit vectors, the L2 distance ranks as the inner product does.
    index = faiss.index_factory(embeddings.shape[1], f"IVF{list_count},SQ8")
    index.cp.niter, index.cp.min_points_per_centroid = 10, 1
    index.train(sample_embeddings(TRAINING_VECTORS_PER_LIST * list_count))
    index.add(embeddings)
    queries, search = sample_embeddings(RECALL_SAMPLE_SIZE), VectorSearch(embeddings, index)
    exact = VectorSearch(embeddings).find_neighbors(queries, RECALL_DEPTH + 1).similarities
    while index.nprobe < list_count:
        found = search.find_neighbors(queries, 2 * RECALL_DEPTH).similarities
        # By similarity, since duplicates tie. Each query finds itself first.
        if np.mean(found[:, 1 : RECALL_DEPTH + 1] >= exact[:, -1:] - 1e-6) >= TARGET_RECALL:
            break
        index.nprobe += max(index.nprobe // 2, 1)
    return index
