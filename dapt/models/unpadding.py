"""Unpadding: where bins are sparsely filled, only attention runs on their padding."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

MAX_FILL = 0.96  # Above it, gathering the tokens costs about as much as it saves.
COUNT_STEP = 16  # The CPU's bf16 kernels are compiled for each shape.


class Unpadding(NamedTuple):
    """The mapping between the tokens of the flattened bins and the unpadded tokens.

    Attributes:
        padded_indices: The tokens that are kept: the real ones, and then at least one of padding.
        unpadded_indices: Each token's index among those. Dropped padding maps to kept padding.
    """

    padded_indices: Tensor
    unpadded_indices: Tensor

    @classmethod
    def from_row_ids(cls, row_ids: Tensor) -> Self | None:
        """Return None above `MAX_FILL`. It reads `row_ids` on the host, so it is for a CPU only."""
        is_padding = row_ids.flatten() == 0
        count = (int((~is_padding).sum()) // COUNT_STEP + 1) * COUNT_STEP
        if count > MAX_FILL * row_ids.numel():
            return None
        order = is_padding.argsort(stable=True)
        return cls(order[:count], order.argsort().clamp(max=count - 1))

    def remove_padding(self, states: Tensor) -> Tensor:
        """Map (bins × width, size) to (unpadded tokens, size)."""
        return _Gather.apply(states, self.padded_indices, self.unpadded_indices)

    def restore_padding(self, states: Tensor) -> Tensor:
        """Map (unpadded tokens, size) to (bins × width, size)."""
        return _Gather.apply(states, self.unpadded_indices, self.padded_indices)


class _Gather(torch.autograd.Function):
    """The gradient of padding is zero, so the backward pass is a gather too, not a scatter-add."""

    @staticmethod
    def forward(context: Any, states: Tensor, indices: Tensor, inverse_indices: Tensor) -> Tensor:
        context.inverse_indices = inverse_indices
        return states.index_select(0, indices)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, context.inverse_indices), None, None
