"""Sequence classification: one label for each text, pair or reply."""

import re
from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat

from dapt.artifacts.encoder_config import Head
from dapt.artifacts.predictor_spec import PredictorSpec, Readout
from dapt.data.batch import Batch, Targets
from dapt.data.layouts import check_record_types
from dapt.data.readout_targets import select_targets
from dapt.data.templates import PromptTemplate
from dapt.metrics.base import Metric
from dapt.metrics.classification import ClassificationMetric
from dapt.metrics.decoders import ThresholdDecoder
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.models.readout import compute_logits
from dapt.objectives.base import HeadName, Objective
from dapt.objectives.traits import TaskInfo, Traits
from data_tools.common.errors import UserError, suggest_choice
from data_tools.common.labels import (
    find_label_problem,
    get_label_key,
    match_labels,
    merge_spellings,
    select_positive_label,
)
from data_tools.common.options import OneOrMany
from data_tools.common.ragged import Array
from data_tools.common.records import clean_label
from data_tools.corpus import NO_LABEL, Corpus
from data_tools.tokenization.tokens import Vocabulary

Label = Annotated[str, BeforeValidator(clean_label)]


class SequenceClassification(Objective):
    """Cross-entropy on a readout. Of two labels, the second is the positive one."""

    labels: list[Label] | None = None
    """The labels, in order. The default is those of the training data."""
    positive: Label | None = None
    """Of two labels, the positive class. The default follows from their meaning."""
    ignore_labels: Annotated[list[str], OneOrMany] = []
    """Rows with these labels are dropped and counted. `''` stands for a missing label."""
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    """The decision threshold of the positive class. The default is tuned on validation data."""
    class_weights: Literal["balanced"] | dict[Label, PositiveFloat] | None = None
    """Loss weights by label. `balanced` gives each label the same total weight."""

    tunes_threshold: ClassVar[bool] = True
    """Whether it maximizes the F1 of the positive class, which must then be known."""
    _template: PromptTemplate | None = None

    @property
    @abstractmethod
    def readout(self) -> Readout:
        """Valid once the options are resolved."""

    def get_preprocessing_options(self) -> dict[str, Any]:
        ignored_labels = tuple(sorted(set(map(get_label_key, self.ignore_labels))))
        expects_pairs = "pair" in self.traits.layouts
        return {"labelled": True, "ignored_labels": ignored_labels, "expects_pairs": expects_pairs}

    def resolve_options(self, task: TaskInfo) -> Self:
        corpus = task.corpus
        check_record_types(corpus, task.layout, self.name)
        labels = self.labels or self._infer_labels(corpus)
        if len(labels) < 2:
            raise UserError(f"{self.name} needs two labels or more; {corpus.name} has {labels}.")
        positive = self.positive and self._find_label(self.positive, labels)
        if len(labels) == 2:
            positive = positive or self._choose_positive(labels)
            labels = sorted(labels, key=lambda label: label == positive)
        weights = self.class_weights
        if isinstance(weights, dict):
            weights = {self._find_label(label, labels): weight for label, weight in weights.items()}
        elif weights == "balanced":
            counts = _count_labels(corpus.reindex_labels(labels))
            balanced = counts.sum() / len(labels) / counts.clip(min=1)
            weights = dict(zip(labels, balanced.tolist(), strict=True))
        options = {"labels": labels, "positive": positive, "class_weights": weights}
        return self.model_copy(update=options)

    def align_corpus(self, corpus: Corpus) -> Corpus:
        check_record_types(corpus, self.traits.layouts[0], self.name)
        return corpus.reindex_labels(self.labels or [])

    def heads(self) -> dict[str, Head]:
        return self.readout.declare_heads(self.labels or [])

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        labels = batch.rows.get_labels(batch.corpus)  # Before a template can swap the texts.
        return replace(select_targets(batch, self.readout.kind, self._template), label=labels)

    def judge(self, forward: ForwardContext) -> LossOutput:
        logits = compute_logits(forward, self.name, self.readout, self._template)
        return forward.classify(logits, forward.targets(self.name).label, self._list_weights())

    def build_metric(self) -> Metric:
        if len(self.labels or ()) != 2:
            return ClassificationMetric(class_weights=self._list_weights())
        return ClassificationMetric(
            decoder=ThresholdDecoder(threshold=0.5 if self.threshold is None else self.threshold),
            tunes_decoder=self.tunes_threshold and self.threshold is None,
            primary_score="f1" if self.positive else "macro_f1",
            has_positive=bool(self.positive),
            class_weights=self._list_weights(),
        )

    def build_predictor_spec(self) -> PredictorSpec | None:
        labels = self.labels or []
        return PredictorSpec(
            pipeline="classification",
            readout=self.readout,
            labels=labels,
            positive=self.positive if len(labels) == 2 else None,
            ignore_labels=self.ignore_labels,
        )

    def describe_data(self, sample: Batch) -> dict[str, Any]:
        if len(self.labels or ()) != 2:
            return {}
        return {"positive_label": self.positive or "unclear; set 'positive' for its F1"}

    def format_labels(self, labels: Array, vocabulary: Vocabulary) -> list[str]:
        return np.array(self.labels, object)[labels].tolist()

    def _list_weights(self) -> list[float] | None:
        if not isinstance(self.class_weights, dict):
            return None
        return [self.class_weights.get(label, 1.0) for label in self.labels or ()]

    def _infer_labels(self, corpus: Corpus) -> list[str]:
        counts = dict(zip(corpus.label_names, _count_labels(corpus).tolist(), strict=True))
        if problem := find_label_problem(counts := merge_spellings(counts)):
            raise UserError(f"{self.name} cannot train on {corpus.name}: {problem}.")
        return sorted(counts, key=lambda label: (not label.isdigit(), label.zfill(9)))

    def _find_label(self, name: str, labels: list[str]) -> str:
        if (index := match_labels([name], labels)[0]) is None:
            hint = suggest_choice(name, labels)
            raise UserError(f"{self.name}: there is no label '{name}'. {hint}")
        return labels[index]

    def _choose_positive(self, labels: list[str]) -> str | None:
        positive = select_positive_label(*labels)
        if positive or not (self.tunes_threshold or self.threshold is not None):
            return positive
        if self.labels:
            return labels[1]
        raise UserError(
            f"{self.name}: is '{labels[0]}' or '{labels[1]}' the positive label, which F1 and the "
            f"threshold refer to? Set 'positive', as in {{name: {self.name}, positive: "
            f"'{labels[1]}'}}."
        )


