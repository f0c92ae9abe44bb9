"""Reads rows of cells from xlsx workbooks, and Parquet and Arrow files."""

import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from data_tools.common.errors import UserError
from data_tools.readers.cells import Row

COMPUTED_FORMULA = re.compile(
    r"=.*?(\b[A-Z.]{2,}\(|(?<![\w.])\$?[A-Z]{1,3}\$?\d+(?!\w))", re.DOTALL
)
TOTAL_FORMULA = re.compile(r"=SUBTOTAL\(")


def read_workbook_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of the only visible, non-empty sheet, except SUBTOTAL rows."""
    import openpyxl

    with ExitStack() as stack:
        try:
            # Load twice, for cached values and for formulas. File objects allow any extension.
            values, formulas = (
                stack.enter_context(
                    closing(openpyxl.load_workbook(file, True, data_only=data_only))
                )
                for data_only in (True, False)
                for file in [stack.enter_context(path.open("rb"))]
            )
        except (zipfile.BadZipFile, KeyError, OSError) as error:
            raise UserError(f"{path} is not an xlsx workbook ({error}).") from None
        for sheet in (*values.worksheets, *formulas.worksheets):
            sheet.reset_dimensions()  # Some writers store a wrong size, which would truncate rows.
        visible = [sheet for sheet in formulas.worksheets if sheet.sheet_state == "visible"]
        titles = [sheet.title for sheet in visible if any(map(any, sheet.values))]
        if len(titles) > 1:
            raise UserError(
                f"{path} has several sheets ({', '.join(titles)}). Save one as its own file."
            )
        for title in titles:
            yield from _read_sheet(values[title], formulas[title])


def _read_sheet(values: Any, formulas: Any) -> Iterator[Row]:
    width = 0
    for row_number, row in enumerate(zip(values.values, formulas.values, strict=True), 1):
        pairs = list(zip(*row, strict=True))
        width = max(width, len(pairs))  # Empty cells at the end of a row are not stored.
        if not any(TOTAL_FORMULA.match(str(formula)) for _, formula in pairs):
            cells = [_convert_cell(*pair) for pair in pairs]
            yield row_number, cells + [""] * (width - len(cells))


def _convert_cell(value: object, formula: object) -> str:
    """Return a cell's text.

    Libraries store text that starts with = as a formula, without a value or with an error value.
    """
    from openpyxl.utils.escape import unescape

    if isinstance(formula, str) and formula.startswith("=") and value in (None, "#NAME?"):
        if value is None and COMPUTED_FORMULA.match(formula):
            return UncomputedFormula(formula)
        value = formula
    text = "" if value is None else unescape(str(value))
    return text.replace("\r\n", "\n")


class UncomputedFormula(str):
    """A formula whose value was never stored. It is an error only in a column that is read."""


def read_parquet_rows(path: Path) -> Iterator[Row]:
    """Yield the column names as row 0, then the data rows."""
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        yield 0, file.schema_arrow.names
        entries = (entry for block in file.iter_batches(4096) for entry in block.to_pylist())
        for row_number, entry in enumerate(entries, 1):
            yield row_number, [_convert_value(value) for value in entry.values()]
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a Parquet file ({error}).") from None


def read_arrow_rows(path: Path) -> Iterator[Row]:
    """As `read_parquet_rows`. The indices of a `datasets.ClassLabel` become its names."""
    import pyarrow

    try:
        with pyarrow.memory_map(str(path)) as file:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
            metadata = json.loads((reader.schema.metadata or {}).get(b"huggingface", "{}"))
            features, names = metadata.get("info", {}).get("features", {}), reader.schema.names
            yield 0, names
            blocks = reader.read_all().to_batches(4096)  # The file is mapped, not copied.
            entries = (entry for block in blocks for entry in block.to_pylist())
            for row_number, entry in enumerate(entries, 1):
                values = (_name_labels(entry[name], features.get(name)) for name in names)
                yield row_number, list(map(_convert_value, values))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not an Arrow file ({error}).") from None


def _name_labels(value: Any, feature: Any) -> Any:
    match value, feature:
        case int(), {"names": names}:
            return names[value] if 0 <= value < len(names) else None
        case list(), {"feature": item_feature}:
            return [_name_labels(item, item_feature) for item in value]
    return value


def _convert_value(value: object) -> object:
    """Convert to a string, except lists, mappings and undecodable bytes, which are invalid text."""
    if isinstance(value, bytes):
        with suppress(UnicodeError):
            return value.decode()
    if isinstance(value, bytes | list | dict):
        return value
    return "" if value is None or value != value else str(value)
