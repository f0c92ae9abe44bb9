"""The tasks and rows of each step, as a pure function of the seed and the step."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from data_tools.common.ragged import Array, get_segment_offsets, get_start_offsets


def create_rng(*keys: int | str) -> np.random.Generator:
    """Return a generator seeded by `keys` alone. Stored runs depend on every string key."""
    entropy = [zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys]
    return np.random.default_rng([len(keys), *entropy])


class Weighting(NamedTuple):
    """(rows,) arrays: a row's mean count in an epoch, and the row whose random phase it shares."""

    weights: Array
    units: Array


class RowSampler:
    """A task's rows as an infinite token stream, reshuffled in each epoch."""

    def __init__(
        self,
        row_lengths: Array,
        seed: int,
        task: str,
        clusters: Array | None = None,
        weighting: Weighting | None = None,
    ) -> None:
        """With (rows,) `clusters`, the stream has each cluster's rows in groups of two or three."""
        self._row_lengths, self._clusters = row_lengths.astype(np.int32), clusters
        self._seed_keys, self._weighting = (seed, task, "order"), weighting
        self._cached_epoch: tuple[int, Array, Array] | None = None
        token_count = row_lengths @ weighting.weights if weighting else row_lengths.sum()
        self.tokens_per_epoch = ceil(token_count)

    def sample_rows(self, token_range: range) -> Array:
        """Return the indices of the rows whose group starts within `token_range` of the stream."""
        epoch_size, row_indices = self.tokens_per_epoch, []
        for epoch in range(token_range.start // epoch_size, token_range[-1] // epoch_size + 1):
            order, offsets = self._shuffle_epoch(epoch)
            bounds = np.array([token_range.start, token_range.stop]) - epoch * epoch_size
            row_indices.append(order[slice(*np.searchsorted(offsets, bounds))])
        return np.concatenate(row_indices)

    def _shuffle_epoch(self, epoch: int) -> tuple[Array, Array]:
        if self._cached_epoch is None or self._cached_epoch[0] != epoch:
            rng = create_rng(*self._seed_keys, epoch)
            order = rng.permutation(self._select_rows(epoch))
            group_starts: Array | slice = slice(None)
            if self._clusters is not None and len(order):
                order, group_starts = _group_by_cluster(order, self._clusters, rng)
            lengths = self._row_lengths[order]
            offsets = get_start_offsets(lengths)[group_starts]
            if self._weighting:  # The selected rows have only about `tokens_per_epoch` tokens.
                offsets = (offsets * (self.tokens_per_epoch / max(lengths.sum(), 1))).astype(int)
            self._cached_epoch = epoch, order, offsets
        return self._cached_epoch[1:]

    def _select_rows(self, epoch: int) -> Array:
        """A fractional weight spaces a row's epochs evenly, so that every row occurs."""
        indices = np.arange(len(self._row_lengths))
        if not self._weighting:
            return indices
        weights, units = self._weighting
        phases = create_rng(*self._seed_keys, "phases", 0).random(len(indices))[units]
        before, after = (np.floor(count * weights + phases) for count in (epoch, epoch + 1))
        return indices.repeat((after - before).astype(int))


def _group_by_cluster(
    order: Array, clusters: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return `order` in shuffled groups, and for each row the index at which its group starts."""
    order = order[np.argsort(clusters[order], kind="stable")]
    sizes = np.unique(clusters[order], return_counts=True)[1]
    offsets = get_segment_offsets(sizes)
    is_odd_remainder = (offsets == sizes.repeat(sizes) - 1) & (offsets > 0)
    groups = np.cumsum((offsets % 2 == 0) & ~is_odd_remainder) - 1
    groups = rng.permutation(groups[-1] + 1)[groups]
    by_group = np.argsort(groups, kind="stable")
    return order[by_group], np.searchsorted(groups[by_group], groups[by_group])


@dataclass(frozen=True)
class Schedule:
    """A round-robin multi-task schedule.

    Attributes:
        task_groups: One group for each step of a cycle. Its tasks share the step's tokens equally.
        batch_tokens: Tokens per optimizer step, over all processes.
        shuffle_seed: If set, each cycle visits the groups in a random order.
    """

    task_groups: Sequence[Sequence[str]]
    batch_tokens: int
    shuffle_seed: int | None = None

    def get_token_ranges(self, step: int) -> dict[str, range]:
        """Return the range of each task's token stream that `step`, counted from 1, trains on."""
        cycle, offset = divmod(step - 1, len(self.task_groups))
        groups = list(self.task_groups)
        if self.shuffle_seed is not None:
            order = create_rng(self.shuffle_seed, "schedule", cycle).permutation(len(groups))
            groups = [groups[index] for index in order]
        per_cycle, consumed = self._count_tokens(groups), self._count_tokens(groups[:offset])
        return {
            task: range(start := cycle * per_cycle[task] + consumed[task], start + token_count)
            for task, token_count in self._count_tokens([groups[offset]]).items()
        }

    def count_steps(self, epochs: float, tokens_per_epoch: Mapping[str, int]) -> int:
        """Return the steps, in complete cycles, after which every task has had `epochs` epochs."""
        per_cycle = self._count_tokens(self.task_groups)
        cycles = max(ceil(epochs * tokens_per_epoch[task] / per_cycle[task]) for task in per_cycle)
        return cycles * len(self.task_groups)

    def _count_tokens(self, groups: Sequence[Sequence[str]]) -> Counter[str]:
        token_counts: Counter[str] = Counter()
        for group in groups:
            token_counts.update(dict.fromkeys(group, self.batch_tokens // len(group)))
        return token_counts
