"""What an objective declares about itself. Code outside this package reads only that."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, get_args

from dapt.data.layouts import Layout
from data_tools.corpus import Corpus
from data_tools.tokenization.tokens import Vocabulary

MAIN_MODEL = "model"
"""The name of the trained model. Stored parameter paths start with it."""
MLM_LOGITS = "mlm_logits"
"""The feature of a masking objective: its targets' token indices, and the detached logits."""


class Stage(IntEnum):
    """The order in which the objectives of one task run, whatever their order in the recipe."""

    ARRANGE = 0
    SWAP = 1
    SHUFFLE = 2
    MASK = 3
    LABEL = 4


class AuxiliaryModel(NamedTuple):
    """A second model that is trained with the main one, and shares its word embeddings.

    Attributes:
        name: Its subdirectory in a saved model, and the prefix of its parameter paths.
        source: A hub name or a model directory.
        feature: It replaces the main model for the task's objective that provides this feature.
    """

    name: str
    source: str
    feature: str


class Teacher(NamedTuple):
    """A fine-tuned model and its task, whose probabilities become `Corpus.soft_labels`."""

    model: str
    task: str | None = None


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The properties of an objective that composition and training depend on.

    Attributes:
        layouts: The row layouts that it accepts.
        preferred_layout: The default layout, instead of the one that follows from the data.
        added_token_count: The most tokens that `prepare` adds to a row.
        needs_labels: Whether each row has a label, and so is truncated instead of split.
        has_classes: Whether such a label is one class, as k-fold cross-validation requires.
        fine_tunes: Whether a run whose first task has it gets the fine-tuning defaults.
        keeps_best: Whether those defaults keep the best checkpoint, instead of the last.
        provides: The keys of `ForwardContext.features` that `judge` sets.
        requires: Those that `judge` reads. An objective of an earlier stage must provide them.
        encoder_passes: How often `judge` calls `run_encoder`. Above 0, it must not call `states`.
        needs_global_batch: Whether `judge` calls `gather_targets` once, and returns the loss of
            the complete batch.
    """

    stage: Stage = Stage.LABEL
    layouts: tuple[Layout, ...] = get_args(Layout)
    preferred_layout: Layout | None = None
    added_token_count: int = 0
    needs_labels: bool = False
    has_classes: bool = True
    fine_tunes: bool = False
    keeps_best: bool = True
    provides: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    encoder_passes: int = 0
    needs_global_batch: bool = False
    auxiliary_models: tuple[AuxiliaryModel, ...] = ()
    teachers: tuple[Teacher, ...] = ()


class TaskInfo(NamedTuple):
    """What `Objective.resolve_options` may depend on. `corpus` is the task's unsplit `data`."""

    name: str
    corpus: Corpus
    vocabulary: Vocabulary
    layout: Layout
