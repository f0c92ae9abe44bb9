"""Masked language modeling, by token and by whole word."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from dapt.artifacts.encoder_config import Head
from dapt.data.batch import Batch, Targets
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.objectives.base import Objective
from dapt.objectives.traits import MLM_LOGITS, Stage, Traits
from data_tools.common.options import DataFile
from data_tools.common.ragged import Array

Fraction = Annotated[float, Field(ge=0, le=1)]


def sample_units(rates: Array, row_ids: Array, rng: np.random.Generator) -> Array:
    """Return a (units,) mask that selects each unit with exactly its probability in `rates`.

    Systematic sampling keeps each row's count near its expectation. Rounding that count would
    over-mask short rows, and independent draws would leave many rows without a target.
    """
    order = np.lexsort((rng.random(len(row_ids)), row_ids))
    cumulative_counts = np.floor(rng.random() + np.cumsum(rates[order]))
    is_selected = np.empty(len(row_ids), bool)
    is_selected[order] = np.diff(cumulative_counts, prepend=0) > 0
    return is_selected


class Masking(Objective):
    """Masked language modeling: predict the selected tokens."""

    rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The fraction of tokens that are selected."""
    masked: Fraction = 0.8
    """The fraction of selected tokens that become [MASK]."""
    random: Fraction = 0.1
    """The fraction that become a random token. The rest are unchanged."""

    traits = Traits(stage=Stage.MASK, provides=(MLM_LOGITS,))

    @model_validator(mode="after")
    def _check_fractions(self) -> Self:
        if self.masked + self.random > 1 + 1e-9:
            raise ValueError(f"masked ({self.masked}) + random ({self.random}) must be at most 1")
        return self

    def starts_unit(self, batch: Batch, rng: np.random.Generator) -> Array:
        """Return a (tokens,) mask of each unit's first token. A unit is selected as a whole."""
        return np.ones(len(batch), bool)

    def get_unit_rates(self, batch: Batch, unit_starts: Array) -> Array:
        """Return the selection probability of the unit at each of the token indices."""
        return np.full(len(unit_starts), self.rate)

    def heads(self) -> dict[str, Head]:
        return {"vocabulary": Head("vocabulary")}

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        starts_unit = self.starts_unit(batch, rng)
        unit_starts, unit_ids = np.flatnonzero(starts_unit), starts_unit.cumsum() - 1
        is_eligible = np.bincount(unit_ids, batch.available) > 0
        rates = self.get_unit_rates(batch, unit_starts) * is_eligible
        is_selected = sample_units(rates, batch.row[unit_starts], rng)
        token_indices = np.flatnonzero(is_selected[unit_ids] & batch.available)

        replacement_draws = rng.random(len(unit_starts))[unit_ids[token_indices]]
        original_ids = batch.original[token_indices]
        random_token_ids = rng.choice(batch.vocabulary.ordinary_ids, len(token_indices))
        replacement_ids = np.select(
            [replacement_draws < self.masked, replacement_draws < self.masked + self.random],
            [batch.vocabulary.mask_id, random_token_ids],
            original_ids,
        )
        batch.corrupt_tokens(token_indices, replacement_ids)
        return Targets(token_indices, original_ids)

    def judge(self, forward: ForwardContext) -> LossOutput:
        targets = forward.targets(self.name)
        logits = forward.model.compute_vocabulary_logits(forward.states(self.name))
        forward.features[MLM_LOGITS] = targets.token_index, logits.detach()
        return forward.classify_tokens(logits, targets.label)

    def describe_data(self, sample: Batch) -> dict[str, Any]:
        token_count = max(int(sample.is_text.sum()), 1)
        word_count = max(int((sample.starts_word & sample.is_text).sum()), 1)
        target_count = len(Masking.prepare(self, sample, np.random.default_rng(0)).start)
        return {
            "mean_word_length": round(token_count / word_count, 2),
            "mask_rate": round(target_count / token_count, 3),
        }


class EntityAwareObjective(Objective):
    """An objective for which each listed entity is one word."""

    entities: DataFile | None = None
    """A file with one entity name on each line. Each is treated as one word."""

    def get_preprocessing_options(self) -> dict[str, Any]:
        return {"entities": self.entities} if self.entities else {}


class WholeWordMasking(Masking, EntityAwareObjective):
    """Whole word masking: predict all tokens of the selected words."""

    entity_rate: Fraction | None = None
    """The fraction of entities that are selected. The default is `rate`."""

    @model_validator(mode="after")
    def _check_entity_rate(self) -> Self:
        if self.entity_rate is not None and not self.entities:
            raise ValueError("'entity_rate' needs 'entities', a file of names")
        return self

    def starts_unit(self, batch: Batch, rng: np.random.Generator) -> Array:
        return batch.starts_word

    def get_unit_rates(self, batch: Batch, unit_starts: Array) -> Array:
        entity_rate = self.rate if self.entity_rate is None else self.entity_rate
        return np.where(batch.in_entity[unit_starts], entity_rate, self.rate)
