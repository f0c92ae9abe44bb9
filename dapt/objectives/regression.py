"""Regression: a real-valued score for each text, pair or reply."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import PositiveFloat

from dapt.artifacts.encoder_config import Head
from dapt.artifacts.predictor_spec import PredictorSpec, Readout
from dapt.data.batch import Batch, Targets
from dapt.data.layouts import check_record_types
from dapt.data.readout_targets import select_targets
from dapt.metrics.regression import RegressionMetric
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.models.readout import compute_logits
from dapt.objectives.base import HeadName, Objective
from dapt.objectives.traits import TaskInfo, Traits
from data_tools.common.errors import UserError
from data_tools.common.labels import get_label_key, parse_scores
from data_tools.common.options import OneOrMany
from data_tools.common.ragged import Array
from data_tools.corpus import NO_LABEL, Corpus
from data_tools.tokenization.tokens import Vocabulary

LABELS = ["score"]


class Regress(Objective):
    """Regression: the mean squared error of a standardized score. Predictions are in its units."""

    ignore_labels: Annotated[list[str], OneOrMany] = []
    """Rows with these labels are dropped and counted. `''` stands for a missing label."""
    pooling: Literal["cls", "mean"] = "cls"
    """`cls`, as in transformers, or `mean`. Dialogue replies always use their mean."""
    head: HeadName | None = None
    """Tasks that name the same head share it. The default is a head for this task alone."""
    mean: float | None = None
    """Subtracted from the scores. The default is their mean."""
    deviation: PositiveFloat | None = None
    """Divides the scores. The default is their standard deviation."""

    traits = Traits(
        layouts=("single", "pair", "dialogue"),
        needs_labels=True,
        has_classes=False,
        fine_tunes=True,
    )
    _layout: str = "single"

    @property
    def readout(self) -> Readout:
        return Readout(
            kind="reply_mean" if self._layout == "dialogue" else self.pooling,
            head=str(self.head),
            activation="identity",
            scale=self.deviation or 1,
            shift=self.mean or 0,
        )

    def get_preprocessing_options(self) -> dict[str, Any]:
        ignored_labels = tuple(sorted(set(map(get_label_key, self.ignore_labels))))
        return {"labelled": True, "ignored_labels": ignored_labels, "expects_pairs": True}

    def resolve_options(self, task: TaskInfo) -> Self:
        check_record_types(corpus := task.corpus, task.layout, self.name)
        scores = self.align_corpus(corpus).label_values[corpus.label[corpus.label != NO_LABEL]]
        if scores.min() == scores.max():
            raise UserError(f"{self.name} needs different scores; {corpus.name} has only one.")
        options = {
            "head": self.head or re.sub(r"\W", "_", f"{self.name}_of_{task.name}"),
            "mean": float(scores.mean(dtype=float)) if self.mean is None else self.mean,
            "deviation": self.deviation or float(scores.std(dtype=float)),
        }
        resolved = self.model_copy(update=options)
        resolved._layout = task.layout
        return resolved

    def align_corpus(self, corpus: Corpus) -> Corpus:
        return replace(corpus, label_values=parse_scores(corpus.label_names, corpus.name))

    def heads(self) -> dict[str, Head]:
        return self.readout.declare_heads(LABELS)

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        scores = batch.corpus.label_values[batch.rows.get_labels(batch.corpus)]
        return replace(select_targets(batch, self.readout.kind), label=scores)

    def judge(self, forward: ForwardContext) -> LossOutput:
        readout, labels = self.readout, forward.targets(self.name).label
        outputs = compute_logits(forward, self.name, readout).float()
        loss = ((outputs[:, 0] - labels) / readout.scale).square().sum()
        return LossOutput(loss, labels, outputs.detach())

    def build_metric(self) -> RegressionMetric:
        return RegressionMetric()

    def build_predictor_spec(self) -> PredictorSpec:
        options: dict[str, Any] = {"labels": LABELS, "ignore_labels": self.ignore_labels}
        return PredictorSpec(pipeline="regression", readout=self.readout, **options)

    def format_labels(self, labels: Array, vocabulary: Vocabulary) -> list[str]:
        return [f"{score:g}" for score in labels.tolist()]
