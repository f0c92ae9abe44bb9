"""`dapt check`: statistics and examples of the data that a recipe would train on."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from rich.table import Column, Table
from rich.text import Text

from dapt.data.batch import Batch
from dapt.training.tasks import OVERLAP_METRIC, Task
from data_tools.corpus import NO_LABEL, Corpus

EXAMPLE_COUNT, MAX_EXAMPLE_TOKENS, SAMPLE_TOKENS = 3, 80, 2000
CORRUPTED_STYLE, LABEL_STYLE = "bold red", "green"


def describe_task(task: Task) -> dict[str, Any]:
    """Return the statistics of `task`, under the keys of the command's JSON."""
    corpus, processor = task.training, task.processor
    unknown_count = int(np.count_nonzero(corpus.ids == processor.vocabulary.unknown_id))
    return {
        "layout": processor.layout,
        "rows": len(task.rows),
        "tokens": task.sampler.tokens_per_epoch,
        "validation_rows": len(processor.build_rows(task.validation)),
        "unknown_share": unknown_count / len(corpus.ids),
        "truncated_share" if processor.labelled else "split_share": _compute_split_fraction(task),
        OVERLAP_METRIC: task.overlap or task.validation.compute_overlap(corpus),
        "max_length": processor.max_length,
        "labels": _count_labels(corpus),
        **({"ignored_rows": corpus.ignored_count} if corpus.ignored_count else {}),
        **task.describe_objectives(),
    }


def build_task_table(task: Task, statistics: dict[str, Any]) -> Table:
    """Return a table of `statistics`, and of a few labelled rows for each objective."""
    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for key, value in statistics.items():
        table.add_row(key.replace("_", " "), Text(_format_value(key, value)))
    for objective, example in iterate_examples(task):
        table.add_row(objective, example)
    return table


def iterate_examples(task: Task) -> Iterator[tuple[str, Text]]:
    """Yield an objective's name with one of its rows, preferring rows with different labels."""
    prepared = task.sample_batch(1, range(max(SAMPLE_TOKENS, task.processor.max_length)))
    batch = prepared.batch
    for objective in task.processor.objectives:
        targets = prepared.targets[objective.name]
        if objective.traits.encoder_passes or targets.label is None:
            continue
        labels = objective.format_labels(targets.label, batch.vocabulary)
        ends = targets.start + (0 if targets.length is None else targets.length - 1)
        rows = batch.row[targets.start]
        distinct_rows = rows[np.sort(np.unique(labels, return_index=True)[1])]
        for row in list(dict.fromkeys([*distinct_rows, *rows]))[:EXAMPLE_COUNT]:
            yield objective.name, _format_row(batch, row, dict(zip(ends, labels, strict=True)))


def _compute_split_fraction(task: Task) -> float:
    """Return the fraction of segments inside which some piece starts or ends."""
    corpus, rows = task.training, task.rows
    starts, ends = rows.start[rows.length > 0], (rows.start + rows.length)[rows.length > 0]
    first, last = (np.searchsorted(corpus.start, i, "right") - 1 for i in (starts, ends - 1))
    is_split = np.zeros(len(corpus.length), bool)
    is_split[first[starts > corpus.start[first]]] = True
    is_split[last[ends < corpus.start[last] + corpus.length[last]]] = True
    return float(is_split[corpus.segments].mean())


def _count_labels(corpus: Corpus) -> dict[str, int]:
    labels = corpus.tags[corpus.tokens] if len(corpus.tags) else corpus.label[corpus.segments]
    counts = np.bincount(labels[labels != NO_LABEL], minlength=len(corpus.label_names))
    return dict(zip(corpus.label_names, counts.tolist(), strict=True))


def _format_row(batch: Batch, row: int, labels: dict[int, str]) -> Text:
    """`labels` is by token index. Adjacent corrupted tokens come first, and then their labels."""
    indices, text = np.flatnonzero(batch.row == row).tolist(), Text()
    for _, group in groupby(
        indices[:MAX_EXAMPLE_TOKENS], lambda i: -1 if batch.corrupted[i] else i
    ):
        span = list(group)
        tokens = "".join(batch.vocabulary.tokens[batch.ids[index]] for index in span)
        text.append(tokens, CORRUPTED_STYLE if batch.corrupted[span[0]] else "")
        if label := "".join(labels.get(index, "") for index in span):
            text.append(f"⟨{label}⟩", LABEL_STYLE)
    return text.append("…" * (len(indices) > MAX_EXAMPLE_TOKENS))


def _format_value(key: str, value: object) -> str:
    if isinstance(value, dict):
        return "  ".join(f"{name}: {count:,}" for name, count in value.items()) or "none"
    if isinstance(value, float) and key.endswith(("share", "rate")):
        return f"{value:.2%}"
    return f"{value:,}" if isinstance(value, int) else str(value)
