"""Bias, dropout, residual addition and LayerNorm in one kernel, as a differentiable operator.

Activations are read and written once in their own dtype, and all arithmetic is in fp32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dapt.models.kernels.triton_common import compute_dropout_scale

ELEMENTS_PER_TILE = 4096
WARP_COUNT = 4
# Each backward program sums parameter gradients over its tiles; torch sums over the programs.
MAX_BACKWARD_PROGRAMS = 512


@triton.jit
def _locate_tile(
    first_token, token_count, WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr
):
    tokens, columns = first_token + tl.arange(0, TOKENS)[:, None], tl.arange(0, COLUMNS)[None, :]
    mask = (tokens < token_count) & (columns < WIDTH)
    return tokens, columns, tokens.to(tl.int64) * WIDTH + columns, mask


@triton.jit
def _standardize_tile(tile, mask, WIDTH: tl.constexpr, EPSILON: tl.constexpr):
    """Return the tile with zero mean and unit variance, and the factor that was applied."""
    centered = tl.where(mask, tile - tl.sum(tile, 1, keep_dims=True) / WIDTH, 0.0)
    factor = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) / WIDTH + EPSILON)
    return centered * factor, factor


@triton.jit(do_not_specialize=["token_count"])
def compute_output(
    UPDATE, RESIDUAL, UPDATE_BIAS, WEIGHT, BIAS, SEED, OUT, SUMMED, token_count,
    WIDTH: tl.constexpr, RATE: tl.constexpr, EPSILON: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    first_token = tl.program_id(0) * TOKENS
    tokens, columns, offsets, mask = _locate_tile(first_token, token_count, WIDTH, TOKENS, COLUMNS)
    update = tl.load(UPDATE + offsets, mask, 0.0).to(tl.float32)
    update += tl.load(UPDATE_BIAS + columns, columns < WIDTH, 0.0)
    if RATE > 0:
        update *= compute_dropout_scale(tl.load(SEED), tokens, columns, RATE)
    summed = update + tl.load(RESIDUAL + offsets, mask, 0.0)
    standardized, _ = _standardize_tile(summed, mask, WIDTH, EPSILON)
    out = standardized * tl.load(WEIGHT + columns, columns < WIDTH, 0.0)
    tl.store(OUT + offsets, out + tl.load(BIAS + columns, columns < WIDTH, 0.0), mask)
    tl.store(SUMMED + offsets, summed, mask)


@triton.jit(do_not_specialize=["token_count"])
def compute_gradients(
    SUMMED, WEIGHT, SEED, D_OUT, D_UPDATE, D_RESIDUAL, D_PARAMETERS, token_count,
    WIDTH: tl.constexpr, RATE: tl.constexpr, EPSILON: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`D_PARAMETERS` is (programs, 3, WIDTH), for the update's bias, the weight and the bias."""
    vector = tl.arange(0, COLUMNS)
    weight, seed = tl.load(WEIGHT + vector, vector < WIDTH, 0.0)[None, :], tl.load(SEED)
    d_update_bias = tl.zeros((TOKENS, COLUMNS), tl.float32)
    d_weight, d_bias = tl.zeros_like(d_update_bias), tl.zeros_like(d_update_bias)
    for first in range(tl.program_id(0) * TOKENS, token_count, tl.num_programs(0) * TOKENS):
        tokens, columns, offsets, mask = _locate_tile(first, token_count, WIDTH, TOKENS, COLUMNS)
        summed = tl.load(SUMMED + offsets, mask, 0.0).to(tl.float32)
        d_out = tl.load(D_OUT + offsets, mask, 0.0).to(tl.float32)
        standardized, factor = _standardize_tile(summed, mask, WIDTH, EPSILON)
        d_standardized = d_out * weight
        d_mean = tl.sum(d_standardized, 1, keep_dims=True) / WIDTH
        d_spread = tl.sum(d_standardized * standardized, 1, keep_dims=True) / WIDTH
        d_summed = (d_standardized - d_mean - standardized * d_spread) * factor
        tl.store(D_RESIDUAL + offsets, d_summed, mask)
        if RATE > 0:
            d_summed *= compute_dropout_scale(seed, tokens, columns, RATE)
        tl.store(D_UPDATE + offsets, d_summed, mask)
        d_update_bias += d_summed
        d_weight += d_out * standardized
        d_bias += d_out
    D_PARAMETERS += tl.program_id(0) * 3 * WIDTH
    tl.store(D_PARAMETERS + vector, tl.sum(d_update_bias, 0), vector < WIDTH)
    tl.store(D_PARAMETERS + WIDTH + vector, tl.sum(d_weight, 0), vector < WIDTH)
    tl.store(D_PARAMETERS + 2 * WIDTH + vector, tl.sum(d_bias, 0), vector < WIDTH)


