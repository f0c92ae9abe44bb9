"""Encoder layers replayed as CUDA graphs, which removes the cost of launching their kernels.

A captured pass is one forward graph, and one backward graph for each group of layers. Autograd
gets a group's gradients as soon as its graph has run, so DDP reduces them during the next group's.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import batched
from math import ceil
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from dapt.models.cuda_capture import isolate_capture, release_cublas_workspaces
from dapt.models.kernels import Kernels

LAYERS_PER_GROUP = 3
MAX_SHAPES_PER_POOL = 32
OUTPUT_COUNT_BUCKETS = 8
Shape = tuple[torch.Size, int, bool]
"""Of a pass: the shape of its row ids, its padded output count, and whether dropout is on."""


class LayerGroup:
    """Consecutive layers, and a replica of them in the compute dtype that all graphs share.

    The graphs differentiate the replica: the parameters' own autograd nodes belong to the default
    stream and carry DDP's hooks, and either would invalidate a capture.
    """

    def __init__(self, layers: Sequence[nn.Module], dtype: torch.dtype) -> None:
        self.parameters = [parameter for layer in layers for parameter in layer.parameters()]
        self.replica = deepcopy(nn.ModuleList(layers)).to(dtype).requires_grad_()
        self._sizes = [parameter.numel() for parameter in self.parameters]
        self._flat_gradient = self.parameters[0].new_empty(sum(self._sizes), dtype=dtype)

    @torch.no_grad()
    def update_replica(self) -> None:
        torch._foreach_copy_(list(self.replica.parameters()), list(self.parameters))

    def run_backward(self, inputs: Tensor, outputs: Tensor, output_gradient: Tensor) -> Tensor:
        """Store the parameters' gradients for `copy_gradients`, and return that of `inputs`."""
        leaves = [inputs, *self.replica.parameters()]
        input_gradient, *gradients = torch.autograd.grad(outputs, leaves, output_gradient)
        torch.cat([gradient.flatten() for gradient in gradients], out=self._flat_gradient)
        return input_gradient

    def copy_gradients(self) -> list[Tensor]:
        """Return copies, since autograd keeps them and the next replay overwrites the buffer."""
        flat_copy = self._flat_gradient.to(self.parameters[0].dtype, copy=True)
        return [
            gradient.view_as(parameter) if parameter.ndim > 1 else gradient
            for gradient, parameter in zip(
                flat_copy.split(self._sizes), self.parameters, strict=True
            )
        ]


@dataclass
class CapturedPass:
    inputs: list[Tensor]
    output: Tensor
    output_gradient: Tensor
    input_gradient: Tensor
    forward_graph: torch.cuda.CUDAGraph
    backward_graphs: list[torch.cuda.CUDAGraph]


@dataclass(eq=False)
class Replay:
    """A replayed forward pass, whose activations occupy its pool until its backward pass ends."""

    captured: CapturedPass
    groups: list[LayerGroup]
    output_count: int
    pending_group_count: int


@dataclass
class GraphPool:
    """Passes that share activation memory, so that only one of them can be in progress."""

    max_token_count: int = 0
    handle: Any = None
    passes: dict[Shape, CapturedPass] = field(default_factory=dict)
    # Weak, so that a pass whose output is dropped without a backward pass frees the pool.
    replays: WeakSet[Replay] = field(default_factory=WeakSet)

    @property
    def is_free(self) -> bool:
        return not any(replay.pending_group_count for replay in self.replays)


