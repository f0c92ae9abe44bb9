"""A task: its training and validation data, and the processor of its objectives."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dapt.config import defaults
from dapt.config.recipe import Recipe
from dapt.data.batch import Batch
from dapt.data.layouts import Truncation, find_max_row_length
from dapt.data.packing import PreparedBatch
from dapt.data.rows import Rows
from dapt.data.sampling import RowSampler, Weighting
from dapt.objectives.composition import merge_preprocessing_options
from dapt.objectives.task_processor import TaskProcessor, choose_layout
from dapt.objectives.traits import TaskInfo
from dapt.training.run_record import RunRecord
from dapt.training.splitting import Split, Splitter, separate_tasks
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array
from data_tools.common.records import RecordType
from data_tools.corpus import Corpus
from data_tools.corpus.cache import load_corpus
from data_tools.corpus.corpus_builder import PreprocessingConfig
from data_tools.readers.source import Source
from data_tools.tokenization.tokens import Vocabulary

SAMPLE_TOKENS = 20_000
OVERLAP_METRIC = "validation_in_training_share"


@dataclass
class Task:
    """One entry of a recipe's `tasks`, with its data loaded and split.

    Attributes:
        sources, preprocessing: What the corpus of `training` was built from.
        test: Rows that the run never uses: with `blind`, or the validation file beside folds.
        roles: The split, as one role for each segment of the data.
        overlap: The fraction of the user's validation file that some task also trains on.
    """

    name: str
    processor: TaskProcessor
    sources: list[Source]
    preprocessing: PreprocessingConfig
    training: Corpus
    validation: Corpus
    seed: int
    test: Corpus | None = None
    roles: Array | None = None
    overlap: float | None = None

    @cached_property
    def rows(self) -> Rows:
        """The training rows."""
        return self.processor.build_rows(self.training)

    @cached_property
    def sampler(self) -> RowSampler:
        rows, corpus, weighting = self.rows, self.training, None
        if set(weights := [source.weight for source in self.sources]) != {1}:
            segments = rows.segment[rows.first_piece]
            sources = np.cumsum(corpus.source_segment_counts).searchsorted(segments, "right")
            # The two rows of a positive pair must occur together.
            is_pair = corpus.record_start_type[segments - 1] == RecordType.PAIR
            units = np.arange(len(rows)) - (
                is_pair & (rows.piece_count == 1) & self.processor.labelled
            )
            weighting = Weighting(np.take(weights, sources), units)
        lengths, clusters = (
            self.processor.count_tokens(rows),
            self.processor.cluster_rows(rows, corpus),
        )
        return RowSampler(lengths, self.seed, self.name, clusters, weighting)

    def sample_batch(self, step: int, token_range: range) -> PreparedBatch:
        """Return the rows in `token_range` of the task's stream, corrupted as in `step`."""
        rows = self.rows.select_rows(self.sampler.sample_rows(token_range))
        return self.processor.prepare_batch(rows, self.training, self.seed, self.name, step)

    def count_truncated_texts(self) -> int:
        """Return how many training and validation texts lose tokens to `max_length`."""
        if not self.processor.labelled:
            return 0
        validation_rows = self.processor.build_rows(self.validation)
        pairs = (self.rows, self.training), (validation_rows, self.validation)
        return sum(int(np.count_nonzero(rows.count_missing_tokens(data))) for rows, data in pairs)

    def format_summary(self) -> str:
        """Return one line about the data, for the log."""
        processor = self.processor
        parts = [
            f"{self.name}: {len(self.rows):,} {processor.layout} rows, "
            f"{self.sampler.tokens_per_epoch:,} tokens",
            f"{int(self.validation.record_token_counts.sum()):,} more for validation",
        ]
        if self.overlap is not None:
            parts.append(f"{self.overlap:.1%} of the validation file is in training too")
        if count := self.count_truncated_texts():
            parts.append(f"{count:,} texts are truncated to {processor.max_length} tokens")
        if count := self.training.ignored_count:
            parts.append(f"{count:,} rows are dropped by ignore_labels")
        for key, value in self.describe_objectives().items():
            parts.append(f"{key.replace('_', ' ')} {value}")
        return "; ".join(parts)

    def describe_objectives(self) -> dict[str, Any]:
        """Return the objectives' statistics on a sample of the training rows."""
        processor, description = self.processor, dict[str, Any]()
        rows = self.rows.select_rows(self.sampler.sample_rows(range(SAMPLE_TOKENS)))
        for objective in processor.objectives:
            batch = Batch(rows, self.training, processor.vocabulary, processor.max_length, True)
            description |= objective.describe_data(batch)
        return description


