"""Reads texts, pairs and dialogues from JSON objects, or from equivalent Python values."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from data_tools.common.errors import UserError, suggest_choice
from data_tools.common.records import Record, RecordType, clean_label
from data_tools.readers.column_names import normalize_name
from data_tools.readers.columns import Columns, choose_columns, is_missing
from data_tools.readers.json_syntax import read_json_values
from data_tools.readers.lines import is_valid_unicode
from data_tools.readers.source import Source


def read_json(path: Path, source: Source) -> Iterator[Record]:
    """Yield one record per JSON value in `path`."""
    read_object = build_object_reader(path, source)
    return (read_object(value, line) for line, value in read_json_values(path, source.encoding))


def build_object_reader(path: Path, source: Source) -> Callable[[Any, int], Record]:
    """Return a function that converts a value and its line number to a record."""
    columns_by_keys: dict[tuple[str, ...], Columns] = {}

    def read_object(value: Any, line: int) -> Record:
        location = f"{path}, line {line}"
        entry = _convert_to_mapping(value, location)
        fields = {normalize_name(key): value for key, value in entry.items()}
        if "replies" in fields and not source.text:
            record = _read_dialogue(fields, path, line, source)
        else:
            if (keys := tuple(entry)) not in columns_by_keys:
                columns_by_keys[keys] = choose_columns(keys, source, location)
            record = columns_by_keys[keys].build_record(list(entry.values()), path, line)
        if not all(map(is_valid_unicode, record.texts)):
            raise UserError(f"{location}: a \\u escape is an unpaired surrogate. Fix or remove it.")
        if "chinese_ref" in fields and record.kind == RecordType.TEXT:
            record.references = validate_references(fields["chinese_ref"], location)
        record.fields = list(entry), list(entry.values())
        return record

    return read_object


def validate_references(value: Any, location: str) -> list[int]:
    """Return `value` if it is a list of integers, or raise a `UserError` at `location`."""
    if not isinstance(value, list) or any(type(position) is not int for position in value):
        raise UserError(
            f"{location}: reference positions must be a list of integers, such as [2, 3], "
            f"but found {value!r:.40}."
        )
    return value


def _convert_to_mapping(value: Any, location: str) -> Mapping[str, Any]:
    match value:
        case Mapping():
            return value
        case [str() | None as first, str() | None as second]:
            return {"text_a": first, "text_b": second}
        case _ if isinstance(value, str) or is_missing(value):
            return {"text": value}
    raise UserError(
        f'{location}: expected one object such as {{"text": "…"}}, a text or a pair of texts, '
        f"but found {value!r:.80}."
    )


def _read_dialogue(fields: dict[str, Any], path: Path, line: int, source: Source) -> Record:
    query, replies = fields.get("query"), fields["replies"]
    if not isinstance(replies, list) or not all(isinstance(t, str) for t in [query, *replies]):
        raise UserError(
            f'{path}, line {line}: expected a dialogue such as {{"query": "…", "replies": ["…"]}}.'
        )
    record = Record([str(query), *replies], path, line, RecordType.DIALOGUE)

    def get_field(key: str, name: int | str) -> Any:
        if normalize_name(name) not in fields:
            raise UserError(
                f"{record.location}: {key}: no field '{name}'. {suggest_choice(str(name), fields)}"
            )
        return fields[normalize_name(name)]

    labels = fields.get("labels")
    if not source.is_format_1:
        if source.label is not None:
            labels = get_field("label", source.label)
        if source.group is not None:
            record.group = clean_label(get_field("group", source.group))
    if labels is not None:
        if not isinstance(labels, list) or len(labels) != len(replies):
            raise UserError(f"{record.location}: 'labels' needs one entry for each reply.")
        record.labels = [None, *map(clean_label, labels)]
    return record
