"""The adversarial perturbation of the fast gradient method (FGM)."""

import torch
from torch import Tensor

from dapt.data.packing import PackedBatch


def create_gradient_probe(batch: PackedBatch[Tensor], embedding_size: int) -> Tensor:
    """Return a zero (tokens, embedding size) perturbation, to receive the embeddings' gradient."""
    ids = batch.input_ids
    return torch.zeros(len(ids), embedding_size, device=ids.device, requires_grad=True)


def build_perturbation(probe: Tensor, batch: PackedBatch[Tensor], norm: float) -> Tensor:
    """Return the gradient of `probe`, scaled to the L2 `norm` in each row of `batch`.

    A norm over the micro-batch would make the result depend on how the rows are sharded.
    """
    assert probe.grad is not None, "the backward pass must precede the perturbation"
    gradient, row_ids = probe.grad, batch.row_ids.flatten()
    squares = gradient.new_zeros(len(row_ids) + 1).index_add_(0, row_ids, gradient.square().sum(1))
    return norm * (gradient / squares.sqrt().clamp(min=1e-20)[row_ids, None])
