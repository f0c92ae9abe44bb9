"""The record type that every reader yields."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from more_itertools import constrained_batches

from data_tools.common.errors import UserError

BLOCK_CHARACTERS = 65_536


class RecordType(IntEnum):
    """The structure of a record's texts."""

    TEXT = 1
    PAIR = 2
    DIALOGUE = 3


@dataclass(slots=True)
class Record:
    """A text, a pair of texts, or a question followed by its replies."""

    texts: list[str]
    path: Path
    line: int
    kind: RecordType = RecordType.TEXT
    labels: list[str | None] | None = None
    """One entry per text. A pair's label is at the index of its second text."""
    group: str | None = None
    continues: bool = False
    """Whether this line belongs to the same document as the previous line."""
    references: list[int] | None = None
    tags: list[str] | None = None
    """An entity tag for each character."""
    keys: list[dict[str, str]] | None = None
    """For each reply: its `qid`, `rid` and `line` in the replies file."""
    row: int = 0
    """The index of its input row. Each reply of a dialogue is a row."""
    reply_rows: list[int] | None = None
    """The row index of each reply, if the replies are in a separate file."""
    is_empty_row: bool = False
    """Whether this is an empty table row, which gets a prediction but is excluded from corpora."""
    label_error: str | None = None
    """Why the label cell is invalid. Raised only by a task that needs labels or tags."""
    label_list: list[Any] | None = None
    """The labels, if `label_error` is only that there are several or none."""
    word_starts: list[int] | None = None
    """The character offsets at which words start, if the file annotates them."""
    punctuated_text: str | None = None
    """For a file of punctuation tags: the text with only the tagged marks."""
    fields: tuple[Sequence[Any], Sequence[Any]] | None = None
    """The names and the values of the table row or JSON object that it was read from."""

    def get_input_fields(self, text_index: int) -> dict[str, Any]:
        """Return the fields of its row. `text_index` selects a dialogue's reply."""
        fields = {str(name): value for name, value in zip(*self.fields or ((), ()), strict=False)}
        # JSON has no NaN, which is how Parquet and pandas mark a missing number.
        fields |= {name: None for name, v in fields.items() if isinstance(v, float) and v != v}
        if self.kind != RecordType.DIALOGUE:
            return fields or {"text": self.texts[0]}
        shared = {name: value for name, value in fields.items() if not isinstance(value, list)}
        fields = (shared or {"query": self.texts[0]}) | {"reply": self.texts[text_index]}
        label = self.labels and self.labels[text_index]
        return fields | ({"label": label} if label else {})

    @property
    def punctuated_texts(self) -> list[str]:
        """The texts with their gold punctuation."""
        return [self.punctuated_text] if self.punctuated_text else self.texts

    @property
    def rows(self) -> Sequence[int]:
        """The input row indices: one per reply for a dialogue, otherwise one."""
        row_count = len(self.texts) - 1 if self.kind == RecordType.DIALOGUE else 1
        return self.reply_rows or range(self.row, self.row + row_count)

    @property
    def location(self) -> str:
        """The path and line number, for error messages."""
        return f"{self.path}, line {self.line}"


def assign_row_indices(records: Iterable[Record]) -> Iterator[Record]:
    """Yield `records` with `row` set consecutively from 0."""
    row = 0
    for record in records:
        record.row = row
        row += len(record.texts) - 1 if record.kind == RecordType.DIALOGUE else 1
        yield record


def get_single_text(record: Record, purpose: str) -> str:
    """Return the record's only text, or raise a `UserError` that names `purpose`."""
    if len(record.texts) > 1 or record.kind != RecordType.TEXT:
        raise UserError(
            f"{record.location}: {purpose} takes one text for each row, and this row has "
            f"{len(record.texts)}. Set 'text' (--text) to one column, or 'format' "
            "(--input-format) to text for whole lines."
        )
    return record.texts[0]


def split_into_blocks[T: (Record, str)](items: Iterable[T]) -> Iterator[tuple[T, ...]]:
    """Group `items` into blocks large enough to vectorize and small enough to bound memory."""

    def get_size(item: T) -> int:
        texts = item.texts if isinstance(item, Record) else [item]
        return sum(map(len, texts)) + len(texts) + 1

    return constrained_batches(items, BLOCK_CHARACTERS, get_len=get_size, strict=False)


def clean_label(cell: object) -> str | None:
    """Return `cell` as a label, or None if it is empty.

    Reverts spreadsheet conversions: 1.0 becomes 1, and TRUE becomes true.
    """
    label = "" if cell is None else str(cell).strip()
    if label.lower() in {"true", "false"}:
        return label.lower()
    if match := re.fullmatch(r"(-?\d+)(\.0+)?", label):
        return unicodedata.normalize("NFKC", match[1])  # Converts full-width digits.
    return label or None
