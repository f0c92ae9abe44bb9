"""FGM's adversarial perturbation."""

from types import SimpleNamespace

import torch

import dapt
from dapt.objectives import Match
from dapt.training.adversarial import build_perturbation, create_gradient_probe


def test_perturbation_has_requested_norm_and_gradient_direction_per_row():
    row_ids = torch.tensor([[1, 1, 2], [3, 3, 3]])
    batch = SimpleNamespace(input_ids=row_ids.flatten(), row_ids=row_ids)
    probe = create_gradient_probe(batch, 4)
    probe.grad = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    perturbation = build_perturbation(probe, batch, 0.5)
    for row_mask in (row_ids.flatten() == row_id for row_id in (1, 2, 3)):
        gradient = probe.grad[row_mask]
        torch.testing.assert_close(perturbation[row_mask], 0.5 * gradient / gradient.norm())


def test_perturbation_increases_loss(recipe_factory, monkeypatch):
    losses, original_judge = [], Match.judge

    def record_loss(objective, forward):
        output = original_judge(objective, forward)
        if forward.model.training:
            losses.append(output.loss.item())
        return output

    monkeypatch.setattr(Match, "judge", record_loss)
    dapt.train(recipe_factory("match", "pairs.csv", train={"fgm": 0.05, "steps": 3}, dropout=0))
    assert len(losses) == 6
    loss_pairs = zip(losses[::2], losses[1::2], strict=True)
    assert all(perturbed > clean for clean, perturbed in loss_pairs)
