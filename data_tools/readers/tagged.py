"""Reads one token and tag per line. Tags mark entities, word boundaries or punctuation."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from data_tools.common.errors import UserError
from data_tools.common.records import Record
from data_tools.punctuation.marks import PAUSES, SENTENCE_ENDS, blank_pauses
from data_tools.readers.annotations import ENTITY_TAG, append_token, expand_tag
from data_tools.readers.lines import read_lines
from data_tools.readers.source import Source

MARK_NAMES = {"COMMA": ",", "PERIOD": ".", "QUESTION": "?", "EXCLAMATION": "!", "COLON": ":"}
WORD_TAGS = {"B", "M", "I", "E", "S"}
SAMPLE_LINES = 1000
# A file without blank lines is split at the first sentence end after this many characters.
MIN_SPLIT_LENGTH = 200


class Dialect(NamedTuple):
    """The conventions of a tagged file, detected from its first lines."""

    has_word_tags: bool
    has_position_digits: bool
    """As in the Weibo NER corpus: each character is followed by its index in its word."""
    has_words: bool
    has_mark_tags: bool
    has_sentences: bool


def is_tagged_sample(sample: Sequence[str]) -> bool:
    """Return whether `sample`, the first lines of a file such as train.txt, has a tag column."""
    rows = [fields for line in sample if (fields := line.split())]
    width = max(map(len, rows), default=0)
    # CoNLL has additional columns, the same number on every line.
    width = width if width <= 4 and all(len(fields) == width for fields in rows) else 2
    tagged_count = sum(len(fields) <= width and _is_tag(fields[-1]) for fields in rows)
    has_outside_tag = any(len(fields) == width and fields[-1] == "O" for fields in rows)
    is_header = any(fields[-1].lower() == "label" for fields in rows[:1])
    is_tagged = tagged_count > 0.9 * len(rows) and has_outside_tag and width > 1
    return (is_tagged and not is_header) or _has_word_tags(rows)


def read_tagged(path: Path, source: Source) -> Iterator[Record]:
    """Yield records with punctuation tags inserted in the text, and an entity tag per character."""
    dialect, record = _detect_dialect(path, source), None
    for line_number, line in read_lines(path, source.encoding):
        if line.strip() and not line.startswith("-DOCSTART-"):
            record = record or Record([""], path, line_number, tags=[])
            _add_line(record, line, dialect, f"{path}, line {line_number}")
        if record and (not line.strip() or _should_split(record.texts[0], line, dialect)):
            yield record
            record = None
    if record:
        yield record


def _should_split(text: str, line: str, dialect: Dialect) -> bool:
    """Return whether to end the record after `line`, for a file without blank lines."""
    ends_word = dialect.has_word_tags and line.rstrip()[-1] in "EeSs"
    can_split = (text[-1] in SENTENCE_ENDS or ends_word) and not dialect.has_sentences
    return len(text) >= MIN_SPLIT_LENGTH * (1 if can_split else 50)


def _detect_dialect(path: Path, source: Source) -> Dialect:
    sample = [line.split() for _, line in islice(read_lines(path, source.encoding), SAMPLE_LINES)]
    rows = [fields for fields in sample if len(fields) > 1]
    tokens = [fields[0] for fields in rows]
    has_words = any(re.fullmatch("[A-Za-z]{2,}", token) for token in tokens)
    if source.is_format_1:
        return Dialect(False, False, has_words, False, False)
    digit_count = sum(bool(re.fullmatch(r".\d{1,2}", token)) for token in tokens)
    return Dialect(
        _has_word_tags(rows),
        digit_count > 0.9 * len(tokens) and not all(token.isascii() for token in tokens),
        has_words,
        any(fields[-1].upper() in (*MARK_NAMES, *PAUSES) for fields in rows),
        any(
            not line and above and below
            for above, line, below in zip(sample, sample[1:], sample[2:], strict=False)
        ),
    )


def _has_word_tags(rows: list[list[str]]) -> bool:
    pairs = [fields for fields in rows if len(fields) == 2 and len(fields[0]) == 1]
    tags = {tag.upper() for _, tag in pairs}
    return len(pairs) > 0.9 * len(rows) and tags <= WORD_TAGS and "B" in tags and len(tags) > 1


def _is_tag(tag: str) -> bool:
    return tag.upper() in ("O", *MARK_NAMES, *PAUSES) or bool(ENTITY_TAG.fullmatch(tag))


def _add_line(record: Record, line: str, dialect: Dialect, location: str) -> None:
    fields = line.split()
    token, tag = fields[0] if len(fields) > 1 else " ", fields[-1]
    is_valid = tag.upper() in WORD_TAGS if dialect.has_word_tags else _is_tag(tag)
    if not is_valid or (len(fields) == 1 and not line[0].isspace()):
        raise UserError(
            f"{location}: expected a token and its tag (O, a mark such as ， or COMMA, an entity "
            f"tag such as B-PER, or one of B, M, E and S), but found '{line[:40]}'."
        )
    if dialect.has_position_digits:
        token = token[0] + token[1:].rstrip("0123456789")
    mark, start = "", len(record.texts[0])
    if dialect.has_word_tags:
        record.word_starts = [*(record.word_starts or []), *[start] * (tag.upper() in "BS")]
    elif tag.upper() != "O" and not ENTITY_TAG.fullmatch(tag):
        mark = MARK_NAMES.get(tag.upper(), tag)
    append_token(record, token + mark, expand_tag(tag, len(token + mark)), dialect.has_words)
    if dialect.has_mark_tags:
        space = record.texts[0][start : len(record.texts[0]) - len(token + mark)]
        bare_token = token if token.isalpha() or len(token) == 1 else blank_pauses(token)
        record.punctuated_text = (record.punctuated_text or "") + space + bare_token + mark
