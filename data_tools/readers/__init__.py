"""File readers shared by training, prediction and the data tools."""

from collections.abc import Callable, Iterator
from pathlib import Path

from data_tools.common.errors import UserError
from data_tools.common.records import Record, assign_row_indices
from data_tools.readers.cleaning import drop_duplicates, redact_record
from data_tools.readers.detection import resolve_format
from data_tools.readers.dialogues import read_dialogues
from data_tools.readers.iwslt import read_iwslt
from data_tools.readers.objects import read_json
from data_tools.readers.source import Source
from data_tools.readers.tables import read_table
from data_tools.readers.tagged import read_tagged
from data_tools.readers.text import read_fasttext, read_text

READERS_WITHOUT_COLUMNS: dict[str | None, Callable[[Path, Source], Iterator[Record]]] = {
    "text": read_text,
    "fasttext": read_fasttext,
    "tagged": read_tagged,
    "xml": read_iwslt,
}


def read_records(source: Source, expects_pairs: bool = False) -> Iterator[Record]:
    """Yield the records of `source` in file order, each with its row index.

    With `expects_pairs`, two unnamed columns of text are a pair, not a text and its label.
    """
    records = assign_row_indices(_read_files(source, expects_pairs))
    records = map(redact_record, records) if source.redact else records
    return drop_duplicates(records) if source.drop_duplicates else records


def read_texts(source: Source) -> Iterator[str]:
    """Yield every text of every record of `source`, in file order."""
    return (text for record in read_records(source) for text in record.texts)


def _read_files(source: Source, expects_pairs: bool) -> Iterator[Record]:
    source.list_files()  # Raises if a file is missing.
    if source.queries and source.replies:
        _reject_keys(source, ["ref"], f"{source.replies} has replies")
        yield from read_dialogues(source.queries, source.replies, source)
    for path in source.list_record_files():
        file_source = resolve_format(path, source)
        description = f"{path} has the format {file_source.format}"
        if file_source.format != "text":
            _reject_keys(source, ["ref"], description)
        if reader := READERS_WITHOUT_COLUMNS.get(file_source.format):
            _reject_keys(source, ["text", "label", "group", "header", "separator"], description)
            yield from reader(path, file_source)
        elif file_source.format in ("json", "jsonl"):
            yield from read_json(path, file_source)
        else:
            yield from read_table(path, file_source, expects_pairs)


def _reject_keys(source: Source, keys: list[str], reason: str) -> None:
    for key in keys if not source.is_format_1 else ():
        if (value := getattr(source, key)) is not None and value is not False:
            raise UserError(
                f"{reason}, to which '{key}' does not apply. Remove '{key}', or set 'format' "
                "(--input-format) if that is wrong."
            )