def load_tasks(
    recipe: Recipe,
    vocabulary: Vocabulary,
    length_limit: int,
    length_follows_data: bool,
    fold_index: int,
    record: RunRecord,
) -> dict[str, Task]:
    """Return the recipe's tasks by name. All have the same `max_length`.

    Args:
        length_limit: The model's position count.
        length_follows_data: Whether classifiers predict at `length_limit`, not at `max_length`.
        fold_index: The held-out fold, if the recipe has `train.folds`.
    """
    fold_count = recipe.train.folds or 0
    fold_task = recipe.find_fine_tuning_task() if fold_count else None
    configs, processors, splits = {}, {}, {}
    for name, options in recipe.tasks.items():
        configs[name] = config = PreprocessingConfig(
            vocabulary.definition,
            tuple(recipe.dictionary),
            run_format=record.format,
            **merge_preprocessing_options(options.objectives),
        )
        fold = (fold_index, fold_count) if name == fold_task else None
        processors[name], splits[name] = _load_task(name, recipe, config, vocabulary, fold, record)
    separate_tasks(splits, recipe, fold_task)
    max_length = recipe.max_length or _choose_max_length(recipe, processors, splits, length_limit)

    tasks = {}
    for name, split in splits.items():
        processor, options = processors[name], recipe.tasks[name]
        # A dialogue row holds as many replies as fit, so its length stays that of training.
        extends = length_follows_data and processor.labelled and processor.layout != "dialogue"
        processor = processor.replace_max_length(max_length, length_limit if extends else None)
        training, validation = map(processor.align_corpus, (split.training, split.validation))
        test = split.test and processor.align_corpus(split.test)
        corpora = options.data, configs[name], training, validation
        task = Task(name, processor, *corpora, recipe.seed, test, split.roles)
        if options.validation and not (options.blind or name == fold_task):
            task.overlap = validation.compute_overlap(*(s.training for s in splits.values()))
        if not len(task.rows):
            raise UserError(
                f"{training.name} gives no {processor.layout} rows. Check that its questions have "
                "replies, and that it has text which no task validates on."
            )
        tasks[name] = task
    return tasks


def _load_task(
    name: str,
    recipe: Recipe,
    preprocessing: PreprocessingConfig,
    vocabulary: Vocabulary,
    fold: tuple[int, int] | None,
    record: RunRecord,
) -> tuple[TaskProcessor, Split]:
    options, cache = recipe.tasks[name], recipe.cache_directory

    def load_sources(sources: list[Source]) -> Corpus:
        corpus = load_corpus(sources, preprocessing, cache)
        for objective in options.objectives:
            corpus = objective.select_texts(corpus)
        return corpus

    corpus = load_sources(options.data)
    layout = options.rows or choose_layout(options.objectives, corpus)
    task = TaskInfo(name, corpus, vocabulary, layout)
    objectives = [objective.resolve_options(task) for objective in options.objectives]
    truncation: Truncation = "head" if record.format == 1 else "head_and_tail"
    max_length = recipe.max_length or defaults.DEFAULT_MAX_LENGTH
    processor = TaskProcessor(objectives, layout, vocabulary, truncation, max_length)
    validation = options.validation and load_sources(options.validation)
    splitter = Splitter(options, processor.labelled, fold)
    if record.format == 1:
        return processor, splitter.split_as_format_1(corpus, validation or None)
    return processor, splitter.split_corpus(corpus, validation or None, record.splits.get(name))


def _choose_max_length(
    recipe: Recipe,
    processors: dict[str, TaskProcessor],
    splits: dict[str, Split],
    length_limit: int,
) -> int:
    """Enough for the longest labelled text. Other text continues in further rows."""
    lengths = [
        find_max_row_length(corpus) + processor.added_token_count
        for name, processor in processors.items()
        for corpus in (splits[name].training, splits[name].validation, splits[name].test)
        if corpus and processor.labelled
    ]
    if recipe.train.batch_tokens:
        length_limit = min(length_limit, recipe.train.batch_tokens // recipe.max_tasks_per_step)
    return min(max([defaults.DEFAULT_MAX_LENGTH, *lengths]), length_limit)
