"""The location, format and columns of input data."""

import codecs
import glob
import re
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from data_tools.common.errors import UserError
from data_tools.common.files import get_default_cache_directory
from data_tools.common.formats import EXTENSIONS, RUN_FORMAT, Format
from data_tools.common.options import DataFile, OneOrMany, Options, resolve_data_path
from data_tools.readers.datasets import (
    SPLITS_FILE,
    STATE_FILE,
    is_table_object,
    list_dataset_files,
    list_saved_files,
    store_stdin,
    store_table,
)
from data_tools.readers.lines import get_extension

Column = Annotated[int, Field(ge=0, strict=True)] | str
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*|\w[\w-]*", re.ASCII)
DATA_EXTENSIONS = {"", "txt", *EXTENSIONS}
SKIPPED_NAME = re.compile(r"(?i)\.|~\$|__|(readme|license|licence)\b")


class Source(Options):
    """A file, a directory, a glob, a query/reply pair of files, or a dataset."""

    path: DataFile | None = None
    """A file, a directory, a glob, or `-` for stdin. gzip, bzip2, xz and zstd are read."""
    dataset: str | None = None
    """Instead of `path`: a hub id, a `save_to_disk` directory, a `Dataset` or a DataFrame."""
    split: str | None = None
    """The split of `dataset`. The default is `train`."""
    weight: PositiveFloat = 1.0
    """How often each of its rows occurs in an epoch. Below 1, the epochs take different rows."""
    queries: DataFile | None = None
    """With `replies`, instead of `path`: a table of `qid, text`."""
    replies: DataFile | None = None
    """A table of `qid, rid, text` and optionally `label`."""
    format: Format | None = None
    """The file format. The default is detected from the content and the extension."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """The column separator, such as `;`, `tab` or `_!_`. The default is detected."""
    header: bool | None = None
    """Whether a table's first row names its columns. The default is detected."""
    text: Annotated[list[Column], OneOrMany, Field(min_length=1, max_length=2)] | None = None
    """The text column, or two text columns, by name or zero-based index."""
    label: Column | None = None
    """The label column."""
    group: Column | None = None
    """A column of group ids. An automatic split keeps the rows of a group together."""
    ref: DataFile | None = None
    """Reference positions for a text file: one JSON list for each of its lines."""
    encoding: str | None = None
    """The default is detected: UTF-8, UTF-16, GB18030 (with GBK), Big5 or Windows-1252."""
    drop_duplicates: bool = False
    """Keep only the first occurrence of each line, pair or dialogue."""
    redact: bool = False
    """Replace phone numbers with PHONE, and e-mail addresses with EMAIL."""

    _run_format: int = RUN_FORMAT

    @model_validator(mode="before")
    @classmethod
    def _locate_data(cls, value: Any, info: ValidationInfo) -> Any:
        """Expand a bare path or table. Stdin and tables in memory become files in the cache."""
        if is_table_object(value):
            value = {"dataset": value}
        value = {"path": value} if isinstance(value, str | Path) else value
        if not isinstance(value, dict):
            return value
        cache = (info.context or {}).get("cache") or get_default_cache_directory()
        if is_table_object(dataset := value.get("dataset")):
            return value | {"dataset": None, "path": store_table(dataset, cache)}
        if isinstance(dataset, str | Path):
            directory = resolve_data_path(dataset, info)
            is_local = directory.exists() or not HUB_ID.fullmatch(str(dataset))
            return value | {"dataset": str(directory if is_local else dataset)}
        return value | {"path": store_stdin(cache)} if value.get("path") == "-" else value

    @model_validator(mode="after")
    def _validate_paths(self) -> Self:
        keys = {key for key in ("path", "queries", "replies", "dataset") if getattr(self, key)}
        if keys not in ({"path"}, {"queries", "replies"}, {"dataset"}):
            raise ValueError("set either 'path', or both 'queries' and 'replies', or 'dataset'")
        if self.split and not self.dataset:
            raise ValueError("'split' goes with a hub id or a directory in 'dataset'")
        return self

    @field_validator("separator")
    @classmethod
    def _expand_tab(cls, separator: str | None) -> str | None:
        return "\t" if separator in ("tab", "\\t") else separator

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"unknown encoding '{name}'. Try utf-8, gb18030 or big5.") from None

    @property
    def is_format_1(self) -> bool:
        """Whether this source belongs to a format 1 run, which must resume on the same records."""
        return self._run_format == 1

    def with_run_format(self, run_format: int) -> Self:
        """Return a copy that is read as runs of `run_format` read it."""
        source = self.model_copy()
        source._run_format = run_format
        return source

    @property
    def dataset_id(self) -> str | None:
        """The name of `dataset`, if it is on the hub."""
        return self.dataset if self.dataset and HUB_ID.fullmatch(self.dataset) else None

    def list_record_files(self) -> list[Path]:
        """Return the files of `path` or `dataset`, each of which is read by itself."""
        if self.dataset:
            return list_dataset_files(self.dataset, self.split)
        return find_matching_files(self.path) if self.path else []

    def list_files(self) -> list[Path]:
        """Return every file that this source reads. Raise a `UserError` if one is missing."""
        patterns = filter(None, (self.queries, self.replies, self.ref))
        return [*self.list_record_files(), *chain(*map(find_matching_files, patterns))]

    def __str__(self) -> str:
        return str(self.path or self.replies or self.dataset)


def find_matching_files(pattern: Path) -> list[Path]:
    """Return the sorted files of a path, a directory or a glob. Raise if there are none."""
    if pattern.is_dir():
        return _list_data_files(pattern)
    if pattern.is_file():
        return [pattern]
    if pattern.exists():
        raise UserError(f"{pattern} is a pipe or device, which cannot be reread. Save it first.")
    matches = [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True))]
    if files := [path for path in matches if path.is_file()]:
        return files
    raise UserError(
        f"{pattern}: no such file. Paths in a recipe are relative to the recipe's directory, "
        "and paths on the command line to the working directory."
    )


def _list_data_files(directory: Path) -> list[Path]:
    """Include subdirectories. Skip hidden files, documentation, and files of other types."""
    if (directory / SPLITS_FILE).exists():
        raise UserError(f"{directory} has several splits. Set 'dataset' and 'split', or name one.")
    if (directory / STATE_FILE).exists() and any(directory.glob("*.arrow")):
        return list_saved_files(directory)
    files = [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file() and get_extension(path) in DATA_EXTENSIONS
        if not any(SKIPPED_NAME.match(part) for part in path.relative_to(directory).parts)
    ]
    if not files:
        raise UserError(f"{directory} has no text or table files. Name the files, or a glob.")
    return files
