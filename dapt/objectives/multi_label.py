"""Multi-label classification: a set of labels for each text."""

from collections import Counter
from dataclasses import replace
from itertools import chain, compress
from typing import Any, Self

import numpy as np

from dapt.artifacts.predictor_spec import PredictorSpec, Readout
from dapt.data.batch import Batch, Targets
from dapt.data.layouts import check_record_types
from dapt.metrics.decoders import MultiLabelDecoder
from dapt.metrics.multi_label import MultiLabelMetric
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.models.readout import compute_logits
from dapt.objectives.classification import Classify
from dapt.objectives.traits import TaskInfo
from data_tools.common.errors import UserError
from data_tools.common.labels import (
    MAX_CLASS_COUNT,
    encode_label_lists,
    merge_spellings,
    split_label_list,
)
from data_tools.common.ragged import Array
from data_tools.corpus import Corpus
from data_tools.tokenization.tokens import Vocabulary


class MultiLabelClassify(Classify):
    """`classify` with `multi_label`: a binary cross-entropy for each label."""

    traits = replace(Classify.traits, has_classes=False)

    @property
    def readout(self) -> Readout:
        return super().readout.model_copy(update={"activation": "sigmoid"})

    def get_preprocessing_options(self) -> dict[str, Any]:
        return super().get_preprocessing_options() | {"labelled": "optional", "label_lists": True}

    def resolve_options(self, task: TaskInfo) -> Self:
        if self.positive or self.class_weights:
            raise UserError(f"{self.name}: multi_label takes no 'positive' and no 'class_weights'.")
        counts = Counter(chain(*map(split_label_list, task.corpus.label_names)))
        labels = self.labels or sorted(merge_spellings(counts))
        if not 2 <= len(labels) <= MAX_CLASS_COUNT:
            raise UserError(
                f"{self.name} needs 2 to {MAX_CLASS_COUNT:,} labels, and {task.corpus.name} has "
                f"{len(labels):,}. Set 'label' to the column of label lists."
            )
        return self.model_copy(update={"labels": labels, **self._resolve_head(task)})

    def align_corpus(self, corpus: Corpus) -> Corpus:
        check_record_types(corpus, "single", self.name)
        indicators = encode_label_lists(corpus.label_names, self.labels or [], corpus.name)
        return replace(corpus, label_values=indicators)

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        targets = super().prepare(batch, rng)
        return replace(targets, label=batch.corpus.label_values[targets.label])

    def judge(self, forward: ForwardContext) -> LossOutput:
        from torch.nn.functional import binary_cross_entropy_with_logits

        labels = forward.targets(self.name).label
        logits = compute_logits(forward, self.name, self.readout).float()
        loss = binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        return LossOutput(loss, labels, logits.detach().sigmoid())

    def build_metric(self) -> MultiLabelMetric:
        decoder = MultiLabelDecoder(threshold=0.5 if self.threshold is None else self.threshold)
        return MultiLabelMetric(decoder=decoder, tunes_decoder=self.threshold is None)

    def build_predictor_spec(self) -> PredictorSpec | None:
        spec = super().build_predictor_spec()
        return spec and spec.model_copy(update={"pipeline": "multi_label"})

    def describe_data(self, sample: Batch) -> dict[str, Any]:
        return {}

    def format_labels(self, labels: Array, vocabulary: Vocabulary) -> list[str]:
        return [", ".join(compress(self.labels or (), row)) for row in labels.tolist()]
