"""Named entity recognition, from BIO tags."""

from collections import Counter
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from dapt.artifacts.encoder_config import Head
from dapt.artifacts.predictor_spec import PredictorSpec, Readout
from dapt.data.batch import Batch, Targets
from dapt.data.readout_targets import select_targets
from dapt.metrics.tagging import EntityMetric
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.models.readout import compute_emissions, compute_logits
from dapt.objectives.base import HeadName, Objective
from dapt.objectives.traits import TaskInfo, Traits
from data_tools.common.errors import UserError
from data_tools.common.labels import merge_spellings
from data_tools.common.ragged import Array
from data_tools.corpus import Corpus
from data_tools.tokenization.tokens import Vocabulary


class NamedEntities(Objective):
    """Named entity recognition: tag each token, and score complete entities."""

    tagger: Literal["linear", "bilstm_crf"] = "linear"
    """The head on top of the encoder: `linear` or `bilstm_crf`."""
    tags: list[str] | None = None
    """The tags, O first. The default is those of the training data."""
    head: HeadName = "ner"
    """Tasks that name the same head share it."""

    traits = Traits(layouts=("single",), fine_tunes=True)

    @property
    def readout(self) -> Readout:
        return Readout(kind="token" if self.tagger == "linear" else "crf", head=self.head)

    def get_preprocessing_options(self) -> dict[str, Any]:
        return {"tagged": True}

    def resolve_options(self, task: TaskInfo) -> Self:
        type_counts = Counter(tag[2:] for tag in task.corpus.label_names if tag[2:])
        if not type_counts:
            raise UserError(f"ner needs tags such as B-PER, and {task.corpus.name} has only O.")
        entity_types = sorted(merge_spellings(type_counts))
        tags = ["O", *(f"{prefix}-{name}" for name in entity_types for prefix in "BI")]
        return self.model_copy(update={"tags": self.tags or tags})

    def align_corpus(self, corpus: Corpus) -> Corpus:
        return corpus.reindex_labels(self.tags or [])

    def heads(self) -> dict[str, Head]:
        return self.readout.declare_heads(self.tags or [])

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        """The labels have the three columns of `EntityMetric`."""
        indices = select_targets(batch, "token").start
        flags = batch.corpus.flags[batch.source[indices]]
        columns = batch.tags(indices), batch.positions[indices] == 1, flags
        return Targets(indices, np.stack(columns, 1, dtype=np.int64))

    def judge(self, forward: ForwardContext) -> LossOutput:
        labels = forward.targets(self.name).label
        if self.tagger == "linear":
            logits = compute_logits(forward, self.name, self.readout)
            return replace(forward.classify(logits, labels[:, 0]), labels=labels)
        emissions = compute_emissions(forward, self.name, self.readout)
        return LossOutput(emissions.compute_loss(labels[:, 0]), labels, emissions.decode_tags())

    def build_metric(self) -> EntityMetric:
        return EntityMetric(tags=self.tags or [])

    def build_predictor_spec(self) -> PredictorSpec:
        return PredictorSpec(pipeline="ner", readout=self.readout, labels=self.tags or [])

    def format_labels(self, labels: Array, vocabulary: Vocabulary) -> list[str]:
        return np.array(["", *(self.tags or ())[1:]], object)[labels[:, 0]].tolist()
