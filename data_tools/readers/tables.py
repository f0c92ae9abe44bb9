"""Reads the data rows of tables, and converts them to records."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile, islice, zip_longest
from pathlib import Path
from typing import Any

from data_tools.common.errors import UserError
from data_tools.common.records import Record
from data_tools.readers.cells import Row, read_delimited_rows
from data_tools.readers.column_names import is_known_name, is_number, normalize_name
from data_tools.readers.columns import choose_columns
from data_tools.readers.containers import (
    UncomputedFormula,
    read_arrow_rows,
    read_parquet_rows,
    read_workbook_rows,
)
from data_tools.readers.headers import find_preamble
from data_tools.readers.source import Source

log = logging.getLogger(__name__)
SAMPLE_ROWS = 500
TOTAL_LABEL = re.compile(r"(合计|总计|汇总|总数|总和|(grand )?total|sum):?")


@dataclass
class Table:
    """An open table. `rows` yields every data row, including those in `sample`."""

    names: list[str]
    """The header, or "0", "1", … where there is none."""
    sample: list[list[Any]]
    """The cells of the first rows that are not empty."""
    rows: Iterator[Row]


def read_table(path: Path, source: Source, expects_pairs: bool = False) -> Iterator[Record]:
    """Yield one record per data row of `path`. See `read_records` for `expects_pairs`."""
    table = open_table(path, source)
    if not table.names:
        return
    columns = choose_columns(table.names, source, str(path), table.sample, expects_pairs)
    used_columns = [index for index in (*columns.text, columns.label) if index is not None]
    for line, cells in table.rows:
        for index in used_columns if source.format == "xlsx" else ():
            if isinstance(cells[index], UncomputedFormula):
                raise UserError(
                    f"{path}, line {line}: the formula {cells[index]:.40} has no stored value. "
                    "Open the workbook in a spreadsheet program, and save it."
                )
        record = columns.build_record(cells, path, line)
        record.is_empty_row, record.fields = _is_empty(cells), (table.names, cells)
        yield record


def open_table(path: Path, source: Source) -> Table:
    """Open `path`, skipping its titles, header and footer. `source.format` must be resolved."""
    if source.format in ("parquet", "arrow"):
        rows = read_parquet_rows(path) if source.format == "parquet" else read_arrow_rows(path)
        names, first_rows = next(rows)[1], list(islice(rows, SAMPLE_ROWS))
        return Table(names, [cells for _, cells in first_rows], chain(first_rows, rows))
    if source.format == "xlsx":
        rows = read_workbook_rows(path)
    else:
        default_separator = "\t" if source.format == "tsv" else ","
        rows = read_delimited_rows(path, source.encoding, source.separator, default_separator)
    rows = dropwhile(lambda row: _is_empty(row[1]), rows)
    first_rows = list(islice(rows, SAMPLE_ROWS))
    if not (sample := [row for row in first_rows if not _is_empty(row[1])]):
        return Table([], [], rows)

    title_count, has_header = find_preamble(sample, source, str(path))
    for line, _ in sample[:title_count]:
        log.info("%s, line %d: read as a title, not as data", path, line)
    first_line, names = sample[title_count]
    if has_header and not source.header and not any(map(is_known_name, names)):
        log.info("%s, line %d: read as the header, not as data", path, first_line)
    body = [cells for _, cells in sample[title_count + has_header :]]
    if not has_header:
        width = Counter(map(len, body)).most_common(1)[0][0]
        columns = list(zip_longest(*body, fillvalue=""))[:width]
        names = [str(index) * (not _is_empty(cells)) for index, cells in enumerate(columns)]
    while names and not names[-1].strip():
        names = names[:-1]
    if not has_header:
        names = [str(index) for index in range(len(names))]
    rows = chain((row for row in first_rows if row[0] >= first_line + has_header), rows)
    rows = rows if source.is_format_1 else _drop_footer(rows, path)
    repeated_header = names if has_header and not source.is_format_1 else []
    rows = _check_rows(rows, repeated_header, len(names), path)
    return Table(names, [cells for cells in body if len(cells) >= len(names)], rows)


def _is_empty(cells: Sequence[Any]) -> bool:
    return not any(cell.strip() if isinstance(cell, str) else cell for cell in cells)


def _is_totals_row(cells: list[str]) -> bool:
    total_labels = [
        cell for cell in cells if len(cell) < 15 and TOTAL_LABEL.fullmatch(normalize_name(cell))
    ]
    return len(total_labels) == 1 and any(is_number(cell) or cell[0] == "=" for cell in cells)


def _drop_footer(rows: Iterator[Row], path: Path) -> Iterator[Row]:
    """Drop the empty rows at the end, and a totals row before them."""
    pending: list[Row] = []
    for row in rows:
        nonempty_cells = [cell for cell in row[1] if cell.strip()]
        if nonempty_cells and not _is_totals_row(nonempty_cells):
            yield from pending
            pending.clear()
            yield row
        else:
            pending.append(row)
    for line, cells in pending:
        if not _is_empty(cells):
            log.info("%s, line %d: read as a totals row, not as data", path, line)


def _check_rows(rows: Iterator[Row], header: list[str], width: int, path: Path) -> Iterator[Row]:
    """Validate row widths. Skip repeated headers, and blank lines unless `width` is 1."""
    # In a single column, a Chinese name such as 问题 can also be a text.
    normalized_header = (
        list(map(normalize_name, header)) if width > 1 or "".join(header).isascii() else []
    )
    for line, cells in rows:
        if _is_empty(cells):
            if len(cells) > 1 or width == 1:
                yield line, [""] * width
        elif len(cells) < width or not _is_empty(cells[width:]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells, but the table has {width} columns. "
                "Look for a missing cell, or a separator or line break in an unquoted one. If the "
                "columns are wrong, set 'separator' (--separator): `tab` keeps commas in the text."
            )
        elif (
            not normalized_header
            or normalize_name(cells[0]) != normalized_header[0]
            or list(map(normalize_name, cells[:width])) != normalized_header
        ):
            yield line, cells[:width]
