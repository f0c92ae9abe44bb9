"""Converts records to corpus columns in blocks, which bounds memory use."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np
from xxhash import xxh3_64_intdigest

from data_tools.common.errors import UserError
from data_tools.common.formats import RUN_FORMAT
from data_tools.common.ragged import Array, get_start_offsets
from data_tools.common.records import Record, RecordType, get_single_text
from data_tools.corpus import COLUMN_TYPES, NO_LABEL, Corpus
from data_tools.corpus.entity_boundaries import (
    find_gold_entities,
    flag_misaligned_entities,
    get_tags,
)
from data_tools.punctuation.marks import MarkSet
from data_tools.readers import read_records
from data_tools.readers.cleaning import select_labelled_rows
from data_tools.readers.source import Source
from data_tools.readers.word_lists import read_entities
from data_tools.tokenization.references import ReferenceCheck, apply_references
from data_tools.tokenization.segmenter import Segmenter
from data_tools.tokenization.tokens import WORD_START, Tokens, Vocabulary

BLOCK_CHARACTERS = 200_000


@dataclass(frozen=True)
class PreprocessingConfig:
    """All settings, other than the sources, that determine a corpus's content."""

    tokenizer: str
    """The tokenizer's JSON definition."""
    dictionaries: tuple[Path, ...] = ()
    entities: Path | None = None
    labelled: bool | Literal["optional"] = False
    """Whether every text, pair or reply must have a label. If false, labels are not read."""
    tagged: bool | Literal["optional"] = False
    """Whether every character must have an entity tag. A missing optional one is `NO_LABEL`."""
    marks: MarkSet | None = None
    """Marks to remove from the text and store as tags. If set, each file becomes one record."""
    ignored_labels: tuple[str, ...] = ()
    """The keys of labels whose rows are dropped."""
    expects_pairs: bool = False
    run_format: int = RUN_FORMAT
    label_lists: bool = False
    """Whether a row may have a list of labels."""


@dataclass
class Block:
    """The segments of several records, as plain lists that are cheap to send to a worker."""

    texts: list[str] = field(default_factory=list)
    record_start_type: list[int] = field(default_factory=list)
    label: list[int] = field(default_factory=list)
    group: list[int] = field(default_factory=list)
    character_tags: list[int] = field(default_factory=list)
    references: dict[int, tuple[list[int], str]] = field(default_factory=dict)
    word_starts: dict[int, list[int]] = field(default_factory=dict)
    entity_spans: list[tuple[int, int, int]] = field(default_factory=list)
    """The segment, start and end of each gold entity."""
    digests: list[int] = field(default_factory=list)
    """Digests of the exact texts, for format 1. Otherwise empty."""


