"""The reference path: PyTorch operators on bins of packed rows, on any device and dtype."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from dapt.artifacts.encoder_config import EncoderConfig
from dapt.models.attention import build_relative_table, compute_eager_attention
from dapt.models.dropout import apply_dropout
from dapt.models.unpadding import Unpadding


class ReferenceKernels:
    def __init__(
        self,
        config: EncoderConfig,
        row_ids: Tensor,
        dtype: torch.dtype,
        unpadding: Unpadding | None = None,
    ) -> None:
        """`row_ids` is (bins, width). With `unpadding`, the layers' inputs omit the padding."""
        self.head_count = config.num_attention_heads
        self.unpadding = unpadding
        cross_row_mask = row_ids[:, None, :, None] != row_ids[:, None, None, :]
        bias = row_ids.new_zeros(cross_row_mask.shape, dtype=dtype)
        self.bias = bias.masked_fill_(cross_row_mask, -torch.inf)
        self.relative_position_table = None
        if config.has_relative_positions:
            self.relative_position_table = build_relative_table(
                config.max_relative_position, config.head_size, row_ids.device
            )

    def compute_attention(self, qkv: Tensor, dropout_rate: float) -> Tensor:
        if self.unpadding is None:
            return self._attend_in_bins(qkv, dropout_rate)
        context = self._attend_in_bins(self.unpadding.restore_padding(qkv), dropout_rate)
        return self.unpadding.remove_padding(context)

    def project_and_normalize(
        self,
        inputs: Tensor,
        residual: Tensor,
        linear: nn.Linear,
        norm: nn.LayerNorm,
        dropout_rate: float,
    ) -> Tensor:
        update = apply_dropout(linear(inputs), dropout_rate)
        is_reusable = not torch.is_grad_enabled() and update.dtype == residual.dtype
        return norm(update.add_(residual) if is_reusable else residual + update)

    def _attend_in_bins(self, qkv: Tensor, dropout_rate: float) -> Tensor:
        bias, table = self.bias, self.relative_position_table
        bin_count, _, width, _ = bias.shape
        parts = qkv.view(bin_count, width, 3, self.head_count, -1).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        # PyTorch's fused attention has no relative positions, and on a CPU no dropout.
        if table is None and (not dropout_rate or qkv.device.type != "cpu"):
            context = functional.scaled_dot_product_attention(query, key, value, bias, dropout_rate)
        else:
            context = compute_eager_attention(
                query, key, value, bias, partial(apply_dropout, rate=dropout_rate), table
            )
        return context.transpose(1, 2).reshape(qkv.shape[0], -1)
