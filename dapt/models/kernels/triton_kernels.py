"""The Triton path: fused kernels on one flat token stream, in the activations' own dtype."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dapt.artifacts.encoder_config import EncoderConfig
from dapt.models.kernels.triton_attention import build_attention_layout, compute_attention
from dapt.models.kernels.triton_layer_norm import add_and_normalize


class TritonKernels:
    """No method synchronizes with the host, so a pass can be captured as a CUDA graph."""

    def __init__(self, config: EncoderConfig, row_ids: Tensor, dtype: torch.dtype) -> None:
        self.head_count = config.num_attention_heads
        self.max_distance = config.max_relative_position if config.has_relative_positions else 0
        self.layout = build_attention_layout(
            row_ids.flatten(), self.max_distance, config.head_size, dtype
        )

    def compute_attention(self, qkv: Tensor, dropout_rate: float) -> Tensor:
        seed = _draw_seed(qkv.device, dropout_rate)
        options = self.head_count, self.max_distance, dropout_rate
        return compute_attention(qkv, self.layout, seed, *options)[0]

    def project_and_normalize(
        self,
        inputs: Tensor,
        residual: Tensor,
        linear: nn.Linear,
        norm: nn.LayerNorm,
        dropout_rate: float,
    ) -> Tensor:
        update = functional.linear(inputs, linear.weight)
        seed = _draw_seed(inputs.device, dropout_rate)
        parameters = linear.bias, norm.weight, norm.bias
        return add_and_normalize(update, residual, *parameters, seed, dropout_rate, norm.eps)[0]


def _draw_seed(device: torch.device, dropout_rate: float) -> Tensor:
    """Draw on the device, so that every replay of a CUDA graph gets new dropout masks."""
    if not dropout_rate:
        return torch.empty(1, dtype=torch.int64, device=device)
    return torch.randint(1 << 31, (1,), device=device)
