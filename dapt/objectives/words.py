"""Objectives about words: the order of their tokens, and their boundaries."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from dapt.artifacts.encoder_config import Head
from dapt.data.batch import Batch, Targets
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.objectives.base import Objective
from dapt.objectives.masking import EntityAwareObjective, sample_units
from dapt.objectives.sequence_order import shuffle_within_groups
from dapt.objectives.traits import Stage, TaskInfo, Traits
from data_tools.common.errors import UserError
from data_tools.common.ragged import expand_ranges, get_segment_ids, get_segment_offsets
from data_tools.tokenization.tokens import IN_ENTITY


class WordOrder(EntityAwareObjective):
    """Shuffle the tokens inside some spans, and predict the original at each changed position."""

    spans: Literal["words", "trigrams"] = "words"
    """The spans to shuffle if there are no `entities`: `words` or `trigrams`."""
    rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of spans that are shuffled: by default 0.5 of entities, or 0.15 of others."""

    traits = Traits(stage=Stage.SHUFFLE)

    def resolve_options(self, task: TaskInfo) -> Self:
        if self.entities and not (task.corpus.flags == IN_ENTITY).any():
            raise UserError(
                f"word_order: no name of two tokens or more from {self.entities} "
                f"occurs in {task.corpus.name}. Check the list, or remove 'entities'."
            )
        return self

    def heads(self) -> dict[str, Head]:
        return {"vocabulary": Head("vocabulary")}

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        starts_span = batch.starts_word
        if self.spans == "trigrams" and not self.entities:
            piece_lengths = batch.rows.length
            offsets = get_segment_offsets(piece_lengths)
            phases = rng.integers(3, size=len(piece_lengths))[get_segment_ids(piece_lengths)]
            starts_span = ~batch.is_text
            text_indices = expand_ranges(batch.piece_start, piece_lengths)
            starts_span[text_indices] = (offsets % 3 == phases) | (offsets == 0)
        starts = np.flatnonzero(starts_span)
        lengths = np.diff(starts, append=len(batch))
        is_eligible = (lengths > 1) & np.logical_and.reduceat(batch.available, starts)
        if self.entities:
            is_eligible &= batch.in_entity[starts]
        rate = self.rate or (0.5 if self.entities else 0.15)
        is_selected = sample_units(rate * is_eligible, batch.row[starts], rng)
        token_indices = expand_ranges(starts[is_selected], lengths[is_selected])
        original_ids = batch.original[token_indices]
        shuffled_ids = original_ids[shuffle_within_groups(original_ids, lengths[is_selected], rng)]
        batch.corrupt_tokens(token_indices, shuffled_ids)
        is_changed = shuffled_ids != original_ids
        return Targets(token_indices[is_changed], original_ids[is_changed])

    def judge(self, forward: ForwardContext) -> LossOutput:
        logits = forward.model.compute_vocabulary_logits(forward.states(self.name))
        return forward.classify_tokens(logits, forward.targets(self.name).label)


class Segmentation(Objective):
    """Word segmentation: predict whether each token starts a word."""

    def heads(self) -> dict[str, Head]:
        return {"segmentation": Head("classifier", ("inside", "start"))}

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        token_indices = np.flatnonzero(batch.available)
        return Targets(token_indices, batch.starts_word[token_indices])

    def judge(self, forward: ForwardContext) -> LossOutput:
        logits = forward.head("segmentation", forward.states(self.name))
        return forward.classify(logits, forward.targets(self.name).label)
