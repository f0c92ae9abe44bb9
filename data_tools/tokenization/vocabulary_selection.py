"""Selects the tokens of a new vocabulary from a corpus."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from data_tools.common.errors import UserError
from data_tools.common.ragged import get_start_offsets
from data_tools.common.records import Record, split_into_blocks
from data_tools.tokenization.segmenter import Segmenter
from data_tools.tokenization.tokens import CHINESE_WORD, Vocabulary

log = logging.getLogger(__name__)
Mode = Literal["characters", "mixed", "words", "trim"]
RecordReader = Callable[[], Iterable[Record]]
MAX_VIOLATION_FRACTION = 0.1


@dataclass
class TokenSelection:
    """A new vocabulary, and how to initialize its embeddings."""

    tokens: list[str]
    """The new vocabulary: the kept tokens in their old order, and then the new ones."""
    parts: list[list[int]]
    """For each token, the old ids whose mean embedding initializes it."""


def select_tokens(
    read_records: RecordReader, old: Vocabulary, segmenter: Segmenter, mode: Mode, min_count: int
) -> TokenSelection:
    """Return the vocabulary that `mode` derives from `old` for a corpus.

    `read_records` must return a new iterable on each call. A new token needs `min_count`
    occurrences.
    """

    def read_blocks() -> Iterator[list[str]]:
        return (
            [text for record in block for text in record.texts]
            for block in split_into_blocks(read_records())
        )

    characters = [] if mode == "trim" else _find_unknown_characters(read_blocks(), old, min_count)
    words = []
    if mode in ("mixed", "words"):
        words = _find_frequent_words(read_blocks(), old, segmenter, min_count)
        words = _drop_boundary_violators(words, read_blocks(), old, segmenter)
    new = old.add_tokens(characters, words)
    counts = np.zeros(len(new.tokens), np.int64)
    for texts in read_blocks():
        counts += np.bincount(new.tokenize_texts(texts).ids, minlength=len(counts))
    if not counts.any():
        raise UserError("The input contains no text. Add text, or specify another file.")

    is_kept = np.ones(len(counts), bool)
    if mode in ("words", "trim"):
        is_kept = counts >= (min_count if mode == "words" else 1)
        is_kept[[new.pad_id, new.unknown_id, new.cls_id, new.sep_id, new.mask_id]] = True
    unknown_count = counts[new.unknown_id] + counts[~is_kept].sum()
    log.info("Unknown tokens in this text: %.2f%%", 100 * unknown_count / counts.sum())
    ids = np.flatnonzero(is_kept).tolist()
    tokens = [new.tokens[i] for i in ids]
    parts = [
        [i] if i < len(old.tokens) else old.encode_text(token.removeprefix("##"))
        for i, token in zip(ids, tokens, strict=True)
    ]
    return TokenSelection(tokens, parts)


def _find_unknown_characters(
    blocks: Iterable[list[str]], old: Vocabulary, min_count: int
) -> list[str]:
    """Return tokens for unknown characters, in `##` form if not first in a run (of emoji, say)."""
    runs: Counter[str] = Counter()
    for texts in blocks:
        tokens = old.tokenize_texts(texts)
        runs.update(tokens.get_token_texts(tokens.ids == old.unknown_id, texts))
    counts: Counter[str] = Counter()
    forms: dict[str, str] = {}
    for run, count in runs.items():
        for index, character in enumerate(old.normalize_text(run).strip()):
            counts[character] += count
            forms["##" * (index > 0) + character] = character
    selected = [form for form, c in forms.items() if counts[c] >= min_count and form not in old.ids]
    return sorted(selected, key=lambda form: -counts[forms[form]])


def _find_frequent_words(
    blocks: Iterable[list[str]], old: Vocabulary, segmenter: Segmenter, min_count: int
) -> list[str]:
    counts = Counter(word for texts in blocks for word in segmenter.split_words("\n".join(texts)))
    return [
        word
        for word, count in counts.most_common()
        if count >= min_count and CHINESE_WORD.fullmatch(word) and word not in old.ids
    ]


def _drop_boundary_violators(
    words: Sequence[str], blocks: Iterable[list[str]], old: Vocabulary, segmenter: Segmenter
) -> list[str]:
    """Drop words that often match across word boundaries.

    transformers matches an added token wherever it is a substring, such as 和服 in 和服务.
    """
    extended = old.add_tokens([], words)
    matches, violations = np.zeros((2, len(extended.tokens)))
    for texts in blocks:
        tokens = extended.tokenize_texts(texts)
        text_starts = get_start_offsets(np.fromiter(map(len, texts), np.int64) + 1)
        start, end = (tokens.offsets + text_starts.repeat(tokens.counts)[:, None]).T
        boundary = np.append(segmenter.find_boundaries("\n".join(texts))[0], True)
        word_ids = boundary.cumsum()
        # A match inside one longer word, or of several complete words, is harmless.
        crosses_boundary = word_ids[end - 1] > word_ids[start]
        matches += np.bincount(tokens.ids, minlength=len(matches))
        violations += np.bincount(
            tokens.ids, crosses_boundary & ~(boundary[start] & boundary[end]), len(matches)
        )
    is_safe = {
        w: violations[extended.ids[w]] <= MAX_VIOLATION_FRACTION * matches[extended.ids[w]]
        for w in words
    }
    if excluded := [word for word in words if not is_safe[word]]:
        log.info(
            "Excluded %d words that often match across word boundaries, such as %s",
            *(len(excluded), " ".join(excluded[:10])),
        )
    return [word for word in words if is_safe[word]]