@torch.library.custom_op("dapt::add_and_normalize", mutates_args=())
def add_and_normalize(
    update: Tensor,
    residual: Tensor,
    update_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    seed: Tensor,
    dropout_rate: float,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    """Return `layer_norm(summed)` and `summed = residual + dropout(update + update_bias)`.

    `update` and `residual` are (tokens, width). Only the first result is differentiable.
    """
    output, summed = _allocate_outputs(update)
    inputs = [update.contiguous(), residual.contiguous(), update_bias, weight, bias, seed]
    _launch_kernel(
        compute_output, _count_tiles(update), [*inputs, output, summed], dropout_rate, epsilon
    )
    return output, summed


@torch.library.custom_op("dapt::add_and_normalize_backward", mutates_args=())
def _compute_gradients(
    summed: Tensor,
    weight: Tensor,
    seed: Tensor,
    output_gradient: Tensor,
    dropout_rate: float,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    program_count = min(_count_tiles(summed), MAX_BACKWARD_PROGRAMS)
    input_gradients = _allocate_outputs(summed)
    partial_sums = weight.new_empty(program_count, 3, len(weight), dtype=torch.float32)
    tensors = [summed, weight, seed, output_gradient.contiguous(), *input_gradients, partial_sums]
    _launch_kernel(compute_gradients, program_count, tensors, dropout_rate, epsilon)
    return *input_gradients, partial_sums.sum(0).to(weight.dtype)


def _choose_tile_shape(width: int) -> tuple[int, int]:
    column_count = triton.next_power_of_2(width)
    return max(ELEMENTS_PER_TILE // column_count, 1), column_count


def _count_tiles(states: Tensor) -> int:
    token_count, width = states.shape
    return triton.cdiv(token_count, _choose_tile_shape(width)[0])


def _launch_kernel(
    kernel: Any, program_count: int, tensors: list[Tensor], dropout_rate: float, epsilon: float
) -> None:
    token_count, width = tensors[0].shape
    constants = width, dropout_rate, epsilon, *_choose_tile_shape(width)
    kernel[(program_count,)](*tensors, token_count, *constants, num_warps=WARP_COUNT)


def _allocate_outputs(update: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return update.new_empty(update.shape), update.new_empty(update.shape)


def _allocate_gradients(summed: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *_allocate_outputs(summed), weight.new_empty(3, len(weight))


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, _, weight, _, seed, *ctx.options = inputs
    ctx.save_for_backward(output[1], weight, seed)
    ctx.set_materialize_grads(False)


def _run_backward(ctx: Any, output_gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
    *input_gradients, parameter_gradients = _compute_gradients(
        *ctx.saved_tensors, output_gradient, *ctx.options
    )
    return *input_gradients, *parameter_gradients.unbind(), None, None, None


add_and_normalize.register_fake(_allocate_outputs)
add_and_normalize.register_autograd(_run_backward, setup_context=_save_context)
_compute_gradients.register_fake(_allocate_gradients)
