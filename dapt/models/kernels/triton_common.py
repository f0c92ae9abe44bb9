"""Device functions that the Triton kernels share: tile access and dropout masks."""

import triton
import triton.language as tl


@triton.jit
def load_tile(pointer, tokens, stride, token_count, WIDTH: tl.constexpr):
    """Load `WIDTH` columns for each of `tokens`, and zeros from `token_count` on."""
    offsets = tokens.to(tl.int64)[:, None] * stride + tl.arange(0, WIDTH)[None, :]
    return tl.load(pointer + offsets, tokens[:, None] < token_count, 0.0)


@triton.jit
def store_tile(pointer, tokens, stride, token_count, tile):
    offsets = tokens.to(tl.int64)[:, None] * stride + tl.arange(0, tile.shape[1])[None, :]
    tl.store(pointer + offsets, tile.to(pointer.dtype.element_ty), tokens[:, None] < token_count)


@triton.jit
def _mix_bits(bits):
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    return bits ^ (bits >> 16)


@triton.jit
def compute_dropout_scale(seed, rows, columns, RATE: tl.constexpr):
    """Return 0 or 1 / (1 - RATE) for the broadcast of `rows` and `columns`.

    The mask is a hash of its arguments, so the backward pass recomputes it.
    """
    row_state = _mix_bits(seed.to(tl.uint32) + rows.to(tl.uint32))
    bits = _mix_bits(row_state + columns.to(tl.uint32) * 0x61C88647)
    return tl.where((bits >> 8) >= int(RATE * (1 << 24)), 1 / (1 - RATE), 0.0)
