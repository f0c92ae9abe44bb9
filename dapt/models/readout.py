"""From hidden states to a task's outputs, for training, the torch backend and ONNX export."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dapt.artifacts.predictor_spec import Readout
from dapt.data.templates import PromptTemplate
from dapt.models.forward_context import ForwardContext

if TYPE_CHECKING:
    from torch import Tensor

    from dapt.models.crf import Emissions
    from dapt.models.model import Model


def apply_heads(model: Model, readout: Readout, hidden_states: Tensor) -> Tensor:
    """Return logits or embeddings from (..., hidden size) states, pooled if the readout pools."""
    if readout.head is None:
        hidden_states = hidden_states.float()
        return hidden_states / hidden_states.norm(dim=-1, keepdim=True).clamp(min=1e-12)
    if readout.kind == "cls":
        hidden_states = model.heads["pooler"](hidden_states)
    logits = model.heads[readout.head](hidden_states)
    is_rescaled = (readout.scale, readout.shift) != (1, 0)
    return logits.float() * readout.scale + readout.shift if is_rescaled else logits


def compute_logits(
    forward: ForwardContext, name: str, readout: Readout, template: PromptTemplate | None = None
) -> Tensor:
    """Return (targets, labels) logits at the targets `name`, for any readout but `crf`."""
    if template:
        states, token_ids = forward.states(name), template.flat_verbalizer_ids
        return template.sum_word_logits(forward.model.compute_vocabulary_logits(states, token_ids))
    is_pooled = readout.kind in ("mean", "reply_mean")
    hidden_states = forward.pooled(name) if is_pooled else forward.states(name)
    return apply_heads(forward.model, readout, hidden_states)


def compute_emissions(forward: ForwardContext, name: str, readout: Readout) -> Emissions:
    """Return the scores of a `crf` readout. The targets `name` must be all text tokens."""
    assert readout.head, "a crf readout needs a head"
    batch = forward.batch
    offsets = batch.position_ids[forward.targets(name).token_index] - 1  # After [CLS].
    max_shape = max(len(batch.row_offsets), 1), batch.max_row_length
    return forward.model.heads[readout.head](forward.states(name), offsets, max_shape)