class LayerGraphs:
    """Captures each shape on first use. Memory is bounded by `pool_count` sets of activations."""

    def __init__(
        self,
        layers: Sequence[nn.Module],
        build_kernels: Callable[[Tensor, torch.dtype], Kernels],
        dtype: torch.dtype,
        pool_count: int,
    ) -> None:
        """`pool_count` is the number of passes that can await their backward pass at once."""
        self.groups = [LayerGroup(group, dtype) for group in batched(layers, LAYERS_PER_GROUP)]
        self.replica_layers = [layer for group in self.groups for layer in group.replica]
        self.pools = [GraphPool() for _ in range(pool_count)]
        self._build_kernels = build_kernels

    def replay_layers(
        self, states: Tensor, row_ids: Tensor, output_indices: Tensor, training: bool
    ) -> Tensor | None:
        """Return the final states at `output_indices`, or None if a limit leaves no graph."""
        pool = next((pool for pool in self.pools if pool.is_free), None)
        if pool is None:
            return None
        if len(states) > pool.max_token_count:
            # A larger pass cannot reuse the blocks of smaller ones, so start a new pool with it.
            pool.passes.clear()
            pool.max_token_count, pool.handle = len(states), torch.cuda.graph_pool_handle()
        output_count = len(output_indices)
        bucket_size = ceil(len(states) / OUTPUT_COUNT_BUCKETS)
        padded_count = max(ceil(output_count / bucket_size), 1) * bucket_size
        inputs = states, row_ids, functional.pad(output_indices, (0, padded_count - output_count))
        shape = row_ids.shape, padded_count, training
        if shape not in pool.passes:
            if len(pool.passes) == MAX_SHAPES_PER_POOL:
                return None
            pool.passes[shape] = self._capture_pass(inputs, training, pool.handle)

        captured = pool.passes[shape]
        for buffer, tensor in zip(captured.inputs, inputs, strict=True):
            buffer.copy_(tensor.detach())
        captured.forward_graph.replay()
        replay = Replay(captured, self.groups, output_count, len(self.groups))
        pool.replays.add(replay)
        for group_index, group in enumerate(self.groups):
            states = _GroupBackward.apply(replay, group_index, states, *group.parameters)
        return states

    def _capture_pass(self, inputs: Sequence[Tensor], training: bool, pool: Any) -> CapturedPass:
        inputs = [tensor.detach().clone() for tensor in inputs]
        for group in self.groups:
            group.replica.train(training)
        with isolate_capture(inputs[0].device, pool) as stream:

            def capture_graph(graph: torch.cuda.CUDAGraph) -> Any:
                # In the default mode, the prefetch thread's CUDA calls would invalidate it.
                return torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")

            self._warm_up(*inputs)
            release_cublas_workspaces()
            with capture_graph(forward_graph := torch.cuda.CUDAGraph()):
                boundaries = list(self._run_groups(*inputs))
            output = boundaries[-1][-1].detach()
            gradient = output_gradient = torch.zeros_like(output)
            backward_graphs = [torch.cuda.CUDAGraph() for _ in self.groups]
            for graph in reversed(backward_graphs):
                with capture_graph(graph):
                    group, group_input, group_output = boundaries.pop()
                    gradient = group.run_backward(group_input, group_output, gradient)
        return CapturedPass(
            inputs, output, output_gradient, gradient, forward_graph, backward_graphs
        )

    def _warm_up(self, *inputs: Tensor) -> None:
        """Compile and load every kernel, holding the activations of one group at a time."""
        for group, group_input, group_output in self._run_groups(*inputs):
            group.run_backward(group_input, group_output, torch.zeros_like(group_output))

    def _run_groups(
        self, states: Tensor, row_ids: Tensor, output_indices: Tensor
    ) -> Iterator[tuple[LayerGroup, Tensor, Tensor]]:
        """Yield each group with its input and its output, as an autograd graph of its own."""
        kernels = self._build_kernels(row_ids, states.dtype)
        for group in self.groups:
            group.update_replica()
            states = group_input = states.detach().requires_grad_()
            for layer in group.replica:
                is_last = layer is self.replica_layers[-1]
                states = layer(states, kernels, output_indices if is_last else None)
            yield group, group_input, states


class _GroupBackward(torch.autograd.Function):
    """Connects a group's backward graph to autograd. Empty tensors link consecutive groups."""

    @staticmethod
    def forward(ctx: Any, replay: Replay, group_index: int, link: Tensor, *_: Tensor) -> Tensor:
        ctx.replay, ctx.group_index = replay, group_index
        if group_index < len(replay.groups) - 1:
            return link.new_empty(0)
        return replay.captured.output[: replay.output_count].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        replay, group_index, captured = ctx.replay, ctx.group_index, ctx.replay.captured
        if group_index != replay.pending_group_count - 1:
            raise RuntimeError("a CUDA graph supports one backward pass for each forward pass")
        if group_index == len(replay.groups) - 1:
            captured.output_gradient[: replay.output_count] = gradient
            captured.output_gradient[replay.output_count :].zero_()
        captured.backward_graphs[group_index].replay()
        replay.pending_group_count -= 1
        link_gradient = gradient.new_empty(0) if group_index else captured.input_gradient.clone()
        return None, None, link_gradient, *replay.groups[group_index].copy_gradients()
