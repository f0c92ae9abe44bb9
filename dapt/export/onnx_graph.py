"""A model as one ONNX graph, on padded rows or on packed ones."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dapt.artifacts.onnx_export import PACKED_INPUTS, PADDED_INPUTS
from dapt.export.onnx_kernels import compute_crf_emissions
from dapt.inference.backends.torch_backend import TorchBackend
from dapt.models.readout import apply_heads


class GraphModule(nn.Module):
    """The model of a backend. Subclasses define the graph's inputs."""

    def __init__(self, backend: TorchBackend) -> None:
        super().__init__()
        self.model, self.readout, self.template = backend.model, backend.readout, backend.template

    def compute_token_values(self, states: Tensor) -> Tensor:
        """Return each token's logits, or without a head its hidden state."""
        if self.template:
            return self.model.compute_vocabulary_logits(states, self.template.flat_verbalizer_ids)
        return apply_heads(self.model, self.readout, states) if self.readout.head else states


class PaddedGraph(GraphModule):
    """From (rows, tokens) inputs to logits for each row, or for each token unless it pools rows."""

    input_names = PADDED_INPUTS
    dynamic_shapes = [{0: "rows", 1: "tokens"}] * 3

    def build_example(self) -> tuple[Tensor, ...]:
        return tuple(torch.ones(2, 7, dtype=torch.int64) for _ in self.input_names)

    def forward(self, ids: Tensor, type_ids: Tensor, mask: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        states = self.model.encoder(ids, type_ids, positions, mask).unflatten(0, ids.shape)
        match self.readout.kind:
            case "cls":
                return apply_heads(self.model, self.readout, states[:, 0])
            case "mean":
                means = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
                return apply_heads(self.model, self.readout, means)
            case "crf":  # The LSTM reads the text alone, without [CLS] and [SEP].
                head: Any = self.model.heads[str(self.readout.head)]
                emissions = compute_crf_emissions(head, states[:, 1:], mask.sum(1) - 2)
                return functional.pad(emissions, (0, 0, 1, 0))
        return self.compute_token_values(states)


class PackedGraph(GraphModule):
    """From the arrays of a `PackedBatch` to the values at its `output_indices`."""

    input_names = PACKED_INPUTS
    dynamic_shapes = [*[{0: "tokens"}] * 3, {0: "bins", 1: "width"}, {0: "outputs"}]

    def build_example(self) -> tuple[Tensor, ...]:
        return tuple(torch.ones(shape, dtype=torch.int64) for shape in (14, 14, 14, (2, 7), 5))

    def forward(
        self, ids: Tensor, type_ids: Tensor, positions: Tensor, row_ids: Tensor, outputs: Tensor
    ) -> Tensor:
        inputs = (tensor.view_as(row_ids) for tensor in (ids, type_ids, positions))
        return self.compute_token_values(self.model.encoder(*inputs, row_ids, outputs))


def write_graph(module: PaddedGraph | PackedGraph, path: Path, int8: bool) -> None:
    """Trace `module`. With `int8`, weights have 7 bits, since AVX2 saturates on 8."""
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            module.build_example(),
            input_names=module.input_names,
            output_names=["logits" if module.readout.head else "embeddings"],
            dynamic_shapes=module.dynamic_shapes,
            verbose=False,
        )
        assert program is not None
        graph = program.model_proto
        for node in graph.graph.node:  # Stack traces, with local paths.
            del node.metadata_props[:]
        del graph.graph.value_info[:]  # The quantizer transposes weights without updating it.
        if int8:
            options = {"DefaultTensorType": TensorProto.FLOAT}  # Of the fused operators' outputs.
            quantize_dynamic(
                graph, path, per_channel=True, reduce_range=True, extra_options=options
            )
        else:
            path.write_bytes(graph.SerializeToString())
