"""Detects a file's format from its content and extension."""

import json
import re
from collections import Counter
from pathlib import Path

from data_tools.common.errors import UserError
from data_tools.common.formats import EXTENSIONS, Format
from data_tools.readers.cells import has_number_column, split_sample
from data_tools.readers.column_names import is_common_name, is_known_name, normalize_name
from data_tools.readers.lines import get_extension, open_text, read_prefix
from data_tools.readers.source import Source
from data_tools.readers.tagged import SAMPLE_LINES, is_tagged_sample
from data_tools.readers.text import FASTTEXT_LABEL

SAMPLE_CHARACTERS = 200_000
UNSUPPORTED_EXTENSIONS = {"doc", "docx", "pdf", "zip"}
UNSUPPORTED_SIGNATURES = (b"%PDF-", b"\xd0\xcf\x11\xe0")
SUBTITLE_EXTENSIONS = {"srt", "vtt", "ass", "ssa", "lrc"}
SUBTITLES = re.compile(r"\s*(WEBVTT|\[Script Info\]|(\d+\s*\n)?[\d:]{5,}[,.]\d+ *--> *\d)")
XML_START = re.compile(r"\s*(<\?xml|<(mteval|srcset|refset|doc)\b.*<seg\b)", re.DOTALL | re.I)
JSON_START = re.compile(r'\s*(\[\s*\{\s*"|\{\s*\n\s*"|\[\s*\n\s*["\[])')


def resolve_format(path: Path, source: Source) -> Source:
    """Return a copy of `source` whose `format` is set for `path`, one of its files."""
    return source.model_copy(update={"format": source.format or _detect_format(path, source)})


def is_subtitle_file(path: Path, start: str) -> bool:
    """Return whether the file at `path`, whose text begins with `start`, has subtitles."""
    return get_extension(path) in SUBTITLE_EXTENSIONS or bool(SUBTITLES.match(start))


def _detect_format(path: Path, source: Source) -> Format:
    extension, signature = get_extension(path), read_prefix(path, 8)
    by_extension = EXTENSIONS.get(extension)
    if extension in UNSUPPORTED_EXTENSIONS or signature.startswith(UNSUPPORTED_SIGNATURES):
        raise UserError(f"{path}: unsupported file format. Save it as text, CSV or xlsx.")
    if signature.startswith(b"PK\x03\x04"):
        return "xlsx"
    if signature.startswith(b"PAR1\x15"):
        return "parquet"
    if by_extension in ("xlsx", "parquet", "arrow"):
        return by_extension
    if by_extension == "xml" or signature.startswith(b"<?xml"):
        return "xml"
    if source.separator:
        return "csv"

    with open_text(path, source.encoding) as file:
        text = file.read(SAMPLE_CHARACTERS).removeprefix("\ufeff")
        lines = text.split("\n")
        lines = (lines[:-1] or lines if file.read(1) else lines)[:SAMPLE_LINES]
    may_be_tagged = by_extension in (None, "tsv") and not source.text
    if source.is_format_1:
        is_tagged = may_be_tagged and is_tagged_sample(lines) and "O" in text.split()
        return "tagged" if is_tagged else by_extension or ("csv" if source.queries else "text")
    if is_subtitle_file(path, text):
        raise UserError(
            f"{path} contains subtitles, which only dapt punctuate reads. Extract the cue text."
        )
    nonblank_lines = [line for line in lines if line.strip()]
    if JSON_START.match(text) or _is_json(nonblank_lines):
        return "json"
    if XML_START.match(text):
        return "xml"
    fasttext_count = sum(bool(FASTTEXT_LABEL.search(line)) for line in nonblank_lines)
    has_header = any(map(is_known_name, re.split("[\t,]", lines[0])))
    if 2 * fasttext_count > len(nonblank_lines) and by_extension != "json" and not has_header:
        return "fasttext"
    if may_be_tagged and is_tagged_sample(lines):
        return "tagged"
    return by_extension or _detect_table(path, nonblank_lines, source)


def _is_json(lines: list[str]) -> bool:
    """Return whether most lines are objects, or the only line is an array of strings or pairs."""

    def get_type(line: str) -> type | None:
        try:
            return type(json.loads(line))
        except (ValueError, RecursionError):
            return None

    if len(lines) == 1 and re.match(r'\s*\[\s*["\[]', lines[0]):
        return get_type(lines[0]) is list
    lines = lines[:20]
    object_count = sum(line.lstrip().startswith("{") and get_type(line) is dict for line in lines)
    return object_count > 0 and 2 * object_count >= len(lines)


def _detect_table(path: Path, lines: list[str], source: Source) -> Format:
    """Detect the format if the extension is unknown. Leading and trailing tabs are ignored."""
    columns = [*(source.text or []), source.label, source.group]
    source_names = {normalize_name(name) for name in columns if isinstance(name, str)}
    has_column_keys = any(column is not None for column in [*columns, source.header])
    for separator in ("_!_", "\t"):
        widths = Counter(
            line.strip().count(separator) for line in lines if separator in line.strip()
        )
        fraction = max(widths.values(), default=0) / max(len(lines), 1)
        has_header = any(map(is_known_name, lines[0].split(separator))) if widths else False
        if fraction >= 0.75 or (widths and (has_column_keys or has_header)):
            return "tsv"
        if widths.total() > len(lines) / 2:
            raise UserError(
                f"{path}: most lines have {separator!r}, but not the same number of columns. Set "
                "'format' (--input-format) to text, or to tsv to find the irregular row."
            )
    for separator in ",;|":
        rows = split_sample(lines, separator)
        if not rows or sum(len(cells) == len(rows[-1]) > 1 for cells in rows) <= 0.75 * len(rows):
            continue
        has_header = any(
            len(cells) > 1
            and (
                source_names & set(map(normalize_name, cells))
                or sum(map(is_common_name, cells)) > 1
            )
            for cells in rows[:4]
        )
        if has_header or has_number_column(rows) or has_column_keys:
            return "csv"
    return "tsv" if has_column_keys else "text"
