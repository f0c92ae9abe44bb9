"""Reads dialogues from two tables: queries (`qid, text`), replies (`qid, rid, text[, label]`)."""

from collections.abc import Iterator
from pathlib import Path

from data_tools.common.errors import UserError
from data_tools.common.records import Record, RecordType, clean_label
from data_tools.readers.cells import Row
from data_tools.readers.column_names import normalize_name
from data_tools.readers.columns import find_column
from data_tools.readers.detection import resolve_format
from data_tools.readers.source import Source
from data_tools.readers.tables import open_table


def read_dialogues(queries: Path, replies: Path, source: Source) -> Iterator[Record]:
    """Yield one dialogue per query, in file order. The two files are joined in memory."""
    dialogues: dict[str | None, Record] = {}
    group = None if source.is_format_1 else source.group
    for line, (qid, text, *group_cells) in _read_rows(queries, source, ["qid", "text"], 2, group):
        if (earlier := dialogues.get(clean_label(qid))) is not None:
            raise UserError(f"{queries}, line {line}: id {qid} duplicates line {earlier.line}.")
        record = Record([text], queries, line, RecordType.DIALOGUE, [None], keys=[], reply_rows=[])
        record.group = clean_label(group_cells[0]) if group_cells else None
        dialogues[clean_label(qid)] = record
    reply_rows = _read_rows(replies, source, ["qid", "rid", "text", "label"], 3)
    for row, (line, (qid, rid, text, *label)) in enumerate(reply_rows):
        dialogue = dialogues.get(clean_label(qid))
        if dialogue is None:
            raise UserError(f"{replies}, line {line}: {queries} has no question with id {qid}.")
        assert dialogue.labels and dialogue.keys is not None and dialogue.reply_rows is not None
        dialogue.texts.append(text)
        dialogue.labels.append(clean_label(label[0]) if label else None)
        dialogue.keys.append({"qid": qid.strip(), "rid": rid.strip(), "line": str(line)})
        dialogue.reply_rows.append(row)
    yield from dialogues.values()


def _read_rows(
    path: Path, source: Source, expected: list[str], min_width: int, group: int | str | None = None
) -> Iterator[Row]:
    """Yield each row's cells in `expected` order, using the header if any, then its group cell."""
    table_source = source.model_copy(update={"text": [0], "label": None, "group": group})
    table = open_table(path, resolve_format(path, table_source))
    names = [normalize_name(name) for name in table.names]
    group_columns = [find_column(group, names, str(path))] if group is not None and names else []
    # The group is an additional column, or one of the expected columns.
    indices = [i for i in range(len(names)) if i not in group_columns or len(names) <= min_width]
    if names and not min_width <= len(indices) <= len(expected):
        raise UserError(f"{path} has {len(names)} columns. Expected: {', '.join(expected)}.")
    expected = expected[: len(indices)]
    unnamed = (index for index in indices if names[index] not in expected)
    order = [names.index(name) if name in names else next(unnamed) for name in expected]
    return (
        (line, [cells[index] for index in order + group_columns])
        for line, cells in table.rows
        if any(cells)
    )
