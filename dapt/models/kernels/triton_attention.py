"""Attention over a flat token stream, for BERT and NEZHA, as a differentiable operator.

The launch grid depends on the token count alone, so one CUDA graph serves every batch of that
count, whatever its row lengths.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from dapt.models.attention import compute_sinusoids
from dapt.models.kernels import triton_attention_kernels as kernels


class Tiling(NamedTuple):
    BLOCK: int
    STEP: int
    num_warps: int
    num_stages: int


# For each kernel: without and with relative positions.
TILINGS = {
    "compute_output": (Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 1)),
    "compute_query_gradient": (Tiling(64, 64, 4, 2), Tiling(64, 16, 4, 1)),
    "compute_key_value_gradient": (Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 1)),
}


def build_attention_layout(
    row_ids: Tensor, max_distance: int, head_size: int, dtype: torch.dtype
) -> list[Tensor]:
    """Return each token's row start and row end, and the three relative position tables.

    `row_ids` is (tokens,), with each row contiguous. Padding has id 0 and attends only to itself.
    `max_distance` is 0 without relative positions, and the tables are then placeholders.
    """
    row_indices = ((row_ids != row_ids.roll(1)) | (row_ids == 0)).cumsum(0)
    row_start = torch.searchsorted(row_indices, row_indices, out_int32=True)
    row_end = torch.searchsorted(row_indices, row_indices, out_int32=True, right=True)
    if not max_distance:
        return [row_start, row_end, *(row_ids.new_empty(1) for _ in range(3))]
    positions = torch.arange(len(row_ids), device=row_ids.device) - row_start
    end_positions = torch.arange(2, device=row_ids.device) * 2 * max_distance
    return [
        row_start,
        row_end,
        compute_sinusoids(positions, head_size).to(dtype),
        compute_sinusoids(max_distance - positions, head_size),
        compute_sinusoids(end_positions, head_size),
    ]


@torch.library.custom_op("dapt::attention", mutates_args=())
def compute_attention(
    qkv: Tensor,
    layout: list[Tensor],
    seed: Tensor,
    head_count: int,
    max_distance: int,
    dropout_rate: float,
) -> tuple[Tensor, Tensor]:
    """Return the (tokens, hidden size) output, and the (heads, tokens) log-sum-exp of the scores.

    `qkv` is (tokens, 3 × hidden size), and `layout` is from `build_attention_layout`.
    """
    output, log_sum_exp = _allocate_outputs(qkv, layout, seed, head_count)
    tensors = [qkv.contiguous(), *layout, seed, output, log_sum_exp]
    _launch_kernel("compute_output", tensors, head_count, max_distance, dropout_rate)
    return output, log_sum_exp


@torch.library.custom_op("dapt::attention_backward", mutates_args=())
def _compute_gradient(
    saved_tensors: list[Tensor],
    output_gradient: Tensor,
    head_count: int,
    max_distance: int,
    dropout_rate: float,
) -> Tensor:
    qkv, *others, log_sum_exp = saved_tensors
    delta, qkv_gradient = torch.empty_like(log_sum_exp), qkv.new_empty(qkv.shape)
    tensors = [qkv.contiguous(), *others, log_sum_exp, output_gradient.contiguous()]
    for name in ("compute_query_gradient", "compute_key_value_gradient"):
        _launch_kernel(
            name, [*tensors, delta, qkv_gradient], head_count, max_distance, dropout_rate
        )
    return qkv_gradient


def _launch_kernel(
    name: str, tensors: list[Tensor], head_count: int, max_distance: int, dropout_rate: float
) -> None:
    token_count, qkv_width = tensors[0].shape
    tiling = TILINGS[name][max_distance > 0]
    constants = head_count, qkv_width // (3 * head_count), max_distance, dropout_rate
    grid = (triton.cdiv(token_count, tiling.BLOCK) * head_count,)
    getattr(kernels, name)[grid](*tensors, token_count, *constants, **tiling._asdict())


def _allocate_outputs(
    qkv: Tensor, _layout: list[Tensor], _seed: Tensor, head_count: int, *_: Any
) -> tuple[Tensor, Tensor]:
    token_count, qkv_width = qkv.shape
    log_sum_exp = qkv.new_empty(head_count, token_count, dtype=torch.float32)
    return qkv.new_empty(token_count, qkv_width // 3), log_sum_exp


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    qkv, layout, seed, *ctx.options = inputs
    ctx.layout_length = len(layout)
    ctx.save_for_backward(qkv, *layout, seed, *output)
    ctx.set_materialize_grads(False)


def _run_backward(ctx: Any, output_gradient: Tensor, _: None) -> tuple[Any, ...]:
    qkv_gradient = _compute_gradient(list(ctx.saved_tensors), output_gradient, *ctx.options)
    return qkv_gradient, [None] * ctx.layout_length, None, None, None, None


compute_attention.register_fake(_allocate_outputs)
compute_attention.register_autograd(_run_backward, setup_context=_save_context)
_compute_gradient.register_fake(lambda saved, *_: saved[0].new_empty(saved[0].shape))
