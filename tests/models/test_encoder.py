"""`Encoder` on packed rows, compared with transformers on padded rows."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from dapt.artifacts import weight_mapping
from dapt.artifacts.encoder_config import Head
from dapt.data.placement import arrange_in_static_bins
from dapt.models import unpadding
from dapt.models.device import copy_to_device
from dapt.models.dropout import apply_dropout
from dapt.models.loading import load_model
from dapt.training.train_module import TrainModule
from tests.models.transformers_reference import (
    build_transformers_inputs,
    concatenate_encoder_tensors,
    pad_rows,
)
from tests.runs import build_task


@pytest.fixture(scope="module")
def task(recipe_factory):
    return build_task(recipe_factory(["wwm", "segmentation"], "dialogues.jsonl", {"rows": "pair"}))


@pytest.mark.parametrize("family", ["bert", "ernie", "generator"])
@pytest.mark.parametrize("is_unpadded", [False, True])
def test_loss_and_gradients_match_transformers(
    family, is_unpadded, models, recipe_factory, monkeypatch
):
    monkeypatch.setattr(unpadding, "MAX_FILL", float(is_unpadded))
    task = build_task(recipe_factory("wwm", "dialogues.jsonl", {"rows": "pair"}))
    prepared = task.sample_batch(1, range(400))
    model = load_model(models[family])
    assert model.add_heads(task.processor.heads["model"]) == []
    module = TrainModule({"model": model}, {"main": task.processor}).eval()
    targets = prepared.targets["wwm"]
    arrange_rows = partial(arrange_in_static_bins, token_count=450, max_length=48)
    (packed,) = prepared.pack_micro_batches(1, arrange_rows=arrange_rows)
    row_ids = torch.from_numpy(packed.row_ids)
    assert bool(unpadding.Unpadding.from_row_ids(row_ids)) == is_unpadded
    assert len(packed.row_ids) < len(prepared.batch.rows), "expected fewer bins than rows"
    loss_scales = {"wwm": 1 / len(targets.start)}
    loss = module("main", copy_to_device(packed, module.device), loss_scales)[0]
    loss.backward()

    reference = transformers.AutoModelForMaskedLM.from_pretrained(models[family]).eval()
    labels = np.full(len(prepared.batch), -100)
    labels[targets.start] = targets.label
    inputs = build_transformers_inputs(prepared.batch)
    expected = reference(**inputs, labels=pad_rows(prepared.batch, labels, -100))
    expected.loss.backward()
    torch.testing.assert_close(loss, expected.loss)

    reference_gradients = {
        weight_mapping.normalize_name(name): parameter.grad
        for name, parameter in reference.named_parameters()
    }
    for name, parameter in model.encoder.named_parameters():
        gradient = concatenate_encoder_tensors(reference_gradients, name)
        torch.testing.assert_close(parameter.grad, gradient, atol=1e-6, rtol=1e-4, msg=name)
    prefixes = weight_mapping.get_head_prefixes(model.config)["vocabulary"]
    for name, parameter in model.heads["vocabulary"].named_parameters():
        gradient = reference_gradients[weight_mapping.replace_prefix(name, prefixes)]
        torch.testing.assert_close(parameter.grad, gradient)


def compute_hidden_states(model, prepared, shard_count):
    """Return the final hidden state of each target token in batch order, for any packing."""
    states_by_index = {}
    for packed in prepared.pack_micro_batches(shard_count):
        arrays = packed.input_ids, packed.token_type_ids, packed.position_ids, packed.row_ids
        hidden_states = model.eval().encoder(*map(torch.from_numpy, arrays))
        targets = packed.targets["segmentation"]
        states_by_index |= zip(targets.index, hidden_states[targets.token_index], strict=True)
    return torch.stack([states_by_index[index] for index in sorted(states_by_index)])


@pytest.mark.parametrize("family", ["bert", "ernie", "electra", "generator"])
def test_hidden_states_match_transformers(family, models, task):
    prepared = task.sample_batch(1, range(400))
    inputs = build_transformers_inputs(prepared.batch)
    reference = transformers.AutoModel.from_pretrained(models[family]).eval()
    expected = reference(**inputs).last_hidden_state[inputs["attention_mask"] > 0]
    actual = compute_hidden_states(load_model(models[family]), prepared, 1)
    torch.testing.assert_close(actual, expected[prepared.targets["segmentation"].start])


@pytest.mark.parametrize("family", ["bert", "nezha"])
def test_hidden_states_are_independent_of_other_packed_rows(family, models, task):
    prepared, model = task.sample_batch(1, range(400)), load_model(models[family])
    unpacked_states = compute_hidden_states(model, prepared, len(prepared.batch.rows))
    torch.testing.assert_close(compute_hidden_states(model, prepared, 1), unpacked_states)


def test_discriminator_matches_transformers(models):
    ids = torch.randint(7, 100, (1, 12), generator=torch.Generator().manual_seed(0))
    model = load_model(models["electra"])
    assert model.add_heads({"discriminator": Head("discriminator")}) == []
    hidden_states = model.eval().encoder(ids, ids * 0, torch.arange(12)[None], ids * 0)
    reference = transformers.ElectraForPreTraining.from_pretrained(models["electra"]).eval()
    torch.testing.assert_close(model.heads["discriminator"](hidden_states).T, reference(ids).logits)


def test_attention_with_negligible_dropout_matches_fused_attention(models, task):
    prepared, model = task.sample_batch(1, range(200)), load_model(models["bert"])
    fused_states = compute_hidden_states(model, prepared, 1)
    model.eval = lambda: model
    for layer in model.encoder.layers:
        layer.train()
        layer.dropout, layer.attention_dropout = 0, 1e-9
    torch.testing.assert_close(compute_hidden_states(model, prepared, 1), fused_states)


def test_apply_dropout_has_expected_rate_scale_and_gradient():
    ones = torch.ones(200_001, requires_grad=True)
    torch.manual_seed(0)
    output = apply_dropout(ones, 0.1)
    output.sum().backward()
    assert (output == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert output.max().item() == pytest.approx(1 / 0.9, rel=1e-4)
    assert torch.equal(ones.grad, output)
    assert not torch.equal(apply_dropout(ones, 0.1), output)
    torch.manual_seed(0)
    assert torch.equal(apply_dropout(ones, 0.1), output)
