"""`Objective`, the one plug-in type. No objective imports torch, so recipes validate quickly."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeFloat

from dapt.artifacts.encoder_config import Head
from dapt.artifacts.predictor_spec import PredictorSpec
from dapt.data.batch import Batch, Targets
from dapt.data.rows import Rows
from dapt.metrics.base import Metric
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.objectives.traits import TaskInfo, Traits
from data_tools.common.options import Options
from data_tools.common.ragged import Array
from data_tools.corpus import Corpus
from data_tools.tokenization.tokens import Vocabulary

if TYPE_CHECKING:
    from torch import Tensor

HeadName = Annotated[str, Field(pattern=r"^[^.]+$")]


class Objective(Options):
    """Immutable options, targets and a loss. Its fields are the options that a recipe can set."""

    model_config = ConfigDict(frozen=True)

    name: str
    """One of those below, or `package.module:Class`."""
    weight: NonNegativeFloat = 1.0
    """The weight of this objective's mean loss."""

    traits: ClassVar[Traits] = Traits()

    @abstractmethod
    def heads(self) -> dict[str, Head]:
        """Return the heads that `judge` calls. Objectives that use the same name share a head."""

    @abstractmethod
    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        """On the host: corrupt `batch` in place, and return the targets with their labels."""

    @abstractmethod
    def judge(self, forward: ForwardContext) -> LossOutput | Tensor:
        """On the device: return the loss summed over a micro-batch's targets, which may be none."""

    def link_tasks(self, tasks: Mapping[str, Sequence[Objective]]) -> Self:
        """Return a copy with options that depend on the recipe's tasks, or raise `ValueError`."""
        return self

    def load_dependencies(self) -> Self:
        """Return a copy with what it reads from other models. They exist once the run starts."""
        return self

    def get_preprocessing_options(self) -> dict[str, Any]:
        """Return the fields of `PreprocessingConfig` that the task's corpus needs."""
        return {}

    def select_texts(self, corpus: Corpus) -> Corpus:
        """Return the records and segments of `corpus` to use, before it is split."""
        return corpus

    def resolve_options(self, task: TaskInfo) -> Self:
        """Return a copy with the options that depend on the data, or raise `UserError`."""
        return self

    def align_corpus(self, corpus: Corpus) -> Corpus:
        """Return `corpus` with this objective's label indices, or raise `UserError`."""
        return corpus

    def cluster_rows(self, rows: Rows, corpus: Corpus) -> Array | None:
        """Return a cluster id for each row, if a batch must have rows in same-cluster pairs."""
        return None

    def build_metric(self) -> Metric:
        """Return the metric of the labels and outputs that `judge` returns."""
        return Metric()

    def build_predictor_spec(self) -> PredictorSpec | None:
        """Return how a saved model computes the outputs of `judge`, or None if it does not."""
        return None

    def describe_data(self, sample: Batch) -> dict[str, Any]:
        """Return statistics for the log and for `dapt check`. It may corrupt `sample`."""
        return {}

    def format_labels(self, labels: Array, vocabulary: Vocabulary) -> list[str]:
        """Return the text that `dapt check` shows for each label, or "" to show none."""
        head_labels = (head.labels for head in self.heads().values() if head.labels)
        names = next(head_labels, vocabulary.tokens)
        return [
            names[label] if isinstance(label, int) and label < len(names) else str(label)
            for label in labels.tolist()
        ]
