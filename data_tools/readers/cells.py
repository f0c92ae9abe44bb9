"""Reads rows of cells from delimited text, such as CSV and TSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from more_itertools import peekable

from data_tools.common.errors import UserError
from data_tools.readers.column_names import is_known_name, is_number
from data_tools.readers.lines import MAX_LINE_LENGTH, read_lines

Row = tuple[int, list[Any]]
"""A row's first line number and its cells. Only Parquet has cells that are not strings."""
SAMPLE_LINES = 50
SEPARATORS = ["_!_", "\t", ",", ";", "|"]
TSV_CELL = re.compile(r'"((?:[^"\t]|"")*+)"(?=\t|\Z)|([^\t]*)')
OPEN_TSV_CELL = re.compile(r'(?:^|\t)"(?:[^"\t]|"")*+\Z')
TSV_CELL_REST = re.compile(r'(?:[^"\t]|"")*+("(?=\t|\Z)|\Z)')
MAX_LINES_IN_CELL = 1000


def read_delimited_rows(
    path: Path, encoding: str | None, separator: str | None, default_separator: str
) -> Iterator[Row]:
    """Yield every row, detecting `separator` if it is None. A blank line has no cells."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    lines = peekable(read_lines(path, encoding))
    sample = [line for _, line in lines[:SAMPLE_LINES]]
    if sample and re.fullmatch("sep=.", sample[0]):  # Excel's hint
        hint = next(lines)[1][-1]
        separator = separator or hint
    if not separator:
        separator = detect_separator(sample, default_separator)
        if separator == "\t" and not any("\t" in line for line in sample):
            _reject_other_separators(sample, path)
    if separator == "\t":
        return _parse_tsv_rows(lines)
    if len(separator) > 1:
        return (
            (line_number, line.split(separator) if line.strip() else [])
            for line_number, line in lines
        )
    return _parse_csv_rows(lines, separator, path)


def split_sample(sample: list[str], separator: str) -> list[list[str]]:
    """Return the cells of each non-blank line of `sample`."""
    lines = filter(str.strip, sample)
    if separator in ("\t", "_!_"):
        return [line.split(separator) for line in lines]
    csv.field_size_limit(MAX_LINE_LENGTH * len(sample) + 1)  # An open quote joins the lines.
    return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def has_number_column(rows: list[list[str]]) -> bool:
    """Return whether the rows after the first have equal width and a numeric first or last cell."""
    return (
        len(rows) > 2
        and all(len(cells) == len(rows[-1]) > 1 for cells in rows[1:])
        and any(all(is_number(cells[index]) for cells in rows[1:]) for index in (0, -1))
    )


def _reject_other_separators(sample: list[str], path: Path) -> None:
    for separator in ",;|":
        rows = split_sample(sample, separator)
        if has_number_column(rows) and len(rows[0]) > 1:
            raise UserError(
                f"{path} has no tabs, and could be one column or a table separated by "
                f"'{separator}'. Set 'separator' (--separator) to tab or to '{separator}'."
            )


def detect_separator(sample: list[str], default_separator: str) -> str:
    """Return the separator that gives most rows the same width.

    `csv.Sniffer` is unreliable on files with titles or prose.
    """
    if is_known_name(next(filter(str.strip, sample), "")):  # The header of a single column.
        return default_separator

    def score_separator(separator: str) -> tuple[bool, float, bool]:
        rows, is_default = split_sample(sample, separator), separator == default_separator
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        fraction = max(widths.values(), default=0) / max(len(rows), 1)
        has_header = any(len(cells) > 1 and any(map(is_known_name, cells)) for cells in rows[:4])
        if separator in ("\t", "_!_"):  # Prose contains neither.
            return fraction > 0.5, fraction * (fraction > 0.5 or is_default), is_default
        # In a TSV file, other separators are text unless they split a header.
        is_plausible = fraction > 0.5 and (has_header or default_separator != "\t")
        return False, fraction * (is_plausible or is_default), is_default

    return max(SEPARATORS, key=score_separator)


def _parse_csv_rows(lines: Iterator[tuple[int, str]], separator: str, path: Path) -> Iterator[Row]:
    terminated = (line + "\n" for _, line in lines)
    reader = csv.reader(terminated, delimiter=separator, strict=True, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {start}: invalid quoting ({error}). "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from None


def _parse_tsv_rows(lines: "peekable[tuple[int, str]]") -> Iterator[Row]:
    """Parse TSV. Spreadsheets quote cells but scripts do not, so only valid quoting is removed."""
    for line_number, line in lines:
        if '"' not in line:
            yield line_number, line.split("\t") if line.strip(" ") else []
            continue
        while OPEN_TSV_CELL.search(line) and (count := _count_quoted_lines(lines)):
            line = "\n".join([line, *(rest for _, rest in islice(lines, count))])
        cells, offset = [], 0
        while offset <= len(line) and (cell := TSV_CELL.match(line, offset)):
            cells.append(cell[2] if cell[1] is None else cell[1].replace('""', '"'))
            offset = cell.end() + 1
        yield line_number, cells


def _count_quoted_lines(lines: "peekable[tuple[int, str]]") -> int:
    """Return the number of lines up to the closing quote.

    Return 0 if a tab comes first: the quote was then literal, and the next line is a new row.
    """
    for index in range(MAX_LINES_IN_CELL):
        next_lines = lines[index : index + 1]
        if not next_lines or not (rest := TSV_CELL_REST.match(next_lines[0][1])):
            break
        if rest[1]:
            return index + 1
    return 0
