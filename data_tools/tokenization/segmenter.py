"""Word boundaries as character offsets, from jieba's dictionary and the user's."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from data_tools.readers.word_lists import read_dictionary

# jieba's suggested count keeps a word unsplit in isolation, but not always in context. Words of two
# characters keep the suggested count, since their characters are often adjacent by chance.
MIN_LONG_WORD_COUNT = 100


class PhraseMatcher:
    """Finds phrases by leftmost-longest matching."""

    def __init__(self, phrases: Iterable[str], ignores_case: bool) -> None:
        self._ignores_case = ignores_case
        self._phrases = set(map(self._fold_case, phrases))
        self._lengths = sorted(set(map(len, self._phrases)), reverse=True)
        initials = "".join({re.escape(phrase[0]) for phrase in self._phrases})
        self._initial_pattern = re.compile(f"[{initials}]" if initials else "(?!)")

    def __contains__(self, phrase: str) -> bool:
        return self._fold_case(phrase) in self._phrases

    def find_spans(self, text: str, starts: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
        """Yield (start, end) per match.

        `starts` masks word starts; its length is `len(text) + 1`.
        """
        if not self._phrases:
            return
        text, previous_end = self._fold_case(text), 0
        for start in (match.start() for match in self._initial_pattern.finditer(text)):
            for end in (start + length for length in self._lengths if start >= previous_end):
                if end > len(text) or text[start:end] not in self._phrases:
                    continue
                # Require word boundaries, so that 镜 does not match in 眼镜, nor "AD" in "ADC".
                needs_boundaries = end - start == 1 or text[start:end].isascii()
                if not needs_boundaries or (starts[start] and starts[end]):
                    yield start, end
                    previous_end = end
                    break

    def _fold_case(self, text: str) -> str:
        """Lowercase `text`, preserving offsets: only İ has a longer lowercase form."""
        return text.replace("İ", "i").lower() if self._ignores_case else text


class Segmenter:
    """A jieba word segmenter, extended with user dictionaries and entity names."""

    def __init__(
        self,
        dictionaries: Sequence[Path] = (),
        entities: Iterable[str] = (),
        ignores_case: bool = True,
        is_format_1: bool = False,
    ) -> None:
        """With `is_format_1`, dictionaries keep the behavior that format 1 runs started with."""
        import rjieba  # It loads its dictionary, which inference does not need.

        self._jieba = rjieba.Jieba()
        entries = [entry for path in dictionaries for entry in read_dictionary(path, is_format_1)]
        for word, count in entries if is_format_1 else ():
            self._jieba.add_word(word, count, None)
        # Shorter words first, since the count that joins a word depends on those of its parts.
        entries = [] if is_format_1 else sorted(entries, key=lambda entry: len(entry[0]))
        for word, count in entries:
            suggested_count = self._jieba.add_word(word, None, None)
            min_count = max(count or 0, MIN_LONG_WORD_COUNT if len(word) > 2 else 0)
            if min_count > suggested_count:
                self._jieba.add_word(word, min_count, None)
        words = [word for word, _ in entries]
        # jieba matches one letter case only, and splits at spaces and most symbols.
        phrases = (w for w in words if w.upper() != w.lower() or len(self._jieba.cut(w, False)) > 1)
        self._phrases = PhraseMatcher(phrases, ignores_case)
        self._entities = PhraseMatcher(entities, ignores_case and not is_format_1)

    def split_words(self, text: str) -> list[str]:
        """Return the words of `text`, whose concatenation equals `text`."""
        offsets = np.flatnonzero(self.find_boundaries(text)[0]).tolist()
        return [text[start:end] for start, end in pairwise([*offsets, len(text)])]

    def has_word(self, word: str) -> bool:
        """Return whether `word` is in a dictionary.

        jieba's HMM is disabled, since it may join a word in isolation but split it in a sentence.
        """
        return word in self._phrases or len(self._jieba.cut(word, False)) == 1

    def find_boundaries(self, text: str) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return two masks of length `len(text)`: word starts, and characters inside entities."""
        starts = np.zeros(len(text) + 1, bool)
        starts[0] = True
        starts[np.fromiter(map(len, self._jieba.cut(text)), np.int64).cumsum()] = True
        in_entity = np.zeros(len(text), bool)
        for matcher in (self._phrases, self._entities):
            for start, end in matcher.find_spans(text, starts):
                starts[start:end] = False
                starts[start] = starts[end] = True
                in_entity[start:end] = matcher is self._entities
        return starts[:-1], in_entity
