"""Attention, plain and with NEZHA's relative positions.

A saved NEZHA model has a copy of this file, so it imports nothing but torch.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def compute_sinusoids(positions: Tensor, head_size: int) -> Tensor:
    """Return (positions, head size) in fp32, with sines and cosines interleaved."""
    exponents = torch.arange(0, head_size, 2, device=positions.device) / head_size
    angles = positions[:, None] / 10000**exponents
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def build_relative_table(max_distance: int, head_size: int, device: torch.device) -> Tensor:
    """Return NEZHA's fixed table: one row for each distance in ±`max_distance`."""
    return compute_sinusoids(torch.arange(2 * max_distance + 1, device=device), head_size)


def compute_eager_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    apply_dropout: Callable[[Tensor], Tensor],
    relative_position_table: Tensor | None = None,
) -> Tensor:
    """Inputs and result are (bins, heads, width, head size). `bias` is added to the scores."""
    table = relative_position_table
    query = query * query.shape[-1] ** -0.5
    scores = query @ key.mT
    if table is not None:
        # Project on the table and gather, which needs no width × width × head size tensor.
        table, max_distance = table.to(query.dtype), table.shape[0] // 2
        indices = torch.arange(query.shape[-2], device=query.device)
        distances = (indices - indices[:, None]).clamp(-max_distance, max_distance)
        buckets = (distances + max_distance).expand_as(scores)
        # Hundreds of keys share a clipped bucket, and CUDA sums them in the tensor's own dtype:
        # here in the backward pass, and below in the forward pass.
        sum_dtype = torch.promote_types(query.dtype, torch.float32)
        scores += (query @ table.T).to(sum_dtype).gather(-1, buckets).to(scores.dtype)
    if bias is not None:
        scores += bias
    weights = apply_dropout(scores.softmax(-1))
    context = weights @ value
    if table is None:
        return context
    bucket_sums = weights.new_zeros(*weights.shape[:-1], table.shape[0], dtype=sum_dtype)
    bucket_sums.scatter_add_(-1, buckets, weights.to(sum_dtype))
    return context + bucket_sums.to(table.dtype) @ table
