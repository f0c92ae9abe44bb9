"""Punctuation restoration: predict the punctuation mark that was removed after each token."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat

from dapt.artifacts.encoder_config import Head
from dapt.artifacts.predictor_spec import PredictorSpec, Readout
from dapt.data.batch import Batch, Targets
from dapt.data.readout_targets import select_targets
from dapt.metrics.decoders import BoostDecoder
from dapt.metrics.tagging import PunctuationMetric
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.models.readout import compute_logits
from dapt.objectives.base import HeadName, Objective
from dapt.objectives.traits import Stage, TaskInfo, Traits
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array
from data_tools.punctuation.marks import MarkSet
from data_tools.tokenization.tokens import Vocabulary

Mark = Annotated[str, Field(pattern=r"^[^\w\s]$")]


class Punctuation(Objective):
    """Punctuation restoration. It trains directly on punctuated text."""

    marks: Literal["basic", "seven", "english"] | list[Mark] | dict[Mark, str] = "basic"
    """`basic`, `seven`, `english`, a list, or each mark with the characters that count as it."""
    other_marks: Literal["hide", "keep"] = "hide"
    """`keep` leaves quotes and brackets in the input. Essays have them, and transcripts do not."""
    boost: PositiveFloat | None = None
    """Multiplies the probability of each mark against none. The default is tuned on validation."""
    head: HeadName = "punctuation"
    """Tasks that name the same head share it."""

    traits = Traits(stage=Stage.ARRANGE, layouts=("document",), fine_tunes=True)

    @property
    def mark_set(self) -> MarkSet:
        return MarkSet.from_definition(self.marks, self.other_marks == "hide")

    @property
    def readout(self) -> Readout:
        return Readout(kind="token", head=self.head)

    def get_preprocessing_options(self) -> dict[str, Any]:
        return {"marks": self.mark_set}

    def resolve_options(self, task: TaskInfo) -> Self:
        if not task.corpus.tags.any():
            raise UserError(
                f"punctuation needs punctuated text, and {task.corpus.name} has none of "
                f"{' '.join(self.mark_set.marks)}. Give other text, or set 'marks'."
            )
        return self

    def heads(self) -> dict[str, Head]:
        return self.readout.declare_heads(self.mark_set.labels)

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        if batch.training:  # Random shifts keep a row's boundaries from revealing any mark.
            rows, corpus = batch.rows, batch.corpus
            records = corpus.find_records(rows.segment)
            record_starts = corpus.start[corpus.first_segment[records]]
            offset_counts = corpus.record_token_counts[records] - rows.length + 1
            offsets = rows.start - record_starts + rng.integers(-rows.length, rows.length + 1)
            batch.arrange_rows(replace(rows, start=record_starts + offsets % offset_counts))
        token_indices = select_targets(batch, "token").start
        return Targets(token_indices, batch.tags(token_indices))

    def judge(self, forward: ForwardContext) -> LossOutput:
        logits = compute_logits(forward, self.name, self.readout)
        return forward.classify(logits, forward.targets(self.name).label)

    def build_metric(self) -> PunctuationMetric:
        decoder, marks = BoostDecoder(boost=self.boost or 1), self.mark_set.marks
        return PunctuationMetric(decoder=decoder, tunes_decoder=not self.boost, marks=marks)

    def build_predictor_spec(self) -> PredictorSpec:
        marks = self.mark_set
        return PredictorSpec(
            pipeline="punctuation", readout=self.readout, labels=marks.labels, marks=marks
        )

    def format_labels(self, labels: Array, vocabulary: Vocabulary) -> list[str]:
        return np.array(["", *self.mark_set.marks], object)[labels].tolist()
