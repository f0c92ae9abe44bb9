"""Detects a table's header row and the title rows above it."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from statistics import median
from typing import NamedTuple

from data_tools.common.errors import UserError
from data_tools.common.labels import PLACEHOLDER, get_label_key
from data_tools.readers.cells import Row
from data_tools.readers.column_names import (
    IDENTIFIER,
    POSSIBLE_NAME,
    is_common_name,
    is_known_name,
    is_number,
    normalize_name,
)
from data_tools.readers.source import Source

MAX_TITLE_ROWS = 5
SHORT_NAME = re.compile(r"[\w #()/.-]{1,24}")


class Preamble(NamedTuple):
    """The rows before a table's data: `title_count` title rows, then an optional header."""

    title_count: int
    has_header: bool


def find_preamble(sample: Sequence[Row], source: Source, location: str) -> Preamble:
    """Detect the preamble from `sample`, the first non-empty rows. Raise if it is ambiguous."""
    rows = [cells for _, cells in sample]
    cell_counts = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    width = Counter(reversed(cell_counts)).most_common(1)[0][0]
    columns = [*(source.text or []), source.label, source.group]
    source_names = {normalize_name(name) for name in columns if isinstance(name, str)}
    # A title has fewer cells than the header below it.
    candidates = [
        index
        for index, count in enumerate(cell_counts[: MAX_TITLE_ROWS + 1])
        if all(above < count or above == width == 1 for above in cell_counts[:index])
    ]
    first_full_row = next((index for index in candidates if cell_counts[index] >= width), 0)
    if source.header is not False:
        for index in candidates:
            if source_names & set(map(normalize_name, rows[index])):
                return Preamble(index, True)
        # Rows with a known name go first, since a title above them can resemble a header.
        for index in sorted(candidates, key=lambda i: not any(map(is_known_name, rows[i]))):
            if index and width == cell_counts[index] == 1 and not is_known_name(rows[0][0]):
                is_header = _detect_header_below_title(rows[index][0])
            elif cell_counts[index] >= width or any(map(is_known_name, rows[index])):
                is_header = _detect_header(rows[index], rows[index + 1 :])
            else:
                continue
            if source.is_format_1 and not any(map(is_known_name, rows[index])):
                is_header = _is_above_numbers(rows[index], rows[index + 1 :])
            if is_header or (is_header is None and (source.header or source.is_format_1)):
                return Preamble(index, True)
            if is_header is None:
                raise UserError(
                    f"{location}, line {sample[index][0]}: '{', '.join(rows[index]):.60}' could be "
                    "a header or data. Set 'header' to true or false (--header or --no-header)."
                )
    if source.header:
        return Preamble(first_full_row, True)
    # With no header, a short first row is a title only where its cell cannot be an id.
    is_id_column = all(is_number(cells[0]) for cells in rows[first_full_row:])
    has_titles = is_id_column and not any(is_number(cells[0]) for cells in rows[:first_full_row])
    return Preamble(first_full_row if has_titles else 0, False)


def _detect_header_below_title(cell: str) -> bool | None:
    """Like `_detect_header`, for one column: 问题 below a title can be the header or a text."""
    return is_known_name(cell) and (cell.isascii() or None)


def _detect_header(first: list[str], other_rows: list[list[str]]) -> bool | None:
    """Return whether `first` is a header, or None if that is ambiguous."""
    other_rows = [cells for cells in other_rows if cells != first]
    columns = [
        (head, [cell for cell in below if cell.strip()])
        for head, *below in zip_longest(first, *other_rows, fillvalue="")
        if head.strip()
    ]
    heads = [head for head, _ in columns]
    known_heads = list(filter(is_known_name, heads))
    if len(known_heads) > 1 or all(map(is_common_name, heads)):
        return True
    resembles_data = any(is_number(head) or head in below for head, below in columns)
    if any(head.isascii() for head in known_heads):  # A Chinese name is also an ordinary word.
        return None if resembles_data else True
    if resembles_data:
        return False
    if not all(SHORT_NAME.fullmatch(normalize_name(head)) for head in heads):
        return None if known_heads else False
    if _is_above_numbers(first, other_rows):
        is_unlabelled_row = any(PLACEHOLDER.fullmatch(get_label_key(head)) for head in heads)
        return None if is_unlabelled_row and not any(map(is_common_name, heads)) else True
    return _detect_word_header(columns)


def _detect_word_header(columns: list[tuple[str, list[str]]]) -> bool | None:
    """Like `_detect_header`, for a row of short words with no numeric column below it."""
    heads = [normalize_name(head) for head, _ in columns]
    names = [head for head in heads if is_common_name(head) or POSSIBLE_NAME.fullmatch(head)]
    identifiers = list(filter(IDENTIFIER.fullmatch, heads))
    is_latin_above_chinese = identifiers == heads and any(
        below and not any(cell.isascii() for cell in below) for _, below in columns
    )
    has_only_names = any(map(is_known_name, heads)) and set(heads) == {*names, *identifiers}
    if len(heads) > 1 and (is_latin_above_chinese or has_only_names):
        return True
    is_new_category = len(heads) > 1 and any(
        below and 5 * len(set(below)) <= len(below) for _, below in columns
    )
    is_short = all(
        len(head) <= 6 and len(below) > 1 and 2 * len(head) <= median(map(len, below))
        for head, below in columns
    )
    return None if names or is_latin_above_chinese or is_new_category or is_short else False


def _is_above_numbers(first: list[str], other_rows: list[list[str]]) -> bool:
    """Return whether `first` has no numbers, and one of its cells is above a numeric column."""
    return not any(map(is_number, first)) and any(
        head.strip() and any(below) and all(is_number(cell) for cell in below if cell.strip())
        for head, *below in zip_longest(first, *other_rows, fillvalue="")
    )
