"""Minimum-entropy word discovery: split text where adjacent characters have low PMI."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from more_itertools import chunked

from data_tools.common.progress import ProgressLogger
from data_tools.common.ragged import Array, expand_ranges, get_segment_offsets, get_start_offsets
from data_tools.mining.phrases import is_phrase
from data_tools.tokenization.segmenter import Segmenter

# The pointwise mutual information (PMI), in nats, above which two characters are joined.
MIN_PMI = 1.0
MIN_CONTEXT_COUNT = 2
SAMPLE_COUNT = 5  # The occurrences of a candidate in which its boundaries are checked.
TEXTS_PER_BLOCK = 100_000
CODE_COUNT = 1 << 16
IS_HAN = np.isin(np.arange(CODE_COUNT), np.r_[0x3400:0x4DC0, 0x4E00:0xA000])
IS_LATIN = np.isin(np.arange(CODE_COUNT), np.r_[0x30:0x3A, 0x41:0x5B, 0x61:0x7B])
# All other characters map to 0, which ends a word.
CODE_MAP = np.where(IS_HAN | IS_LATIN, np.arange(CODE_COUNT), 0).astype(np.uint16)


class Pieces(NamedTuple):
    """Candidate words in a block, as arrays with one entry per occurrence."""

    start: Array
    length: Array
    key: Array
    """A hash of the piece's characters."""


