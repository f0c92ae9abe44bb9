"""Operators that exist only in an exported graph: ONNX Runtime's fused ones, and ONNX's LSTM."""

from typing import Any

import torch
from torch import Tensor, nn

from dapt.models.crf import BiLSTMCRF
from dapt.models.kernels.reference import ReferenceKernels

ONNX_GATE_ORDER = [0, 3, 1, 2]  # Input, output, forget and cell, as indices of torch's gates.


class OnnxRuntimeKernels(ReferenceKernels):
    """The `Kernels` of a packed graph. NEZHA's attention has no fused operator."""

    def compute_attention(self, qkv: Tensor, dropout_rate: float) -> Tensor:
        if self.relative_position_table is not None:
            return super().compute_attention(qkv, dropout_rate)
        bin_count, _, width, _ = self.bias.shape
        size = qkv.shape[1] // 3
        query, key, value = qkv.view(bin_count, width, 3 * size).split([size] * 3, -1)
        inputs = query, key, value, None, None, self.bias
        context = _call_fused("MultiHeadAttention", inputs, num_heads=self.head_count)
        return context.reshape(qkv.shape[0], -1)

    def project_and_normalize(
        self,
        inputs: Tensor,
        residual: Tensor,
        linear: nn.Linear,
        norm: nn.LayerNorm,
        dropout_rate: float,
    ) -> Tensor:
        operands = linear(inputs), residual, norm.weight, norm.bias
        return _call_fused("SkipLayerNormalization", operands, epsilon=norm.eps)


def compute_crf_emissions(head: BiLSTMCRF, states: Tensor, lengths: Tensor) -> Tensor:
    """Map (rows, width, hidden size) to (rows, width, tags). A traced `nn.LSTM` would unroll."""

    def stack_directions(name: str) -> Tensor:
        tensors = (getattr(lstm, name).chunk(4) for lstm in (head.rightward, head.leftward))
        return torch.stack([torch.cat([gates[i] for i in ONNX_GATE_ORDER]) for gates in tensors])

    biases = torch.cat([stack_directions("bias_ih_l0"), stack_directions("bias_hh_l0")], 1)
    weights = stack_directions("weight_ih_l0"), stack_directions("weight_hh_l0"), biases
    row_count, width, size = *states.shape[:2], head.rightward.hidden_size
    outputs = torch.onnx.ops.symbolic(
        "LSTM",
        [states.transpose(0, 1), *weights, lengths.int()],
        {"direction": "bidirectional", "hidden_size": size},
        dtype=states.dtype,
        shape=(width, 2, row_count, size),
    )
    return head.out(outputs.permute(2, 0, 1, 3).flatten(2))


def _call_fused(name: str, inputs: tuple[Any, ...], **attributes: Any) -> Tensor:
    """The result has the shape of the first input."""
    options = {"dtype": inputs[0].dtype, "shape": inputs[0].shape, "version": 1}
    return torch.onnx.ops.symbolic(f"com.microsoft::{name}", inputs, attributes, **options)
