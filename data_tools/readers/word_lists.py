"""User dictionaries and lists of entity names."""

import re
from collections.abc import Iterator
from pathlib import Path

from data_tools.readers.cells import read_delimited_rows
from data_tools.readers.containers import read_workbook_rows
from data_tools.readers.lines import get_extension, read_lines

# jieba's format: a word, then optionally its count and its part of speech.
JIEBA_ENTRY = re.compile(r"(.+?)(?:\s+(\d+))?(?:\s+[a-z]+)?")
_NUMBER = r"[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
# Also accepts other separators and scores. In `apple pay`, `pay` is not a part of speech.
ENTRY = re.compile(
    rf"(.+?)(?:[\s,，;|]+({_NUMBER})(?:[\s,，;|]+[a-zA-Z]+)?|(?<=[^\x00-\x7f])[\s,;|]+[a-z]{{1,4}})?"
    r"[\s,;|]*"
)


def read_dictionary(path: Path, is_format_1: bool = False) -> Iterator[tuple[str, int | None]]:
    """Yield each word, with its count if it has one."""
    if is_format_1:
        entries = (JIEBA_ENTRY.fullmatch(line.strip()) for _, line in read_lines(path))
        yield from ((entry[1], int(entry[2]) if entry[2] else None) for entry in entries if entry)
        return
    for cells in _read_rows(path):
        if len(cells) == 1 and (entry := ENTRY.fullmatch(cells[0])):
            cells = [entry[1], entry[2] or ""]
        yield cells[0], int(cells[1]) if re.fullmatch(r"\d{1,12}", cells[1]) else None


def read_entities(path: Path, is_format_1: bool = False) -> list[str]:
    """Return the entity name on each row of `path`, without a trailing count or score."""
    if is_format_1:
        return [line.strip() for _, line in read_lines(path) if line.strip()]
    return [re.sub(f"[,，]{_NUMBER}$", "", cells[0]) for cells in _read_rows(path)]


def _read_rows(path: Path) -> Iterator[list[str]]:
    """Yield the non-empty cells of each non-empty row."""
    if get_extension(path) == "xlsx":
        rows = read_workbook_rows(path)
    else:
        rows = read_delimited_rows(path, None, None if get_extension(path) == "csv" else "\t", ",")
    return filter(None, ([cell.strip() for cell in cells if cell.strip()] for _, cells in rows))
