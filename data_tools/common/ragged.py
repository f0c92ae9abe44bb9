"""Index arithmetic for ragged arrays: variable-length segments concatenated in one array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def get_start_offsets(lengths: Array) -> Array:
    """Return the start offset of each segment: [2, 3, 1] → [0, 2, 5]."""
    return np.cumsum(lengths, dtype=np.int64) - lengths


def get_segment_ids(lengths: Array) -> Array:
    """Return the segment index of each element: [2, 3, 1] → [0, 0, 1, 1, 1, 2]."""
    return np.repeat(np.arange(len(lengths)), lengths)


def expand_ranges(starts: Array, lengths: Array) -> Array:
    """Return the concatenated ranges: [10, 20], [2, 3] → [10, 11, 20, 21, 22]."""
    return np.arange(lengths.sum()) + np.repeat(starts - get_start_offsets(lengths), lengths)


def get_segment_offsets(lengths: Array) -> Array:
    """Return each element's offset within its segment: [2, 3, 1] → [0, 1, 0, 1, 2, 0]."""
    return expand_ranges(np.zeros(len(lengths), np.int64), lengths)


def sum_segments(values: Array, lengths: Array) -> Array:
    """Return the sum of each segment: [1, 2, 3, 4], [1, 0, 3] → [1, 0, 9]."""
    totals = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
    return np.diff(totals[np.cumsum(lengths)], prepend=0)


def is_member(values: Array, candidates: Array) -> Array:
    """Return a mask of the `values` that are in `candidates`.

    `np.isin` would sort both arrays together, and one of them can have millions of elements.
    """
    if len(candidates) > len(values):
        candidates = candidates[is_member(candidates, values)]
    if not len(candidates := np.unique(candidates)):
        return np.zeros(len(values), bool)
    return candidates[candidates.searchsorted(values).clip(max=len(candidates) - 1)] == values
