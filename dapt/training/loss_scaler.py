"""Loss scaling and gradient clipping, fused into the update of AdamW."""

import torch
from torch import Tensor

INITIAL_LOSS_SCALE, SCALE_DOUBLING_STEPS = 2.0**12, 1000


class LossScaler:
    """Multiply each loss by `scale`. It is 1 unless it `is_dynamic`, as fp16 requires."""

    def __init__(self, is_dynamic: bool, device: torch.device) -> None:
        self.is_dynamic = is_dynamic
        self.scale = torch.tensor(INITIAL_LOSS_SCALE if is_dynamic else 1.0, device=device)

    def step_optimizer(
        self, optimizer: torch.optim.AdamW, gradients: list[Tensor], max_norm: float
    ) -> Tensor:
        """Unscale, clip, apply and clear the `gradients` of a fused `optimizer`.

        Returns:
            A boolean scalar on the device: true if the norm was not finite, and nothing changed.
        """
        norm = compute_total_norm(gradients) / self.scale
        skipped = ~norm.isfinite()
        # The fused kernel reads these private attributes, and needs one pass over the weights.
        divisor = self.scale * (norm / max_norm).clamp(min=1)
        vars(optimizer).update(grad_scale=divisor, found_inf=skipped.float())
        optimizer.step()
        optimizer.zero_grad()
        if self.is_dynamic:
            self.scale *= torch.where(skipped, 0.5, 2 ** (1 / SCALE_DOUBLING_STEPS))
        return skipped


def compute_total_norm(tensors: list[Tensor]) -> Tensor:
    """Return the L2 norm over all elements of `tensors`."""
    if tensors[0].device.type != "cpu":
        # `get_total_norm` does the same, with one more host call for each tensor.
        return torch.stack(torch._foreach_norm(tensors)).norm()
    # A CPU's dot product is several times as fast as its norm.
    return torch.stack([tensor.ravel() @ tensor.ravel() for tensor in tensors]).sum().sqrt()
