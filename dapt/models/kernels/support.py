"""Where the Triton kernels apply."""

from collections.abc import Iterable
from importlib.util import find_spec

import torch

from dapt.artifacts.encoder_config import EncoderConfig

MIN_COMPUTE_CAPABILITY = (8, 0)
# Larger heads exceed the shared memory of sm_86.
BERT_HEAD_SIZES, NEZHA_HEAD_SIZES = (16, 32, 64, 128), (16, 32, 64)


def find_triton_obstacle(
    device: torch.device,
    dtype: torch.dtype | None,
    configs: Iterable[EncoderConfig],
    is_interpreted: bool = False,
) -> str | None:
    """Return why the kernels cannot run these encoders, or None. A `dtype` of None is fp32."""
    if not is_interpreted and (reason := _find_device_obstacle(device, dtype)):
        return reason
    if not find_spec("triton"):
        return "Triton is not installed"
    for config in configs:
        head_sizes = NEZHA_HEAD_SIZES if config.has_relative_positions else BERT_HEAD_SIZES
        if config.head_size not in head_sizes:
            return f"the attention head size is {config.head_size}, not one of {head_sizes}"
    return None


def _find_device_obstacle(device: torch.device, dtype: torch.dtype | None) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "the device is not an NVIDIA GPU"
    if (capability := torch.cuda.get_device_capability(device)) < MIN_COMPUTE_CAPABILITY:
        return "the GPU is sm_{}{}, older than sm_80".format(*capability)
    if dtype is None:
        return "the precision is fp32, which the Triton kernels would round to TF32"
    return None
