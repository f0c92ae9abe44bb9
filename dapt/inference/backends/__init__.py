"""Backends compute a model's outputs for packed batches."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from dapt.artifacts.predictor_spec import Readout
from dapt.data.packing import PackedBatch
from dapt.data.placement import ArrangeRows
from data_tools.common.ragged import Array

READOUT = "readout"
"""The key of the targets in a backend's batch."""


class Backend(Protocol):
    """A loaded model. One call takes `batch_tokens` tokens, in the shape of `arrange_rows`."""

    batch_tokens: int

    @property
    def arrange_rows(self) -> ArrangeRows: ...

    def compute_outputs(self, batch: PackedBatch[Array]) -> Array:
        """Return each target's float32 probabilities or embedding, or a CRF's tag index."""


class EnsembleBackend:
    """The mean of several models' probabilities."""

    def __init__(self, members: Sequence[Backend]) -> None:
        self.members = members
        self.batch_tokens = min(member.batch_tokens for member in members)
        self.arrange_rows = members[0].arrange_rows

    def compute_outputs(self, batch: PackedBatch[Array]) -> Array:
        return np.mean([member.compute_outputs(batch) for member in self.members], 0)


def apply_activation(values: Array, readout: Readout) -> Array:
    """Convert (targets, size) float32 logits or pooled hidden states to outputs."""
    if readout.head is None:
        return values / np.linalg.norm(values, axis=1, keepdims=True).clip(min=1e-12)
    if readout.activation == "softmax":
        exponentials = np.exp(values - values.max(1, keepdims=True))
        return exponentials / exponentials.sum(1, keepdims=True)
    return np.exp(-np.logaddexp(0, -values)) if readout.activation == "sigmoid" else values
