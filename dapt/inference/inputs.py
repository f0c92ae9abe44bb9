"""The conversion of the Python API's inputs to records."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from data_tools.common.errors import UserError
from data_tools.common.records import Record, assign_row_indices
from data_tools.readers import read_records
from data_tools.readers.objects import build_object_reader
from data_tools.readers.source import Source

Example = str | Sequence[str] | Mapping[str, Any]
Inputs = Iterable[Example] | Path | Source
FILE_NAME = re.compile(
    r"(?i)(\S{1,250})\.(txt|csv|tsv|jsonl?|xlsx|parquet|xml|bio|conll|tagged|arrow|gz|zst|bz2|xz)"
)


def convert_to_records(inputs: Any, expects_pairs: bool = False) -> Iterator[Record]:
    """Yield the records of `Inputs`, a DataFrame or one example. A string is never a file name."""
    if isinstance(inputs, Path | Source):
        return read_records(Source.model_validate(inputs), expects_pairs)
    match = isinstance(inputs, str) and FILE_NAME.fullmatch(inputs)
    if match and (match[1].isascii() or os.path.isfile(inputs)):
        # Reading it would let one user's text name another user's file.
        raise UserError(
            f"{inputs!r} looks like a file name. Pass Path({inputs!r}) to read the file, or "
            f"[{inputs!r}] for that text."
        )
    if hasattr(inputs, "columns") and hasattr(inputs, "itertuples"):  # A pandas DataFrame.
        names = list(inputs.columns)
        is_unnamed_pair = names == [0, 1]
        inputs = (
            row if is_unnamed_pair else dict(zip(names, row, strict=True))
            for row in inputs.itertuples(index=False, name=None)
        )
    examples = [inputs] if isinstance(inputs, str | Mapping) else inputs
    read_object = build_object_reader(Path("input"), Source(path=Path("input")))
    return assign_row_indices(read_object(value, line) for line, value in enumerate(examples, 1))
