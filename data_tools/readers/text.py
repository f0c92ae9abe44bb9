"""Plain text: a line is a segment, and a blank line ends a document."""

import re
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path

from data_tools.common.errors import UserError
from data_tools.common.labels import describe_label_list
from data_tools.common.records import Record, clean_label
from data_tools.readers.json_syntax import parse_json
from data_tools.readers.lines import read_lines
from data_tools.readers.objects import validate_references
from data_tools.readers.source import Source

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S*[^\s,])(?: ?,(?!\S))?")
REFERENCE_RULE = "A reference file needs one list for each line of the text."


def read_text(path: Path, source: Source) -> Iterator[Record]:
    """Yield one record per line, including blank lines, so that output aligns with the input."""
    records = _read_segments(path, source.encoding)
    return _add_references(records, path, source.ref, source.encoding) if source.ref else records


def read_fasttext(path: Path, source: Source) -> Iterator[Record]:
    """Yield one record per line, labelled by `__label__NAME` before or after the text."""
    for line_number, line in read_lines(path, source.encoding):
        labels = FASTTEXT_LABEL.findall(line)
        text = FASTTEXT_LABEL.sub("", line).strip()
        record = Record([text], path, line_number, is_empty_row=not line.strip())
        record.labels = [clean_label(labels[0]) if labels else None]
        if len(set(labels)) > 1:
            record.label_error, record.label_list = describe_label_list(labels), labels
        yield record


def _read_segments(path: Path, encoding: str | None) -> Iterator[Record]:
    has_documents = _has_documents(path, encoding)
    inside_document = False
    for line_number, line in read_lines(path, encoding):
        has_text = bool(line.strip())
        yield Record([line], path, line_number, continues=inside_document and has_text)
        inside_document = has_documents and has_text


def _has_documents(path: Path, encoding: str | None) -> bool:
    """Return whether a blank line separates two texts. Otherwise the lines are independent."""
    blanks = (not line.strip() for _, line in read_lines(path, encoding))
    from_first_text = dropwhile(bool, blanks)
    return any(from_first_text) and not all(from_first_text)


def _add_references(
    records: Iterator[Record], path: Path, ref: Path, encoding: str | None
) -> Iterator[Record]:
    """Attach `ref`'s lists. Blank lines have an entry each, or none as in `run_chinese_ref.py`."""
    text_count = sum(bool(line.strip()) for _, line in read_lines(path, encoding))
    skips_blanks = sum(bool(line.strip()) for _, line in read_lines(ref)) == text_count
    entries = (entry for entry in read_lines(ref) if entry[1].strip() or not skips_blanks)
    for record in records:
        is_blank = not record.texts[0].strip()
        if not (is_blank and skips_blanks):
            line_number, line = next(entries, (record.line, ""))
            location = f"{ref}, line {line_number}"
            if line.strip():
                record.references = validate_references(parse_json(line, location), location)
            if record.references if is_blank else record.references is None:
                raise UserError(f"{location} does not match {record.location}. {REFERENCE_RULE}")
        yield record
    for line_number, line in entries:
        if line.strip() not in ("", "[]"):
            raise UserError(
                f"{ref}, line {line_number} is past the end of {path}. {REFERENCE_RULE}"
            )
