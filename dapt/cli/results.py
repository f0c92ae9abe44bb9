"""Results go to stdout, or atomically to a file."""

import json
import os
import re
import stat
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from data_tools.common.errors import UserError

TSV_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})
# A spreadsheet would evaluate such a cell, or read its quote as the start of a quoted cell.
ACTIVE_CELL = re.compile(r'\s*(?![+-]\d+(\.\d+)?(e-?\d+)?\Z)[=+\-@"]')


def format_json(value: Any) -> str:
    """Return `value` as one line of JSON, with Chinese unescaped."""
    return json.dumps(value, ensure_ascii=False, default=str)  # A cell can hold a date.


def format_tsv_row(cells: Iterable[str]) -> str:
    """Return `cells` as one line in which no cell is a spreadsheet formula."""
    return "\t".join(
        "'" * bool(ACTIVE_CELL.match(cell)) + cell.translate(TSV_ESCAPES) for cell in cells
    )


def reject_overwriting(output: Path | None, inputs: Sequence[Path], reads_stdin: bool) -> None:
    """Raise `UserError` if the output is an input. Inodes identify links and redirections."""
    output_status = _get_status(output or sys.stdout)
    if output_status is None or not stat.S_ISREG(output_status.st_mode):
        return
    files: list[Path | IO[str]] = [*inputs, *[sys.stdin] * reads_stdin]
    for file in files:
        if (status := _get_status(file)) and os.path.samestat(status, output_status):
            name = file if isinstance(file, Path) else "stdin"
            raise UserError(
                f"{output or 'stdout'} is also an input ({name}), which would be lost. "
                "Name another --output."
            )
    if output and not os.access(output, os.W_OK):
        raise UserError(f"{output} is read-only. Name another --output.")


def write_lines(lines: Iterable[str], output: Path | None = None) -> int:
    """Write `lines` as UTF-8, as `write_chunks` does."""
    return write_chunks((f"{line}\n".encode() for line in lines), output)


def write_chunks(encoded: Iterable[bytes], output: Path | None = None) -> int:
    """Write to `output` atomically, or to stdout. Return the number of bytes written."""
    from data_tools.common.files import write_atomically

    status, stdout_status = output and _get_status(output), _get_status(sys.stdout)
    if output is None or (status and stdout_status and os.path.samestat(status, stdout_status)):
        size = sum(map(sys.stdout.buffer.write, encoded))
        sys.stdout.buffer.flush()
        return size
    if output.exists() and not output.is_file():  # A FIFO or a device must not be replaced.
        with output.open("wb") as file:
            return sum(map(file.write, encoded))
    output.resolve().parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(output) as temporary_path, temporary_path.open("wb") as file:
        return sum(map(file.write, encoded))


def _get_status(file: Path | IO[str]) -> os.stat_result | None:
    with suppress(OSError, ValueError, AttributeError):  # Missing, or a stream with no descriptor.
        return os.stat(file if isinstance(file, Path) else file.fileno())
    return None
