"""Reference positions: the Chinese tokens that continue a word, counting [CLS] as 0."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from data_tools.common.errors import UserError
from data_tools.common.ragged import Array, get_segment_offsets, sum_segments
from data_tools.common.records import Record, get_single_text, split_into_blocks
from data_tools.tokenization.segmenter import Segmenter
from data_tools.tokenization.tokens import CHINESE_WORD, WORD_START, Vocabulary

MIN_CHECKED_CHARACTERS = 20


class ReferenceCheck:
    """Detects files whose reference lists are all empty, which would disable whole-word masking."""

    def __init__(self) -> None:
        self._character_counts: Counter[Path] = Counter()
        self._paths_with_positions: set[Path] = set()

    def add_record(self, record: Record) -> None:
        """Record whether `record` has positions, or else count its Chinese characters."""
        if record.references:
            self._paths_with_positions.add(record.path)
        elif record.path not in self._paths_with_positions:
            words = CHINESE_WORD.findall(record.texts[0])
            self._character_counts[record.path] += sum(map(len, words))

    def reject_empty_files(self) -> None:
        """Raise a `UserError` for a file that has enough Chinese text but no positions."""
        for path, count in self._character_counts.items():
            if count >= MIN_CHECKED_CHARACTERS and path not in self._paths_with_positions:
                raise UserError(
                    f"Every reference list for {path} is empty, so no word has two characters. "
                    "Remove the references, or regenerate them with `dapt data ref`."
                )


def make_references(
    records: Iterable[Record], vocabulary: Vocabulary, segmenter: Segmenter
) -> Iterator[tuple[str, list[int]]]:
    """Yield each record's text and its reference positions."""
    for block in split_into_blocks(records):
        texts = [get_single_text(record, "a reference list") for record in block]
        tokens = vocabulary.tokenize_texts(texts, segmenter)
        is_listed = (tokens.flags & WORD_START == 0) & vocabulary.is_chinese[tokens.ids]
        positions = (get_segment_offsets(tokens.counts) + 1)[is_listed]
        by_text = np.split(positions, sum_segments(is_listed, tokens.counts).cumsum()[:-1])
        yield from zip(texts, (part.tolist() for part in by_text), strict=True)


def apply_references(
    positions: list[int], ids: Array, flags: Array, vocabulary: Vocabulary, location: str
) -> None:
    """Set `WORD_START` in place in one text's `flags` from its reference `positions`.

    `ids` and `flags` have one entry per token. `location` prefixes error messages.
    """
    for position in positions:
        if not 2 <= position <= len(ids):
            problem = f"the text has {len(ids)} tokens, and only the second onward can be listed"
        elif vocabulary.is_chinese[token := ids[position - 1]] or token == vocabulary.unknown_id:
            continue
        else:
            problem = f"that token, '{vocabulary.tokens[token]}', is not Chinese"
        raise UserError(
            f"{location}: reference position {position} is invalid: {problem}. "
            "Regenerate the references from this text, with this model's tokenizer."
        )
    starts_word = ~vocabulary.is_continuation[ids]
    starts_word[np.array(positions, np.int64) - 1] = False
    flags[:] = np.where(starts_word, flags | WORD_START, flags & ~np.uint8(WORD_START))
