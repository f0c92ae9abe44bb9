"""Sliding windows, which give every token of a text of any length an output with context."""

import numpy as np

from dapt.data.rows import Rows
from data_tools.common.ragged import (
    Array,
    expand_ranges,
    get_segment_ids,
    get_segment_offsets,
    get_start_offsets,
)

MARGIN_FRACTION = 0.2  # Of a window, at each side. It is only context, unless the text ends there.


def build_windows(text_starts: Array, text_lengths: Array, width: int) -> tuple[Rows, Array]:
    """Split consecutive ranges of corpus tokens into overlapping rows of at most `width`.

    Returns:
        The rows, and for each corpus token the index of its output among the rows' text tokens.
    """
    margin = int(MARGIN_FRACTION * width)
    strides = np.where(text_lengths <= width, width, width - 2 * margin)
    window_counts = -(-text_lengths // strides)
    segments = get_segment_ids(window_counts)
    strides, text_lengths = strides[segments], text_lengths[segments]
    output_starts = get_segment_offsets(window_counts) * strides
    lengths = np.minimum(text_lengths, width)
    starts = (output_starts - margin).clip(0, text_lengths - lengths)
    output_indices = expand_ranges(
        get_start_offsets(lengths) + output_starts - starts,
        np.minimum(strides, text_lengths - output_starts),
    )
    rows = Rows.from_single_pieces(text_starts[segments] + starts, lengths, segments)
    return rows, output_indices
