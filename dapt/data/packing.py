"""Sequence packing: some rows of a batch and their targets, as the arrays of a micro-batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from math import ceil
from typing import Any

import numpy as np

from dapt.data.batch import Batch, Targets
from dapt.data.placement import ArrangeRows, arrange_in_tight_bins
from dapt.data.rows import Rows
from data_tools.common.ragged import Array, expand_ranges, get_segment_ids, get_start_offsets


@dataclass
class PackedTargets[T]:
    """The targets of one objective in one micro-batch.

    Attributes:
        index: (targets,) Each target's index in the `Targets` of the complete batch.
        token_index: (targets,) The index of its first token in the micro-batch.
        label: (targets, ...) int64 or float32. Empty at inference.
        length: (targets,) Its token count.
        extra: As in `Targets`.
        state_indices: (target tokens,) For each token of each target, its index in
            `PackedBatch.output_indices`.
        target_ids: (target tokens,) For each token of each target, the target.
        total_count: The target count of the complete batch.
    """

    index: T
    token_index: T
    label: T
    length: T
    extra: dict[str, T]
    state_indices: T
    target_ids: T
    total_count: int


@dataclass
class PackedBatch[T]:
    """One micro-batch as a flat token stream with padding. `T` is a NumPy array or a tensor.

    Attributes:
        input_ids, token_type_ids, position_ids: (tokens,) The encoder's inputs.
        original_ids: (tokens,) `input_ids` before corruption.
        row_ids: (bins, width), with bins × width = tokens. Rows count from 1, and padding is 0.
            A token attends to its own row. Only attention depends on this shape.
        row_offsets: (rows,) The index of each row's first token.
        output_indices: The tokens whose final hidden states some objective reads.
        targets: By objective name.
        max_row_length: The token count of the longest row.
    """

    input_ids: T
    original_ids: T
    token_type_ids: T
    position_ids: T
    row_ids: T
    row_offsets: T
    output_indices: T
    targets: dict[str, PackedTargets[T]]
    max_row_length: int

    def count_tokens(self: "PackedBatch[Array]") -> int:
        """Return the token count without padding."""
        return int(np.count_nonzero(self.row_ids))


@dataclass
class PreparedBatch:
    """A corrupted batch with its targets, by objective name.

    The objectives in `separate_passes` run the encoder themselves, so the shared pass computes no
    hidden states for their targets.
    """

    batch: Batch
    targets: dict[str, Targets]
    separate_passes: frozenset[str] = frozenset()

    def pack_micro_batches(
        self,
        count: int,
        rank: int = 0,
        world_size: int = 1,
        arrange_rows: ArrangeRows = arrange_in_tight_bins,
    ) -> list[PackedBatch[Array]]:
        """Return the `count` micro-batches of process `rank`."""
        shards = shard_rows(self.batch, count * world_size)[rank::world_size]
        return [self.pack_rows(row_indices, arrange_rows) for row_indices in shards]

    def pack_rows(
        self, row_indices: Array, arrange_rows: ArrangeRows = arrange_in_tight_bins
    ) -> PackedBatch[Array]:
        """Return one micro-batch of the rows at `row_indices`, and the targets in them."""
        batch, lengths = self.batch, self.batch.row_length[row_indices]
        bin_count, width, row_offsets = arrange_rows(lengths)
        sources = expand_ranges(batch.row_start[row_indices], lengths)
        destinations = expand_ranges(row_offsets, lengths)
        packed_indices = np.full(len(batch), -1)
        packed_indices[sources] = destinations

        def scatter_values(values: Array, padding: int = 0) -> Array:
            stream = np.full(bin_count * width, padding)
            stream[destinations] = values
            return stream

        targets = {
            name: _pack_targets(targets, packed_indices, name not in self.separate_passes)
            for name, targets in self.targets.items()
        }
        is_output = np.zeros(bin_count * width, bool)
        is_output[np.concatenate([packed.state_indices for packed in targets.values()])] = True
        output_ranks = get_start_offsets(is_output)
        for packed in targets.values():
            packed.state_indices = output_ranks[packed.state_indices]
        return PackedBatch(
            scatter_values(batch.ids[sources], batch.vocabulary.pad_id),
            scatter_values(batch.original[sources], batch.vocabulary.pad_id),
            scatter_values(batch.type_ids[sources]),
            scatter_values(batch.positions[sources]),
            scatter_values(get_segment_ids(lengths) + 1).reshape(bin_count, width),
            row_offsets,
            np.flatnonzero(is_output),
            targets,
            int(lengths.max(initial=1)),
        )


def chunk_rows(rows: Rows, row_lengths: Array, token_count: int) -> Iterator[Rows]:
    """Yield consecutive parts of `rows` that have about `token_count` tokens each."""
    chunk_ids = get_start_offsets(row_lengths) // token_count
    chunks = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(chunk_ids)) + 1)
    return map(rows.select_rows, chunks if len(rows) else ())


def shard_rows(batch: Batch, shard_count: int) -> list[Array]:
    """Return `shard_count` arrays of row indices, balanced by token count and by row length."""
    by_length = np.argsort(-batch.row_length, kind="stable")
    phase = np.arange(len(by_length)) % (2 * shard_count)
    shard_ids = np.minimum(phase, 2 * shard_count - 1 - phase)
    return [by_length[shard_ids == shard] for shard in range(shard_count)]


def group_by_length(batch: Batch, token_count: int) -> list[Array]:
    """Return arrays of row indices, each with rows of similar length and about `token_count`."""
    by_length = np.argsort(-batch.row_length, kind="stable")
    group_count = ceil(len(batch) / token_count)
    group_ids = get_start_offsets(batch.row_length[by_length]) * group_count // len(batch)
    return np.split(by_length, np.flatnonzero(np.diff(group_ids)) + 1)


def map_arrays(value: Any, function: Callable[[Array], Any]) -> Any:
    """Return a copy of a `PackedBatch` with `function` applied to every array in it."""
    if isinstance(value, dict):
        return {key: map_arrays(item, function) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name) for field in fields(value)}
        return replace(value, **map_arrays(items, function))
    return value if isinstance(value, int) else function(value)


def _pack_targets(
    targets: Targets, packed_indices: Array, reads_states: bool
) -> PackedTargets[Array]:
    index = np.flatnonzero(packed_indices[targets.start] >= 0)
    token_index = packed_indices[targets.start[index]]
    length = np.ones_like(token_index) if targets.length is None else targets.length[index]
    label = index[:0] if targets.label is None else targets.label[index]
    label = label.astype(np.float32 if label.dtype.kind == "f" else np.int64)
    extra = {name: values[index] for name, values in targets.extra.items()}
    state_counts = length * reads_states
    states = expand_ranges(token_index, state_counts), get_segment_ids(state_counts)
    return PackedTargets(index, token_index, label, length, extra, *states, len(targets.start))
