"""Punctuation edits, and two methods of corrupting punctuation."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from data_tools.punctuation.marks import MarkSet, can_remove, find_insertion_points

Corruption = Literal["commas", "random", "none"]
DEFAULT_CORRUPTION_RATE = 0.15
MAX_SHIFT = 3


class Edit(NamedTuple):
    """A replacement of `old` with `new`. Either may be empty."""

    position: int
    """A character offset in the original text."""
    old: str
    new: str
    confidence: float = 1.0


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """Return `text` with the non-overlapping `edits` applied."""
    parts, offset = [], 0
    for edit in sorted(edits):
        parts += [text[offset : edit.position], edit.new]
        offset = edit.position + len(edit.old)
    return "".join([*parts, text[offset:]])


def corrupt_marks(
    text: str,
    marks: MarkSet,
    method: Corruption,
    rng: np.random.Generator,
    rate: float = DEFAULT_CORRUPTION_RATE,
) -> str:
    """Return `text` with corrupted punctuation.

    The method `commas` replaces every mark with the first of `marks`. `random` moves, drops or
    swaps each mark with probability `rate`.
    """
    spans = [] if method == "none" else list(marks.find_spans(text))
    if method == "commas":
        return apply_edits(text, (Edit(a, text[a:b], marks.marks[0]) for a, b, _ in spans))
    allowed = find_insertion_points(text, marks)
    edits = []
    for span in (span for span in spans if rng.random() < rate):
        old, action = text[span.start : span.end], rng.choice(["move", "drop", "swap"])
        other_marks = [mark for mark in marks.marks if mark != span.mark]
        if action == "swap" or not can_remove(text, span):
            edits += [Edit(span.start, old, str(rng.choice(other_marks)))] if other_marks else []
            continue
        edits.append(Edit(span.start, old, ""))
        window = range(max(span.start - MAX_SHIFT, 0), min(span.end + MAX_SHIFT + 1, len(allowed)))
        if action == "move" and (offsets := [offset for offset in window if allowed[offset]]):
            offset = int(rng.choice(offsets))
            allowed[offset] = False
            edits.append(Edit(offset, "", span.mark))
    return apply_edits(text, edits)
