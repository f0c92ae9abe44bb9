"""Gold entity spans, and detection of entity boundaries that fall inside a token."""

from collections.abc import Iterable

import numpy as np
import regex

from data_tools.common.errors import UserError
from data_tools.common.ragged import Array, expand_ranges
from data_tools.common.records import Record
from data_tools.readers.annotations import Span, find_entity_spans
from data_tools.tokenization.tokens import MISALIGNED, MISALIGNED_COUNT_SHIFT

DIGIT, LETTER = regex.compile(r"\d"), regex.compile(r"\p{Latin}")
MAX_MISALIGNED_COUNT = 255 >> MISALIGNED_COUNT_SHIFT


def get_tags(record: Record) -> list[str]:
    """Return the record's entity tags, one per character. Raise a `UserError` if it has none."""
    if record.tags is None:
        raise UserError(
            f"{record.location}: no tags, and this task needs them. Use a file with a character "
            "and its tag (B-PER, O) on each line; or a column of tags or of entity spans."
        )
    return record.tags


def find_gold_entities(record: Record) -> list[Span]:
    """Return (start, end, type) of each entity, excluding leading and trailing whitespace."""
    entities = []
    for start, end, entity_type in find_entity_spans(get_tags(record)):
        mention = record.texts[0][start:end]
        if stripped := mention.strip():
            start += len(mention) - len(mention.lstrip())
            entities.append((start, start + len(stripped), entity_type))
    return entities


def find_split_classes(records: Iterable[Record]) -> list[regex.Pattern[str]]:
    """Return which of `DIGIT` and `LETTER` must be split per character to match gold boundaries."""
    classes = set()
    for record in (record for record in records if record.tags):
        for offset in (offset for span in find_gold_entities(record) for offset in span[:2]):
            pair = record.texts[0][max(offset - 1, 0) : offset + 1]
            digit_count, letter_count = len(DIGIT.findall(pair)), len(LETTER.findall(pair))
            if digit_count + letter_count == 2:
                classes.add(DIGIT if digit_count else LETTER)
    return [pattern for pattern in (DIGIT, LETTER) if pattern in classes]


def flag_misaligned_entities(flags: Array, token_spans: Array, entity_spans: Array) -> None:
    """Set `MISALIGNED` in place on the tokens of entities that token tags cannot represent.

    `flags` has shape (tokens,). `token_spans` (tokens, 2) and `entity_spans` (entities, 2) contain
    start and end character offsets.
    """
    if not len(token_spans):
        return
    (token_starts, token_ends), (starts, ends) = token_spans.T, entity_spans.T
    first = token_ends.searchsorted(starts, "right").clip(max=len(flags) - 1)
    last = (token_starts.searchsorted(ends) - 1).clip(min=first)
    is_misaligned = (token_starts[first] != starts) | (token_ends[last] != ends)
    first, last = first[is_misaligned], last[is_misaligned]
    flags[expand_ranges(first, last - first + 1)] |= MISALIGNED
    counts = np.bincount(first, minlength=len(flags)).clip(max=MAX_MISALIGNED_COUNT)
    flags |= (counts << MISALIGNED_COUNT_SHIFT).astype(np.uint8)
