"""Converts texts to token ids, with a flag on each token that starts a word."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer

from data_tools.common.ragged import Array, get_segment_ids, get_start_offsets
from data_tools.tokenization.segmenter import Segmenter

WORD_START, IN_ENTITY = 1, 2
# For gold entities with a boundary inside a token: a flag on their tokens, and in the bits above
# it, how many of them start in the token.
MISALIGNED, MISALIGNED_COUNT_SHIFT = 4, 3
CHINESE = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
CHINESE_WORD = re.compile(f"[{CHINESE}]{{2,}}")
CHARACTERS_PER_CALL = 10_000  # The tokenizer slows down once its input exceeds the CPU cache.
RESERVED_TOKEN = re.compile(r"\[\w+\]|<\w+>")


def build_word_tokens(tokens: Sequence[str]) -> list[AddedToken]:
    """Return the Chinese words in `tokens` as added tokens.

    Added tokens are matched before BERT's tokenizer splits Chinese text into characters.
    """
    return [AddedToken(t, normalized=False) for t in tokens if CHINESE_WORD.fullmatch(t)]


class Tokens(NamedTuple):
    """The concatenated tokens of several texts."""

    ids: Array
    flags: Array
    counts: Array
    """The token count of each text."""
    offsets: Array
    """Shape (tokens, 2): each token's start and exclusive end character offset in its text."""

    def get_token_texts(self, is_selected: Array, texts: Sequence[str]) -> list[str]:
        """Return the substring of `texts` for each token that the mask `is_selected` selects."""
        spans = zip(
            get_segment_ids(self.counts)[is_selected], self.offsets[is_selected], strict=True
        )
        return [texts[text][start:end] for text, (start, end) in spans]


class Vocabulary:
    """A BERT tokenizer that treats special tokens in the input, such as `[MASK]`, as plain text."""

    def __init__(self, definition: str) -> None:
        self.definition = definition
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True
        self.ids: dict[str, int] = self._tokenizer.get_vocab()
        self.pad_id, self.unknown_id, self.cls_id, self.sep_id, self.mask_id = (
            self.ids[f"[{name}]"] for name in ("PAD", "UNK", "CLS", "SEP", "MASK")
        )

    @cached_property
    def tokens(self) -> list[str]:
        """The token of each id, or "" for an unassigned id."""
        return [self._tokenizer.id_to_token(i) or "" for i in range(max(self.ids.values()) + 1)]

    @cached_property
    def is_ordinary(self) -> Array:
        """A mask over ids: False for special, unknown and unused tokens."""
        return np.array([bool(t) and not RESERVED_TOKEN.fullmatch(t) for t in self.tokens])

    @cached_property
    def ordinary_ids(self) -> Array:
        """The ids for which `is_ordinary` is true."""
        return np.flatnonzero(self.is_ordinary)

    @cached_property
    def is_continuation(self) -> Array:
        """A mask over ids: True for `##` pieces."""
        return np.array([token.startswith("##") for token in self.tokens])

    @cached_property
    def is_chinese(self) -> Array:
        """A mask over ids: True for tokens that consist only of Chinese characters."""
        return np.array([bool(re.fullmatch(f"[{CHINESE}]+", token)) for token in self.tokens])

    def add_tokens(self, pieces: Sequence[str], words: Sequence[str]) -> "Vocabulary":
        """Return a new vocabulary with `pieces` and then `words` appended."""
        definition = json.loads(self.definition)
        added = {token: i for i, token in enumerate([*pieces, *words], len(self.tokens))}
        definition["model"]["vocab"] = self.ids | added
        tokenizer = Tokenizer.from_str(json.dumps(definition))
        tokenizer.add_tokens(build_word_tokens(words))
        return Vocabulary(tokenizer.to_str())

    @property
    def ignores_case(self) -> bool:
        """Whether the tokenizer lowercases its input."""
        return self.normalize_text("A") == "a"

    def normalize_text(self, text: str) -> str:
        """Return `text` after the tokenizer's normalization."""
        normalized: str = self._tokenizer.normalizer.normalize_str(text)
        return normalized

    def encode_text(self, text: str) -> list[int]:
        """Return the token ids of `text`, without [CLS] and [SEP]."""
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def tokenize_texts(self, texts: Sequence[str], segmenter: Segmenter | None = None) -> Tokens:
        """Return the tokens of `texts`. Without a `segmenter`, only `##` pieces continue a word."""
        call_ids = get_start_offsets(np.fromiter(map(len, texts), np.int64)) // CHARACTERS_PER_CALL
        bounds = [0, *(np.flatnonzero(np.diff(call_ids)) + 1), len(texts)]
        parts = [
            self._tokenize_batch(texts[start:end], segmenter) for start, end in pairwise(bounds)
        ]
        return Tokens(*map(np.concatenate, zip(*parts, strict=True)))

    def _tokenize_batch(self, texts: Sequence[str], segmenter: Segmenter | None) -> Tokens:
        # One call on the joined texts is much faster than one each. No token spans a line break.
        joined = "\n".join(texts)
        encoding = self._tokenizer.encode(joined, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int32)
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)
        text_starts = get_start_offsets(np.fromiter(map(len, texts), np.int64) + 1)
        counts = np.diff(np.searchsorted(offsets[:, 0], text_starts), append=len(ids))

        starts_word = ~self.is_continuation[ids]
        flags = np.zeros(len(ids), np.uint8)
        if segmenter:
            character_starts_word, in_entity = segmenter.find_boundaries(joined)
            word_ids = character_starts_word.cumsum()
            starts_word[1:] &= word_ids[offsets[1:, 0]] != word_ids[offsets[:-1, 1] - 1]
            flags[in_entity[offsets[:, 0]]] = IN_ENTITY
        flags[starts_word] |= WORD_START
        return Tokens(ids, flags, counts, offsets - np.repeat(text_starts, counts)[:, None])
