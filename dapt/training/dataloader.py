"""The host's part of a step: this process's micro-batches, prefetched on a GPU."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import torch

from dapt.data.packing import PackedBatch, PreparedBatch, map_arrays
from dapt.data.placement import (
    ArrangeRows,
    arrange_in_static_bins,
    arrange_in_stream,
    arrange_in_tight_bins,
)
from dapt.training.distributed import DistributedContext
from dapt.training.memory import choose_micro_batch_tokens
from dapt.training.run_config import RunConfig
from data_tools.common.ragged import Array


class MicroBatch(NamedTuple):
    """The input of one forward pass.

    Attributes:
        packed: NumPy arrays, or for a GPU pinned tensors, whose copies do not block the host.
        loss_scales: By objective: its weight divided by its target count in the complete step.
    """

    task: str
    packed: PackedBatch[Any]
    loss_scales: dict[str, float]


class StepBatch(NamedTuple):
    """This process's micro-batches. `token_count` is over all processes, without padding."""

    step: int
    micro_batches: list[MicroBatch]
    token_count: int

    @property
    def padded_token_count(self) -> int:
        """On this process."""
        return sum(len(micro_batch.packed.input_ids) for micro_batch in self.micro_batches)


class DataLoader:
    """Stateless: a batch depends on the step alone, so resuming needs only the step."""

    def __init__(self, config: RunConfig, context: DistributedContext, uses_triton: bool) -> None:
        """Every process must construct one, since they agree on `micro_batch_tokens`."""
        self.config, self.context = config, context
        self.micro_batch_tokens = choose_micro_batch_tokens(config, context, uses_triton)
        self._arrange_rows = arrange_in_stream if uses_triton else arrange_in_tight_bins
        self._uses_static_bins = config.recipe.train.compile == "static" and not uses_triton

    def prefetch_steps(self, first_step: int) -> Generator[StepBatch]:
        """Yield the batches from `first_step` to the last. On a GPU, a thread loads one ahead."""
        steps = range(first_step, self.config.steps + 1)
        if self.context.device.type != "cuda":  # On a CPU, a thread would compete with training.
            yield from map(self.load_step, steps)
            return
        device_index = torch.cuda.current_device()
        with ThreadPoolExecutor(1, "dapt", torch.cuda.set_device, (device_index,)) as executor:
            futures = (executor.submit(self.load_step, step) for step in steps)
            future = next(futures, None)
            while future:
                batch, future = future.result(), next(futures, None)
                yield batch

    def load_step(self, step: int) -> StepBatch:
        """Return the batch of `step`, counted from 1."""
        micro_batches, token_count = [], 0
        for name, token_range in self.config.schedule.get_token_ranges(step).items():
            task = self.config.tasks[name]
            # Every process builds the complete batch, so its counts need no communication.
            prepared = task.sample_batch(step, token_range)
            loss_scales = {
                objective.name: objective.weight
                / max(len(prepared.targets[objective.name].start), 1)
                for objective in task.processor.objectives
            }
            for packed in self.shard_batch(prepared, len(token_range), self._uses_static_bins):
                if self.context.device.type == "cuda":
                    packed = map_arrays(packed, lambda array: torch.from_numpy(array).pin_memory())
                micro_batches.append(MicroBatch(name, packed, loss_scales))
            token_count += len(prepared.batch)
        return StepBatch(step, micro_batches, token_count)

    def shard_batch(
        self, prepared: PreparedBatch, token_count: int, static: bool = False
    ) -> list[PackedBatch[Array]]:
        """Return this process's micro-batches. `token_count` determines how many there are."""
        rank, world_size = self.context.rank, self.context.world_size
        count = ceil(token_count / (world_size * self.micro_batch_tokens))
        arrange_rows: ArrangeRows = self._arrange_rows
        if static:
            size, max_length = token_count // (world_size * count), self.config.max_length
            arrange_rows = partial(arrange_in_static_bins, token_count=size, max_length=max_length)
        return prepared.pack_micro_batches(count, rank, world_size, arrange_rows)
