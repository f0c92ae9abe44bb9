"""Replaced token detection, as in ELECTRA."""

from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, model_validator

from dapt.artifacts.encoder_config import Head
from dapt.artifacts.model_directory import ModelName
from dapt.data.batch import Batch, Targets
from dapt.metrics.base import DetectionMetric, Metric
from dapt.models.forward_context import ForwardContext, LossOutput
from dapt.objectives.base import Objective
from dapt.objectives.traits import MLM_LOGITS, AuxiliaryModel, Traits

SHARED_GENERATOR_WEIGHT, SEPARATE_GENERATOR_WEIGHT = 10.0, 50.0


class ReplacedTokenDetection(Objective):
    """Sample a token at each masked position, and detect the replaced ones in a second pass."""

    weight: NonNegativeFloat = SHARED_GENERATOR_WEIGHT
    """The weight of the detection loss. With `generator`, the default is 50."""
    generator: ModelName | None = None
    """A separate masked language model, with the same vocabulary and embedding size."""

    @model_validator(mode="before")
    @classmethod
    def _set_default_weight(cls, values: Any) -> Any:
        has_generator = isinstance(values, dict) and values.get("generator")
        return {"weight": SEPARATE_GENERATOR_WEIGHT} | values if has_generator else values

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        models = [AuxiliaryModel("generator", self.generator, MLM_LOGITS)] if self.generator else []
        return Traits(requires=(MLM_LOGITS,), encoder_passes=1, auxiliary_models=tuple(models))

    def heads(self) -> dict[str, Head]:
        return {"discriminator": Head("discriminator")}

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Targets:
        token_indices = np.flatnonzero(batch.is_text)
        # Drawn on the host, so that the samples do not depend on how the batch is sharded.
        draws = rng.random(len(token_indices), np.float32)
        return Targets(token_indices, batch.original[token_indices], extra={"draw": draws})

    def judge(self, forward: ForwardContext) -> LossOutput:
        masked_indices, logits = forward.features[MLM_LOGITS]
        targets, original_ids = forward.targets(self.name), forward.batch.original_ids
        draws = targets.extra["draw"]
        draws = draws.new_zeros(len(original_ids)).index_put((targets.token_index,), draws)
        cumulative = logits.float().softmax(1).cumsum(1)
        sampled_ids = (cumulative < draws[masked_indices, None] * cumulative[:, -1:]).sum(1)
        input_ids = original_ids.index_put((masked_indices,), sampled_ids)
        is_replaced = input_ids[targets.token_index] != targets.label
        hidden_states = forward.run_encoder(input_ids, targets.token_index)
        return forward.classify(forward.head("discriminator", hidden_states), is_replaced.long())

    def build_metric(self) -> Metric:
        return DetectionMetric()
