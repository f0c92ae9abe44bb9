"""Selects a table's text, label and group columns, and converts rows to records."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_tools.common.errors import UserError, suggest_choice
from data_tools.common.labels import describe_label_list
from data_tools.common.records import Record, RecordType, clean_label
from data_tools.readers.annotations import add_entity_tags
from data_tools.readers.column_names import (
    LABEL_NAMES,
    TAG_NAMES,
    TEXT_NAMES,
    is_number,
    normalize_name,
)
from data_tools.readers.source import Column, Source

# A number, an id, a date or a class code: anything but natural language.
CODE = re.compile(r"[!-~]*|[\d:/ .T-]+")


@dataclass(frozen=True)
class Columns:
    """The indices of a table's text, label and group columns."""

    text: list[int]
    label: int | None
    group: int | None

    def build_record(self, cells: Sequence[Any], path: Path, line: int) -> Record:
        """Return the record for the row `cells`, which starts at `line` of `path`."""
        values = [cells[column] for column in self.text]
        label = None if self.label is None or is_missing(cells[self.label]) else cells[self.label]
        record = Record([], path, line, RecordType.PAIR if len(values) == 2 else RecordType.TEXT)
        if self.group is not None and not is_missing(cells[self.group]):
            record.group = clean_label(cells[self.group])
        if len(values) == 1 and label is not None and add_entity_tags(record, values[0], label):
            return record
        record.texts = [_convert_to_text(value, record) for value in values]
        if isinstance(label, list) and len(label) == 1:
            label = label[0]
        if isinstance(label, list | dict):
            record.label_error = describe_label_list(label)
            record.label_list = label if isinstance(label, list) else None
        elif self.label is not None:
            record.labels = [*[None] * (len(values) - 1), clean_label(label)]
        return record


def is_missing(value: object) -> bool:
    """Return whether `value` is None, or one of pandas' missing values: NaN, NA or NaT."""
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>", "NaT"))


def _convert_to_text(value: object, record: Record) -> str:
    if isinstance(value, str | int | float) or is_missing(value):
        return "" if is_missing(value) else str(value)
    raise UserError(
        f"{record.location}: the text is a {type(value).__name__} ({value!r:.40}), not a string. "
        "Join it into one string, or set 'text' to another column."
    )


def find_column(column: Column, header: Sequence[object], location: str) -> int:
    """Return the index in `header` of `column`, a name or an index. `location` prefixes errors."""
    names = [normalize_name(name) for name in header]
    if isinstance(column, int):
        if column >= len(names):
            raise UserError(
                f"{location}: no column {column}; the indices are 0 to {len(names) - 1}. If "
                "columns are missing, set 'separator' (--separator)."
            )
        return column
    if normalize_name(column) not in names:
        raise UserError(f"{location}: no column '{column}'. {suggest_choice(column, names)}")
    if names.count(normalize_name(column)) > 1:
        raise UserError(f"{location}: two columns are named '{column}'. Use an index instead.")
    return names.index(normalize_name(column))


def choose_columns(
    header: Sequence[object],
    source: Source,
    location: str,
    sample: Sequence[Sequence[Any]] = (),
    expects_pairs: bool = False,
) -> Columns:
    """Select columns by `source`, else by conventional names, else by the rows in `sample`.

    With `expects_pairs`, two columns of natural language are a pair, not a text and its label.
    """
    names = [normalize_name(name) for name in header]
    default_text = next((option for option in TEXT_NAMES if set(option) <= set(names)), ())
    default_label = next((name for name in (*LABEL_NAMES, *TAG_NAMES) if name in names), None)
    text = [find_column(column, header, location) for column in source.text or default_text]
    label, group = (
        None if column is None else find_column(column, header, location)
        for column in (default_label if source.label is None else source.label, source.group)
    )
    unused = [index for index in range(len(names)) if index not in (*text, label, group)]
    has_names = names != [str(index) for index in range(len(names))]
    if not text and len(unused) == 1:
        text = unused
    elif sample and not default_text:
        values = {index: [str(cells[index]).strip() for cells in sample] for index in unused}
        texts, labels = _classify_columns(values, len(text), expects_pairs, label is None)
        if not text and len(texts) <= (2 if expects_pairs or not has_names else 1):
            text = texts
        if label is None and len(labels) == 1:
            label = labels[0]
    if not text:
        raise UserError(
            f"{location}: cannot detect the text column among {', '.join(names)}. Set 'text' "
            "(--text) and 'label' to a column name or a zero-based index."
        )
    return Columns(text, label, group)


def _classify_columns(
    values: dict[int, list[str]], text_count: int, expects_pairs: bool, needs_label: bool
) -> tuple[list[int], list[int]]:
    """Return the indices of the natural-language columns and of the candidate label columns."""
    values = {index: list(filter(None, cells)) for index, cells in values.items() if any(cells)}
    codes = [i for i, cells in values.items() if all(CODE.fullmatch(cell) for cell in cells)]
    texts = [index for index in values if index not in codes]
    labels = [index for index in codes if not _is_id_column(values[index])]
    if needs_label and not labels and len(texts) + text_count > 1 + expects_pairs:
        # The column of class names is the one with the fewest distinct values.
        counts = {index: len(set(values[index])) for index in texts}
        labels = [
            index
            for index in texts
            if 2 * counts[index] <= len(values[index]) and max(map(len, values[index])) <= 20
            if text_count or all(counts[index] < counts[i] for i in texts if i != index)
        ]
    return [index for index in texts if index not in labels], labels


def _is_id_column(cells: list[str]) -> bool:
    if len(set(cells)) < len(cells) or any(is_number(cell) and "." in cell for cell in cells):
        return False
    return len(cells) > 2 or not all(map(is_number, cells))
