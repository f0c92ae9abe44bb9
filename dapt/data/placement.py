"""The offsets of a micro-batch's rows: in fixed-width bins, or in one flat token stream."""

from bisect import bisect_left, insort
from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import numpy as np

from data_tools.common.ragged import Array, get_start_offsets

WIDTH_STEP = 8
MIN_WIDTH = 32
TARGET_FILL = 0.96
SPARE_BIN_FRACTION = 1 / 32
MIN_CAPACITY_STEP = 128


class Placement(NamedTuple):
    """The shape of a micro-batch, and the offset of each row in the flattened bins."""

    bin_count: int
    width: int
    row_offsets: Array


ArrangeRows = Callable[[Array], Placement]
"""A function from the (rows,) token counts to their `Placement`."""


def arrange_in_stream(lengths: Array) -> Placement:
    """Concatenate the rows in one bin. Its width is rounded up, since each is a CUDA graph."""
    token_count = max(int(lengths.sum()), 1)
    step = max(MIN_CAPACITY_STEP, (1 << token_count.bit_length()) // 128)
    return Placement(1, ceil(token_count / step) * step, get_start_offsets(lengths))


def arrange_in_tight_bins(lengths: Array) -> Placement:
    """Use the narrowest width that packs well, since the cost of attention grows with it."""
    min_width = max(_round_up_width(int(lengths.max(initial=1))), MIN_WIDTH * (len(lengths) > 1))
    step = max(WIDTH_STEP, min_width // 64 * WIDTH_STEP)
    candidates = []
    for width in range(min_width, min_width + 5 * step, step):
        candidates.append(placement := _pack_best_fit(lengths, width))
        if lengths.sum() >= TARGET_FILL * placement.bin_count * width:
            break
    return min(candidates, key=lambda placement: placement.bin_count * placement.width)


def arrange_in_padded_rows(lengths: Array) -> Placement:
    """Give each row a bin of the longest row's width."""
    width = int(lengths.max(initial=1))
    return Placement(max(len(lengths), 1), width, np.arange(len(lengths)) * width)


def arrange_in_smallest_shape(lengths: Array) -> Placement:
    """For inference, where a batch can have rows of nearly one length."""
    padded = arrange_in_padded_rows(lengths)
    if lengths.sum() >= TARGET_FILL * padded.bin_count * padded.width:
        return padded
    return min(padded, arrange_in_tight_bins(lengths), key=lambda p: p.bin_count * p.width)


def arrange_in_static_bins(lengths: Array, token_count: int, max_length: int) -> Placement:
    """Use one shape for about `token_count` tokens, and a few larger ones for poor packings."""
    placement = _pack_best_fit(lengths, _round_up_width(max_length))
    # A step's last row may exceed `token_count`.
    full_count = ceil((token_count + max_length) / placement.width)
    step = ceil(SPARE_BIN_FRACTION * full_count)
    spare_count = step * max(ceil((placement.bin_count - full_count) / step), 1)
    return placement._replace(bin_count=full_count + spare_count)


def _round_up_width(length: int) -> int:
    return ceil(length / WIDTH_STEP) * WIDTH_STEP


def _pack_best_fit(lengths: Array, width: int) -> Placement:
    """Best-fit decreasing bin packing. The result has at least one bin."""
    row_offsets = np.empty(len(lengths), np.int64)
    gaps, bin_count = [(width, 0)], 1
    order = np.argsort(-lengths, kind="stable")
    for row, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        index = bisect_left(gaps, (length, 0))
        if index == len(gaps):
            gaps.append((width, bin_count * width))
            bin_count += 1
        capacity, offset = gaps.pop(index)
        row_offsets[row] = offset
        if capacity > length:
            insort(gaps, (capacity - length, offset + length))
    return Placement(bin_count, width, row_offsets)
