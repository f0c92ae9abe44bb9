"""Dropout with a fast generator on a CPU, where that of torch costs as much as a matmul."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

LEVELS = 1 << 16


def apply_dropout(states: Tensor, rate: float) -> Tensor:
    """Zero each element with probability `rate`, and scale the others by 1 / (1 - `rate`)."""
    if not rate:
        return states
    if states.device.type != "cpu" or torch.compiler.is_compiling():
        return functional.dropout(states, rate)
    # Seeded from torch, so that manual_seed and gradient checkpointing control it.
    generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
    count, threshold = states.numel(), round(rate * LEVELS)
    is_kept = generator.random_raw(-(-count // 4)).view(np.uint16)[:count] >= threshold
    mask = torch.from_numpy(is_kept.view(np.uint8)).view(states.shape)
    return _ScaledMask.apply(states, mask, LEVELS / (LEVELS - threshold))


class _ScaledMask(torch.autograd.Function):
    """states × mask × scale, keeping one byte per element for the backward pass."""

    @staticmethod
    def forward(context: Any, states: Tensor, mask: Tensor, scale: float) -> Tensor:
        context.save_for_backward(mask)
        context.scale = scale
        return mask.to(states.dtype).mul_(states).mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (mask,) = context.saved_tensors
        return mask.to(gradient.dtype).mul_(gradient).mul_(context.scale), None, None
