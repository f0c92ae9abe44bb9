"""Files that are punctuated as a whole: subtitles, and a speech recognizer's JSON."""

import codecs
from pathlib import Path
from typing import Any, Literal, NamedTuple

from data_tools.common.errors import UserError
from data_tools.punctuation.transcripts import is_transcript
from data_tools.readers.detection import SAMPLE_CHARACTERS, is_subtitle_file
from data_tools.readers.json_syntax import parse_json
from data_tools.readers.lines import (
    detect_encoding,
    get_extension,
    open_text,
    read_prefix,
    report_read_errors,
)
from data_tools.readers.source import Source, find_matching_files

MAX_DOCUMENT_BYTES = 50_000_000
TIME_KEYS = ('"segments"', '"timestamp"', '"start"', '"offsets"')


class Document(NamedTuple):
    """A file's `text`, which `encoding` converts back to its bytes, BOM and line endings too.

    Attributes:
        values: A transcript's JSON value, or that of each of its lines.
    """

    kind: Literal["subtitles", "transcript"]
    text: str
    encoding: str
    values: list[Any]


def read_document(source: Source) -> Document | None:
    """Return None if `source` has lines or rows of text instead."""
    if source.text or source.format not in (None, "json", "jsonl") or not source.path:
        return None
    paths = find_matching_files(source.path)
    document = _read_file(paths[0], source.encoding)
    if document and len(paths) > 1:
        raise UserError(f"{source.path} matches {len(paths)} files. Punctuate them one at a time.")
    return document


def _read_file(path: Path, encoding: str | None) -> Document | None:
    if read_prefix(path, 4) in (b"PK\x03\x04", b"PAR1") or get_extension(path) == "arrow":
        return None
    with open_text(path, encoding) as file:
        start = file.read(SAMPLE_CHARACTERS).removeprefix("\ufeff")
    if is_subtitle_file(path, start):
        return Document("subtitles", *_decode_file(path, encoding), [])
    # A long recording's whole text can precede its first time, and fill the sample.
    has_times = any(key in start for key in TIME_KEYS) or start.count("\n") < 9
    if not (start.lstrip().lstrip("[").lstrip().startswith("{") and has_times):
        return None
    first_line, _, rest = start.strip().partition("\n")
    is_json_lines = first_line.rstrip().endswith("}") and rest.lstrip().startswith("{")
    if is_json_lines and not is_transcript(_parse_value(first_line)):
        return None
    is_too_large = len(read_prefix(path, MAX_DOCUMENT_BYTES + 1)) > MAX_DOCUMENT_BYTES
    if is_too_large and '"segments"' not in start and not is_json_lines:
        return None  # An array of rows, which is read incrementally.
    text, encoding = _decode_file(path, encoding)
    content = text.removeprefix("\ufeff")
    if is_json_lines:
        lines = enumerate(content.split("\n"), 1)
        values = [parse_json(line, f"{path}, line {i}") for i, line in lines if line.strip()]
        return Document("transcript", text, encoding, values)
    value = _parse_value(content)
    items = value if isinstance(value, list) else [value]
    return (
        Document("transcript", text, encoding, [value]) if any(map(is_transcript, items)) else None
    )


def _parse_value(text: str) -> Any:
    """Return None for invalid JSON, which the reader of rows then reports with its line."""
    try:
        return parse_json(text, "")
    except UserError:
        return None


def _decode_file(path: Path, encoding: str | None) -> tuple[str, str]:
    if len(data := read_prefix(path, MAX_DOCUMENT_BYTES + 1)) > MAX_DOCUMENT_BYTES:
        raise UserError(f"{path} is larger than {MAX_DOCUMENT_BYTES:,} bytes. Split it.")
    encoding = codecs.lookup(encoding or detect_encoding(path)).name.removesuffix("-sig")
    if encoding == "utf-16":
        encoding += "-be" if data.startswith(codecs.BOM_UTF16_BE) else "-le"
    with report_read_errors(path):
        return data.decode(encoding), encoding
