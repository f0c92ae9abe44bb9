"""Converts entity annotations, as token tags or spans, to one tag per character."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from data_tools.common.records import Record

ENTITY_TAG = re.compile(r"([BIMESLU])[-_](\S+)", re.IGNORECASE)
TOKEN_SEPARATOR = re.compile(r"[ \xa0\x02]")
Span = tuple[int, int, str]


def expand_tag(tag: str, length: int) -> list[str]:
    """Return `length` BIO tags, one per character of a token tagged `tag`."""
    if not (entity := ENTITY_TAG.fullmatch(tag)):
        return ["O"] * length
    inside = f"I-{entity[2]}"
    return [f"B-{entity[2]}" if entity[1].upper() in "BSU" else inside] + [inside] * (length - 1)


def append_token(record: Record, token: str, tags: list[str], separates_words: bool) -> None:
    """Append `token` and its `tags`. With `separates_words`, a space separates ASCII tokens."""
    assert record.tags is not None
    if separates_words and record.texts[0] and record.texts[0][-1].isascii() and token[0].isascii():
        token, tags = f" {token}", [tags[0] if tags[0].startswith("I-") else "O", *tags]
    record.texts[0] += token
    record.tags += tags


def find_entity_spans(tags: Sequence[str]) -> list[Span]:
    """Return (start, end, type) of each entity. An I that continues no entity counts as a B."""
    spans: list[Span] = []
    for offset, tag in enumerate(tags):
        if tag[0] == "I" and spans and spans[-1][1:] == (offset, tag[2:]):
            spans[-1] = spans[-1][0], offset + 1, tag[2:]
        elif tag != "O":
            spans.append((offset, offset + 1, tag[2:]))
    return spans


def add_entity_tags(record: Record, text: Any, label: Any) -> bool:
    """Set the record's text and tags if `label` annotates entities. Return whether it does."""
    if isinstance(label, str) and TOKEN_SEPARATOR.search(label.strip()):
        label = TOKEN_SEPARATOR.split(label.strip())
    elif isinstance(label, str) and isinstance(text, str) and _is_tag(label) and " " not in text:
        # Either a one-token sentence, or a class with a name such as B-level.
        record.tags = expand_tag(label, len(text))
    if isinstance(label, list) and label and all(map(_is_tag, label)):
        return _add_token_tags(record, text, label)
    is_span_list = isinstance(label, list) and all(isinstance(s, dict | list) for s in label)
    if not isinstance(text, str) or not (isinstance(label, dict) or is_span_list):
        return False
    record.texts, tags = [text], ["O"] * len(text)
    try:
        for start, end, entity_type in _read_spans(text, label):
            if not 0 <= start < end <= len(text) or set(tags[start:end]) != {"O"}:
                raise ValueError(f"{start} to {end} overlaps another span, or is outside the text")
            tags[start:end] = expand_tag(f"B-{entity_type}", end - start)
        record.tags = tags
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        record.label_error = f"the entity spans are invalid ({error})"
    return True


def _is_tag(tag: object) -> bool:
    return isinstance(tag, str) and (tag == "O" or bool(ENTITY_TAG.fullmatch(tag)))


def _add_token_tags(record: Record, text: Any, tags: list[str]) -> bool:
    if isinstance(text, str):
        tokens = TOKEN_SEPARATOR.split(text.strip(" "))
        tokens = list(text) if len(tokens) != len(tags) == len(text) else tokens
    elif isinstance(text, list) and all(isinstance(token, str) for token in text):
        tokens = text
    else:
        return False
    if len(tokens) != len(tags):
        record.label_error = f"there are {len(tokens)} tokens, but {len(tags)} tags"
        tags = ["O"] * len(tokens)
    record.texts, record.tags = [""], []
    has_words = any(re.fullmatch("[A-Za-z]{2,}", token) for token in tokens)
    for token, tag in zip(tokens, tags, strict=True):
        if token:
            append_token(record, token, expand_tag(tag, len(token)), has_words)
    return True


def _read_spans(text: str, label: dict[str, Any] | list[Any]) -> Iterator[Span]:
    if isinstance(label, list):  # The format of `dapt predict` and doccano.
        for span in label:
            if isinstance(span, dict):
                span = span["start"], span["end"], span.get("label") or span["type"]
            yield _parse_offset(span[0]), _parse_offset(span[1]), span[2]
        return
    for entity_type, mentions in label.items():  # CLUENER, whose ends are inclusive.
        for mention, offsets in mentions.items():
            for start, last in (map(_parse_offset, pair) for pair in offsets):
                if text[start : last + 1] != mention:
                    raise ValueError(f"'{mention}' is not at {start} to {last}")
                yield start, last + 1, entity_type


def _parse_offset(value: object) -> int:
    """Parse an integer offset, which exports may write as 3, 3.0 or "3"."""
    return int(str(value).removesuffix(".0"))
