"""The operations of an encoder layer that have a reference and a Triton implementation."""

from typing import Protocol

from torch import Tensor, nn


class Kernels(Protocol):
    """Built once for each encoder pass from the batch's row ids, and shared by all layers."""

    def compute_attention(self, qkv: Tensor, dropout_rate: float) -> Tensor:
        """Attend within each row, from (tokens, 3 × hidden size) to (tokens, hidden size)."""

    def project_and_normalize(
        self,
        inputs: Tensor,
        residual: Tensor,
        linear: nn.Linear,
        norm: nn.LayerNorm,
        dropout_rate: float,
    ) -> Tensor:
        """Return `norm(residual + dropout(linear(inputs)))`."""