class CorpusBuilder:
    """Groups records into blocks, and assigns label ids in order of first occurrence."""

    def __init__(self, config: PreprocessingConfig) -> None:
        self.config = config
        names = config.marks.labels if config.marks else []
        self.label_ids = {name: index for index, name in enumerate(names)}
        self.ignored_count, self.source_segment_counts = 0, list[int]()
        self._last_path: Path | None = None
        self._reference_check = ReferenceCheck()

    def read_sources(self, sources: Iterable[Source]) -> Iterator[Record]:
        """Yield the records of `sources` whose texts are the corpus's segments."""
        config = self.config
        for source in sources:
            self.source_segment_counts.append(0)
            records = read_records(source.with_run_format(config.run_format), config.expects_pairs)
            for record in self.select_records(records):
                self.source_segment_counts[-1] += len(record.texts)
                yield record

    def select_records(self, records: Iterable[Record]) -> Iterator[Record]:
        """Drop empty table rows, and drop and count the rows whose labels are ignored."""
        if self.config.labelled or self.config.tagged:
            records = self._select_labelled(records)
        return (record for record in records if not record.is_empty_row)

    def build_blocks(self, records: Iterable[Record]) -> Iterator[Block]:
        """Yield selected `records` in blocks of about `BLOCK_CHARACTERS`. The last may be empty."""
        block, character_count = Block(), 0
        try:
            for record in records:
                self._add_record(record, block)
                character_count += sum(map(len, record.texts)) + 1
                if character_count >= BLOCK_CHARACTERS:
                    yield block
                    block, character_count = Block(), 0
            self._reference_check.reject_empty_files()
        except UserError:
            yield block  # An invalid reference on an earlier line must be reported first.
            raise
        yield block

    def _select_labelled(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            kept = select_labelled_rows(record, self.config.ignored_labels, self.config.label_lists)
            if any(map(str.strip, record.texts)):
                self.ignored_count += len(record.rows) - (len(kept.rows) if kept else 0)
            if kept:
                yield kept

    def _add_record(self, record: Record, block: Block) -> None:
        config, texts, segment = self.config, record.texts, len(block.texts)
        text_count, is_format_1 = len(texts), config.run_format == 1
        labels = self._encode_labels(record) if config.labelled else [NO_LABEL] * text_count
        record_start_type = 0 if record.continues else int(record.kind)
        if config.marks:
            record_start_type, self._last_path = int(record.path != self._last_path), record.path
            texts = record.punctuated_texts
        elif record.references is not None:
            block.references[segment] = record.references, record.location
            if not is_format_1:
                self._reference_check.add_record(record)
        elif record.word_starts:
            block.word_starts[segment] = record.word_starts
        if config.tagged:
            block.character_tags += self._encode_tags(record)
            spans = [] if is_format_1 or record.tags is None else find_gold_entities(record)
            block.entity_spans += [(segment, start, end) for start, end, _ in spans]
        if is_format_1:
            block.digests += [xxh3_64_intdigest(text.strip().encode()) for text in texts]
        block.texts += texts
        block.label += labels
        block.record_start_type += [record_start_type] + [0] * (text_count - 1)
        group_digest = xxh3_64_intdigest(record.group.encode()) if record.group else 0
        block.group += [group_digest] * text_count

    def _encode_labels(self, record: Record) -> list[int]:
        first_index = 0 if record.kind == RecordType.TEXT else 1
        labels = (record.labels or [None] * len(record.texts))[first_index:]
        if None in labels and self.config.labelled != "optional":
            location = record.location
            if record.keys:
                key = record.keys[labels.index(None)]
                location = f"The reply {key['rid']} (line {key['line']} of its file) to {location}"
            raise UserError(
                f"{location}: no label, and this task needs labels. "
                "Add the label, or set 'label' to the label column. To drop rows with no "
                "label, set ignore_labels: ['']."
            )
        return [NO_LABEL] * first_index + self._assign_ids(labels)

    def _encode_tags(self, record: Record) -> list[int]:
        if record.tags is None and self.config.tagged == "optional":
            return [NO_LABEL] * len(get_single_text(record, "ner"))
        return self._assign_ids(get_tags(record))

    def _assign_ids(self, names: Sequence[str | None]) -> list[int]:
        ids = self.label_ids
        return [NO_LABEL if name is None else ids.setdefault(name, len(ids)) for name in names]


def tokenize_block(
    block: Block, vocabulary: Vocabulary, segmenter: Segmenter | None, marks: MarkSet | None = None
) -> dict[str, Array]:
    """Return the block's corpus columns: one array per key of `COLUMN_TYPES`."""
    texts = block.texts
    tokens = vocabulary.tokenize_texts(
        [marks.replace_with_spaces(t) for t in texts] if marks else texts, segmenter
    )
    starts = get_start_offsets(tokens.counts)
    for segment, (positions, location) in block.references.items():
        span = slice(starts[segment], starts[segment] + tokens.counts[segment])
        apply_references(positions, tokens.ids[span], tokens.flags[span], vocabulary, location)
    for segment, offsets in block.word_starts.items():
        span = slice(starts[segment], starts[segment] + tokens.counts[segment])
        tokens.flags[span] &= ~np.uint8(WORD_START)
        tokens.flags[span] |= np.isin(tokens.offsets[span, 0], offsets)
    tags: Array | list[int] = []
    if marks:
        tags = _compute_mark_tags(texts, tokens, marks)
    elif block.character_tags:
        text_starts = get_start_offsets(np.fromiter(map(len, texts), np.int64))
        token_spans = tokens.offsets + text_starts.repeat(tokens.counts)[:, None]
        tags = np.array(block.character_tags)[token_spans[:, 0]]
        entities = np.array(block.entity_spans, np.int64).reshape(-1, 3)
        entity_spans = entities[:, 1:] + text_starts[entities[:, :1]]
        flag_misaligned_entities(tokens.flags, token_spans, entity_spans)
    columns = {
        "ids": tokens.ids,
        "flags": tokens.flags,
        "tags": tags,
        "length": tokens.counts,
        "label": block.label,
        "digest": block.digests or list(map(_hash_text, texts)),
        "record_start_type": block.record_start_type,
        "group": block.group,
    }
    return {name: np.asarray(values, COLUMN_TYPES[name]) for name, values in columns.items()}


def _hash_text(text: str) -> int:
    """Return a hash that ignores letter case and whitespace."""
    return xxh3_64_intdigest("".join(text.lower().split()).encode())


def _compute_mark_tags(texts: list[str], tokens: Tokens, marks: MarkSet) -> Array:
    """Return, for each token, the label index of the first mark before the next token, or 0."""
    tags = np.zeros(len(tokens.ids), np.int16)
    for text, (start, end) in zip(texts, pairwise([0, *tokens.counts.cumsum()]), strict=True):
        mark_spans = list(marks.find_spans(text))[::-1]
        mark_starts = [span.start for span in mark_spans]
        token_indices = np.searchsorted(tokens.offsets[start:end, 0], mark_starts) - 1
        for span, token in zip(mark_spans, token_indices.tolist(), strict=True):
            if token >= 0:
                tags[start + token] = marks.labels.index(span.mark)
    return tags


@lru_cache(maxsize=1)
def load_tokenization_tools(
    config: PreprocessingConfig, fingerprint: str
) -> tuple[Vocabulary, Segmenter]:
    """Return the vocabulary and segmenter, cached per worker since neither can be pickled.

    `fingerprint` is only a cache key: it changes when a file is edited.
    """
    vocabulary, is_format_1 = Vocabulary(config.tokenizer), config.run_format == 1
    entities = read_entities(config.entities, is_format_1) if config.entities else []
    options = vocabulary.ignores_case, is_format_1
    return vocabulary, Segmenter(config.dictionaries, entities, *options)


def build_corpus_in_memory(
    records: Iterable[Record],
    vocabulary: Vocabulary,
    name: str,
    labelled: bool | Literal["optional"] = False,
) -> Corpus:
    """Return a corpus for prediction, without caching or word segmentation."""
    builder = CorpusBuilder(PreprocessingConfig(vocabulary.definition, labelled=labelled))
    # Each line is a separate record, regardless of its document.
    records = builder.select_records(replace(r, continues=False, references=None) for r in records)
    parts = [tokenize_block(block, vocabulary, None) for block in builder.build_blocks(records)]
    columns = {column: np.concatenate([part[column] for part in parts]) for column in parts[0]}
    return Corpus.from_columns(name, "", list(builder.label_ids), columns)
