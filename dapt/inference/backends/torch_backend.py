"""The PyTorch backend."""

import logging
from pathlib import Path

import torch

from dapt.artifacts.predictor_spec import PredictorSpec
from dapt.data.packing import PackedBatch
from dapt.data.placement import ArrangeRows, arrange_in_smallest_shape, arrange_in_stream
from dapt.data.templates import PromptTemplate
from dapt.inference.backends import READOUT, apply_activation
from dapt.models.device import DTYPES, copy_to_device, resolve_device, resolve_precision
from dapt.models.encoder import Encoder
from dapt.models.forward_context import ForwardContext
from dapt.models.kernels.support import find_triton_obstacle
from dapt.models.loading import load_model
from dapt.models.readout import compute_emissions, compute_logits
from data_tools.common.errors import UserError
from data_tools.common.ragged import Array

log = logging.getLogger(__name__)
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 2048, 65_536
CHECK_TOKENS, CHECK_TOLERANCE = 128, 0.1


class TorchBackend:
    """The model in `directory`, with only the heads that `spec` reads. See `dapt.load`."""

    def __init__(
        self,
        directory: Path,
        spec: PredictorSpec,
        template: PromptTemplate | None = None,
        precision: str | None = None,
        device: str | None = None,
    ) -> None:
        self.readout, self.template, self.device = spec.readout, template, resolve_device(device)
        self.batch_tokens = CPU_BATCH_TOKENS if self.device.type == "cpu" else GPU_BATCH_TOKENS
        precision = precision or ("fp32" if self.device.type == "cpu" else "auto")
        dtype = DTYPES[resolve_precision(precision, self.device)]
        model = load_model(directory)
        with torch.random.fork_rng(devices=[]):  # Heads are initialized before they are loaded.
            missing = model.add_heads(spec.readout.declare_heads(spec.labels))
        if missing:
            raise UserError(f"{directory} lacks the head '{missing[0]}'. Copy all its files again.")
        model.unused_heads.clear()
        self.model = model.eval().to(self.device, dtype)
        self.arrange_rows: ArrangeRows = arrange_in_smallest_shape
        is_supported = not find_triton_obstacle(self.device, dtype, [model.config])
        if is_supported and _enable_triton_kernels(model.encoder, self.device):
            self.arrange_rows = arrange_in_stream

    @torch.inference_mode()
    def compute_outputs(self, batch: PackedBatch[Array]) -> Array:
        forward = ForwardContext(self.model, copy_to_device(batch, self.device))
        if self.readout.kind == "crf":
            return compute_emissions(forward, READOUT, self.readout).decode_tags().cpu().numpy()
        logits = compute_logits(forward, READOUT, self.readout, self.template)
        return apply_activation(logits.float().cpu().numpy(), self.readout)


@torch.inference_mode()
def _enable_triton_kernels(encoder: Encoder, device: torch.device) -> bool:
    """Keep the reference path, and return False, unless both give the same hidden states."""
    indices = torch.arange(CHECK_TOKENS, device=device)
    row_length = min(CHECK_TOKENS // 3, encoder.config.max_position_embeddings)
    ids, row_ids = indices % encoder.config.vocab_size, indices[None] // row_length + 1
    inputs = ids, indices * 0, indices % row_length, row_ids
    expected = encoder(*inputs).float()
    try:
        encoder.use_triton_kernels()
        error = float((encoder(*inputs) - expected).norm() / expected.norm())
        if error <= CHECK_TOLERANCE:
            return True
        reason = f"their hidden states differ by {error:.0%}"
    except Exception as exception:  # Triton and the driver have no common error type.
        reason = str(exception).strip().partition("\n")[0]
    log.warning("The Triton kernels are not used: %s", reason)
    encoder.use_reference_kernels()
    return False
