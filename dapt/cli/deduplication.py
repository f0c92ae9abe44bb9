"""`dapt data dedup`."""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dapt.cli.results import format_json, reject_overwriting, write_lines
from dapt.cli.sources import Output, add_source_options, build_source
from data_tools.common.errors import UserError
from data_tools.common.progress import ProgressLogger

if TYPE_CHECKING:
    from data_tools.common.records import Record
    from data_tools.readers.source import Source

log = logging.getLogger(__name__)


@add_source_options()
def dedup(
    source: "Source",
    more_files: Annotated[list[Path] | None, typer.Argument(help="Further sources.")] = None,
    against: Annotated[
        list[Path] | None, typer.Option(help="Test data, whose texts are removed. Repeat for more.")
    ] = None,
    threshold: Annotated[
        float, typer.Option(min=0.7, max=1, help="The similarity of near duplicates. 1 is exact.")
    ] = 0.8,
    output: Output = None,
) -> None:
    """Remove exact and near duplicates. Plain text stays text, and other rows become JSON lines."""
    from data_tools.mining.deduplication import remove_duplicates
    from data_tools.readers import read_records

    sources, tests = (
        [source, *map(build_source, more_files or ())],
        list(map(build_source, against or ())),
    )
    reject_overwriting(output, [path for s in (*sources, *tests) for path in s.list_files()], False)
    files = [file for item in sources for file in _split_into_files(item)]
    first_records = filter(None, (next(read_records(file), None) for file in files))
    is_plain = all(map(_is_plain_line, first_records))
    records = ProgressLogger("records read").track_items(chain(*map(read_records, files)))
    counts = Counter[str]()
    kept = remove_duplicates(records, chain(*map(read_records, tests)), threshold, counts)
    write_lines(_format_lines(kept) if is_plain else _format_rows(kept), output)
    log.info(
        "Kept %s rows. Removed %s exact and %s near duplicates, and %s that match --against.",
        *(f"{counts[name]:,}" for name in ("kept", "exact", "near", "test")),
    )


def _split_into_files(source: "Source") -> list["Source"]:
    paths = source.list_record_files()
    return [source.model_copy(update={"path": path}) for path in paths] or [source]


def _is_plain_line(record: "Record") -> bool:
    if record.tags or record.punctuated_text or record.word_starts:
        raise UserError(f"{record.path} has tags, which the output would lose. Name plain text.")
    return len(record.texts) == 1 and not record.fields and not record.labels


def _format_lines(records: Iterator["Record"]) -> Iterator[str]:
    """One empty line still ends each document."""
    is_in_document = False
    for record in records:
        if (has_text := bool(record.texts[0].strip())) or is_in_document:
            yield record.texts[0].replace("\n", " ")
        is_in_document = has_text


def _format_rows(records: Iterator["Record"]) -> Iterator[str]:
    from data_tools.common.records import RecordType

    for record in (record for record in records if any(map(str.strip, record.texts))):
        texts, labels = record.texts, record.labels or [None]
        row: dict[str, Any] = {"text": texts[0]}
        if record.kind == RecordType.DIALOGUE:
            row = {"query": texts[0], "replies": texts[1:]} | (
                {"labels": labels[1:]} if any(labels) else {}
            )
        elif record.fields and not str(record.fields[0][0]).isdecimal():
            row = record.get_input_fields(0)
        else:  # A table without a header needs names.
            row = dict(zip(("text_a", "text_b"), texts, strict=True)) if texts[1:] else row
            row |= {"label": labels[-1]} if labels[-1] else {}
        yield format_json(row)
