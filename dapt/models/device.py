"""The choice of device and precision, and copies to the device."""

import torch
from torch import Tensor

from dapt.data.packing import PackedBatch, map_arrays
from data_tools.common.errors import UserError, suggest_choice
from data_tools.common.ragged import Array

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
"""The autocast dtype of each precision."""


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 in hardware. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return a key of `DTYPES`. `auto` is bf16 where `device` has it, else fp32."""
    if precision == "auto":
        return "bf16" if has_bf16(device) else "fp32"
    if precision not in DTYPES:
        choices = ["auto", *DTYPES]
        raise UserError(f"Unknown precision '{precision}'. {suggest_choice(precision, choices)}")
    return precision


def resolve_device(name: str | None) -> torch.device:
    """Return the named device. The default is a GPU if there is one."""
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def copy_to_device(
    batch: PackedBatch[Array] | PackedBatch[Tensor], device: torch.device
) -> PackedBatch[Tensor]:
    """Return `batch` as tensors on `device`. Copies from pinned memory do not block the host."""
    return map_arrays(batch, lambda array: torch.as_tensor(array).to(device, non_blocking=True))