class PooledClassifier(SequenceClassification):
    """A linear head on [CLS], or on the mean of a row's or a reply's hidden states."""

    pooling: Literal["cls", "mean"] | None = None
    """`cls` (the default, as in transformers) or `mean`. Dialogue replies always use `mean`."""
    head: HeadName | None = None
    """Tasks that name the same head share it. The default is a head for this task alone."""

    _pools_replies: bool = False

    @property
    def readout(self) -> Readout:
        kind = "reply_mean" if self._pools_replies else self.pooling or "cls"
        return Readout(kind=kind, head=str(self.head))

    def resolve_options(self, task: TaskInfo) -> Self:
        resolved = super().resolve_options(task).model_copy(update=self._resolve_head(task))
        resolved._pools_replies = task.layout == "dialogue"
        return resolved

    def _resolve_head(self, task: TaskInfo) -> dict[str, str]:
        return {
            "pooling": "mean" if task.layout == "dialogue" else self.pooling or "cls",
            "head": self.head or re.sub(r"\W", "_", f"{self.name}_of_{task.name}"),
        }


class Classify(PooledClassifier):
    """Text classification: one label for each text, or with `multi_label` any number."""

    multi_label: bool = False
    """Each text has a set of labels: a list, or a cell such as `a,b`. An empty cell is none."""

    traits = Traits(layouts=("single",), needs_labels=True, fine_tunes=True)
    tunes_threshold = False

    def build_metric(self) -> Metric:
        return replace(super().build_metric(), primary_score="macro_f1")


class Match(PooledClassifier):
    """Predict whether the second text of a pair, or each reply, matches the first text."""

    traits = Traits(layouts=("pair", "dialogue"), needs_labels=True, fine_tunes=True)


class Similarity(PooledClassifier):
    """Predict whether two questions are equivalent: `match` on pairs, as a pretraining task."""

    traits = Traits(layouts=("pair",), needs_labels=True)
    tunes_threshold = False


def _count_labels(corpus: Corpus) -> Array:
    return np.bincount(corpus.label[corpus.label != NO_LABEL], minlength=len(corpus.label_names))
