"""Each task's training and validation records, with no leak within a task or between tasks."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dapt.config.recipe import Recipe, TaskOptions
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array
from data_tools.corpus import Corpus, splits_format_1
from data_tools.corpus.splits import (
    FIRST_FOLD,
    TEST,
    TRAINING,
    VALIDATION,
    assign_folds,
    find_leaks,
    select_validation_segments,
)

# The fraction and the maximum tokens held out. A stable score on labels needs more.
UNLABELLED_BUDGET, LABELLED_BUDGET = (0.05, 30_000), (0.1, 200_000)


@dataclass
class Split:
    """The parts of one task's data.

    Attributes:
        test: Rows that the run never uses: with `blind`, or the validation file beside folds.
        held_out: Those of `validation` and `test` that dapt chose. No task may train on them.
        roles: The role of each segment, which the run stores.
    """

    training: Corpus
    validation: Corpus
    test: Corpus | None
    held_out: list[Corpus]
    roles: Array | None = None


@dataclass
class Splitter:
    """Splits one task. `fold` is the held-out fold's index and the fold count, if it has folds."""

    options: TaskOptions
    is_labelled: bool
    fold: tuple[int, int] | None

    @property
    def budget(self) -> tuple[float, int]:
        return LABELLED_BUDGET if self.is_labelled else UNLABELLED_BUDGET

    @property
    def holds_out_test(self) -> bool:
        return self.options.blind and not self.options.validation

    @property
    def holds_out_validation(self) -> bool:
        return bool(self.fold or self.options.blind or not self.options.validation)

    def split_corpus(
        self, corpus: Corpus, user_validation: Corpus | None, roles: Array | None
    ) -> Split:
        """Split by `roles`, which the run stored, or else choose new ones."""
        if roles is None or len(roles) != len(corpus.length):
            roles = self._assign_roles(corpus)
        if user_validation and not self.holds_out_validation:
            return Split(corpus, user_validation, None, [], roles)
        is_validation = roles == (FIRST_FOLD + self.fold[0] if self.fold else VALIDATION)
        training = corpus.select_segments(~is_validation & (roles != TEST))
        validation = _drop_leaks(corpus.select_segments(is_validation), training)
        if not self.holds_out_test:
            return Split(training, validation, user_validation, [validation], roles)
        test = _drop_leaks(
            *(corpus.select_segments(mask) for mask in (roles == TEST, roles != TEST))
        )
        return Split(training, validation, test, [validation, test], roles)

    def split_as_format_1(self, corpus: Corpus, user_validation: Corpus | None) -> Split:
        """Split as a run of format 1 did, which stored no roles."""
        if user_validation and not self.holds_out_validation:
            return Split(corpus, user_validation, None, [])
        if self.holds_out_test:
            corpus, user_validation = splits_format_1.split_validation(corpus, *self.budget)
        if self.fold:
            return Split(*splits_format_1.split_fold(corpus, *self.fold), user_validation, [])
        return Split(*splits_format_1.split_validation(corpus, *self.budget), user_validation, [])

    def _assign_roles(self, corpus: Corpus) -> Array:
        roles = np.full(len(corpus.length), TRAINING, np.int16)
        if self.holds_out_test:
            roles[select_validation_segments(corpus, *self.budget)] = TEST
            corpus = corpus.select_segments(roles == TRAINING)
        if self.fold:
            roles[corpus.segments] = FIRST_FOLD + assign_folds(corpus, self.fold[1])
        elif self.holds_out_validation:
            roles[select_validation_segments(corpus, *self.budget)] = VALIDATION
        return roles


def separate_tasks(splits: Mapping[str, Split], recipe: Recipe, fold_task: str | None) -> None:
    """Remove from each task's training data what dapt held out for another task."""
    for name, split in splits.items():
        for other_name, other in splits.items():
            if other is split or not split.held_out:
                continue
            columns, other_columns = (
                {source.group for source in recipe.tasks[key].data} for key in (name, other_name)
            )
            by_group = bool(columns & other_columns - {None})
            if other_name == fold_task:  # Its folds must keep their rows, where that is possible.
                leaks = find_leaks(split.validation, [other.training], by_group)
                if (validation := split.validation.drop_segments(leaks)).record_token_counts.sum():
                    split.validation = split.held_out[0] = validation
            leaks = find_leaks(other.training, split.held_out, by_group)
            other.training = other.training.drop_segments(leaks)


def _drop_leaks(held_out: Corpus, training: Corpus) -> Corpus:
    """Leaks remain only where a text links too many records to keep them together."""
    remaining = held_out.drop_segments(find_leaks(held_out, [training]))
    if not remaining.record_token_counts.sum():
        raise UserError(
            f"{held_out.name}: every row that could be held out has its text in training too. "
            "Add more different texts, remove 'group', or name a 'validation' file."
        )
    return remaining
