"""Exact duplicates by hash, and near duplicates by MinHash on character trigrams."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

from rensa import RMinHash, RMinHashDeduplicator
from xxhash import xxh3_64_intdigest

from data_tools.common.records import Record, split_into_blocks

SHINGLE_LENGTH, PERMUTATION_COUNT, BAND_COUNT = 3, 64, 8
IGNORED_CHARACTERS = re.compile(r"[\W_]+")


class TextSet:
    """Texts, compared without case, character width, spaces and punctuation.

    `threshold` is the Jaccard similarity of near duplicates. At 1, only equal texts match.
    """

    def __init__(self, threshold: float) -> None:
        self._digests: set[int] = set()
        self._near = None
        if threshold < 1:
            self._near = RMinHashDeduplicator(threshold, PERMUTATION_COUNT, True, BAND_COUNT)

    def add_texts(self, texts: Sequence[str]) -> list[str | None]:
        """Add `texts` in order. Return `exact` or `near` for each that an earlier one matches."""
        kinds: list[str | None] = []
        entries = []
        for key in map(_normalize_text, texts):
            digest = xxh3_64_intdigest(key.encode())
            kinds.append("exact" if digest in self._digests else None)
            if self._near is not None and not kinds[-1]:
                entries.append((len(kinds) - 1, (str(len(self._digests)), _compute_min_hash(key))))
            self._digests.add(digest)
        if self._near is not None:
            is_added = self._near.add_pairs([entry for _, entry in entries])
            for (index, _), was_added in zip(entries, is_added, strict=True):
                kinds[index] = None if was_added else "near"
        return kinds

    def has_text(self, text: str) -> bool:
        key = _normalize_text(text)
        if xxh3_64_intdigest(key.encode()) in self._digests:
            return True
        return self._near is not None and self._near.is_duplicate("", _compute_min_hash(key))


def remove_duplicates(
    records: Iterable[Record],
    test_records: Iterable[Record],
    threshold: float,
    counts: Counter[str],
) -> Iterator[Record]:
    """Yield the first of each set of duplicates, and empty rows, and count each outcome.

    A record is removed as `test` if its first text matches any text of `test_records`.
    """
    seen, test_texts, has_test = TextSet(threshold), TextSet(threshold), False
    for block in split_into_blocks(test_records):
        test_texts.add_texts([text for record in block for text in record.texts if text.strip()])
        has_test = True
    for block in split_into_blocks(records):
        texts = ["".join(record.texts) for record in block]
        outcomes: list[str | None] = [
            "empty"
            if not text.strip()
            else "test"
            if has_test and test_texts.has_text(r.texts[0])
            else None
            for r, text in zip(block, texts, strict=True)
        ]
        indices = [index for index, outcome in enumerate(outcomes) if not outcome]
        for index, kind in zip(indices, seen.add_texts([texts[i] for i in indices]), strict=True):
            outcomes[index] = kind or "kept"
        counts.update(map(str, outcomes))
        yield from compress(block, (outcome in ("kept", "empty") for outcome in outcomes))


def _normalize_text(text: str) -> str:
    """A text of only symbols, such as emoji, keeps them."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return IGNORED_CHARACTERS.sub("", text) or text.strip()


def _compute_min_hash(key: str) -> RMinHash:
    min_hash = RMinHash(PERMUTATION_COUNT, 42)  # The deduplicator's default seed.
    min_hash.update(
        [key[i : i + SHINGLE_LENGTH] for i in range(max(len(key) - SHINGLE_LENGTH + 1, 1))]
    )
    return min_hash