def find_new_words(
    texts: Iterable[str],
    segmenter: Segmenter,
    min_count: int | None = None,
    min_length: int = 2,
    max_length: int = 8,
    keeps_phrases: bool = False,
) -> Iterator[str]:
    """Yield words that `segmenter` would split, by descending number of distinct contexts.

    Lengths are in characters. `min_count` defaults to one per million characters, at least 5.
    Unless it `keeps_phrases`, it omits phrases, and fragments of dictionary words.
    """
    blocks = list(map(_encode_texts, chunked(texts, TEXTS_PER_BLOCK))) or [_encode_texts([])]
    min_count = min_count or max(5, sum(map(len, blocks)) // 1_000_000)
    splitter = _BigramSplitter(blocks, min_count)
    progress = ProgressLogger(f"of {len(blocks):,} blocks segmented")
    pieces = [
        splitter.split_block(codes, min_length, max_length)
        for codes in progress.track_items(blocks)
    ]
    keys, counts = _count_values(part.key for part in pieces)
    keys, counts = keys[counts >= min_count], counts[counts >= min_count]
    if not len(keys):
        return

    words: dict[int, str] = {}
    samples: dict[int, list[tuple[Array, int]]] = defaultdict(list)
    left_contexts, right_contexts = [], []
    for codes, (start, length, key) in zip(blocks, pieces, strict=True):
        ids = np.searchsorted(keys, key).clip(max=len(keys) - 1)
        is_frequent = keys[ids] == key
        ids, start, end = ids[is_frequent], start[is_frequent], (start + length)[is_frequent]
        left_contexts.append(ids * CODE_COUNT + codes[start - 1])
        right_contexts.append(ids * CODE_COUNT + codes[end])
        order = np.argsort(ids, kind="stable")
        is_sampled = get_segment_offsets(np.bincount(ids)) < (1 if keeps_phrases else SAMPLE_COUNT)
        for i in order[is_sampled].tolist():
            if len(occurrences := samples[word_id := int(ids[i])]) < SAMPLE_COUNT:
                words[word_id] = _decode_text(codes[start[i] : end[i]])
                occurrences.append((codes, int(start[i])))
    context_counts = np.minimum(_count_contexts(left_contexts), _count_contexts(right_contexts))
    ranking = np.lexsort((-counts, -context_counts))
    for word_id in ranking[: np.count_nonzero(context_counts >= MIN_CONTEXT_COUNT)]:
        if (word := words[word_id]).isascii() or segmenter.has_word(word):
            continue
        if keeps_phrases or not (
            is_phrase(word) or _is_fragment(word, samples[word_id], segmenter)
        ):
            yield word


def _is_fragment(word: str, occurrences: list[tuple[Array, int]], segmenter: Segmenter) -> bool:
    """Return whether `word` mostly starts or ends inside a dictionary word."""
    crossing_count = 0
    for codes, start in occurrences:
        left, right = codes[max(start - 3, 0) : start], codes[start : start + len(word) + 3]
        pieces = segmenter.split_words(_decode_text(left) + _decode_text(right))
        offsets = pairwise([0, *accumulate(map(len, pieces))])
        crossing_count += any(
            any(begin < edge < end for edge in (len(left), len(left) + len(word)))
            and segmenter.has_word(piece)
            for piece, (begin, end) in zip(pieces, offsets, strict=True)
        )
    return 2 * crossing_count > len(occurrences)


def _decode_text(codes: Array) -> str:
    return codes.tobytes().decode("utf-16-le")


def _encode_texts(texts: list[str]) -> Array:
    return CODE_MAP[np.frombuffer("\n".join(["", *texts, ""]).encode("utf-16-le"), np.uint16)]


def _count_values(parts: Iterable[Array]) -> tuple[Array, Array]:
    """Return the sorted distinct values of all `parts`, and their counts."""
    part_counts = [np.unique(part, return_counts=True) for part in parts]
    if len(part_counts) == 1:
        return part_counts[0]
    values, counts = map(np.concatenate, zip(*part_counts, strict=True))
    distinct, ids = np.unique(values, return_inverse=True)
    return distinct, np.bincount(ids, counts).astype(np.int64)


def _count_contexts(neighbors: list[Array]) -> Array:
    """Return each word's distinct neighbor count.

    Every mark or text boundary counts as distinct.
    """
    pairs, counts = _count_values(neighbors)
    return np.bincount(pairs // CODE_COUNT, np.where(pairs % CODE_COUNT, 1, counts))


class _BigramSplitter:
    """Splits text between adjacent characters whose bigram is rare or has low PMI."""

    def __init__(self, blocks: list[Array], min_count: int) -> None:
        unigrams = sum(np.bincount(codes, minlength=CODE_COUNT) for codes in blocks) * (
            CODE_MAP > 0
        )
        pairs, counts = _count_values(
            codes[:-1].astype(np.uint32) << 16 | codes[1:] for codes in blocks
        )
        left, right = pairs >> 16, pairs & CODE_COUNT - 1
        is_valid = (left > 0) & (right > 0)
        character_count = max(int(unigrams.sum()), 1)
        expected = counts[is_valid].sum() * (unigrams[left] / character_count) * unigrams[right]
        expected /= character_count
        is_joined = is_valid & (counts >= min_count) & (counts > expected * np.exp(MIN_PMI))
        # A lookup table over the few characters in joined bigrams is much faster than a search.
        joined_codes = np.unique(np.r_[0, left[is_joined], right[is_joined]])
        self._code_index = np.zeros(CODE_COUNT, np.int32)
        self._code_index[joined_codes] = np.arange(len(joined_codes))
        self._table = np.zeros((len(joined_codes), len(joined_codes)), bool)
        self._table[self._code_index[left[is_joined]], self._code_index[right[is_joined]]] = True

    def split_block(self, codes: Array, min_length: int, max_length: int) -> Pieces:
        """Return the pieces of `codes` that have `min_length` to `max_length` characters."""
        indices, is_latin = self._code_index[codes], IS_LATIN[codes]
        is_joined = self._table[indices[:-1], indices[1:]] | (is_latin[:-1] & is_latin[1:])
        start = np.flatnonzero(~is_joined) + 1
        length = np.diff(start, append=len(codes))
        is_in_range = (length >= min_length) & (length <= max_length)
        start, length = start[is_in_range], length[is_in_range]
        powers = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, max_length + 1, dtype=np.uint64)
        terms = codes[expand_ranges(start, length)] * powers[get_segment_offsets(length)]
        key = np.add.reduceat(terms, get_start_offsets(length))
        return Pieces(start.astype(np.int32), length.astype(np.int16), key)
