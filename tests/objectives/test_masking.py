"""Token selection and corruption by the token-level objectives, on sampled batches."""

import numpy as np
import pytest
import torch

from dapt.models.device import copy_to_device
from dapt.models.loading import load_model
from dapt.training.train_module import TrainModule
from data_tools.tokenization.segmenter import Segmenter
from tests.factories import NOUNS, write_lines
from tests.objectives.batches import sample_packed_batch
from tests.runs import build_task

LARGE_TOKEN_RANGE = range(150_000)


def sample_masked_batch(recipe, name="wwm"):
    """Returns a large batch, and a boolean mask of the target tokens of objective `name`."""
    prepared = build_task(recipe).sample_batch(1, LARGE_TOKEN_RANGE)
    is_target = np.zeros(len(prepared.batch), bool)
    is_target[prepared.targets[name].start] = True
    return prepared.batch, is_target


@pytest.mark.parametrize("name", ["mlm", "wwm"])
@pytest.mark.parametrize("lines", [None, ["好", "可以", "好的", "我喜欢你", "🏠好"]])
def test_masking_rates_hold_on_long_and_short_rows(
    name, lines, recipe_factory, tmp_path, vocabulary
):
    source = str(write_lines(tmp_path / "a.txt", lines)) if lines else "chat.txt"
    batch, is_target = sample_masked_batch(
        recipe_factory(name, source, {"validation": source}), name
    )
    is_ordinary = vocabulary.is_ordinary[batch.original]
    assert not is_target[~is_ordinary].any()
    assert is_target[is_ordinary].mean() == pytest.approx(0.15, abs=0.006)
    assert np.array_equal(batch.ids[~is_target], batch.original[~is_target])
    is_masked = batch.ids[is_target] == vocabulary.mask_id
    is_unchanged = (batch.ids == batch.original)[is_target]
    assert [is_masked.mean(), is_unchanged.mean()] == pytest.approx([0.8, 0.1], abs=0.015)
    assert vocabulary.is_ordinary[batch.ids[is_target][~is_masked]].all()


def test_wwm_selects_and_masks_whole_jieba_words(recipe_factory, vocabulary):
    task, segmenter, selected_word_count = build_task(recipe_factory()), Segmenter(), 0
    validation = task.processor.iterate_validation_batches(task.validation)
    for prepared in [task.sample_batch(1, range(3000)), *validation]:
        batch = prepared.batch
        is_target = np.isin(np.arange(len(batch)), prepared.targets["wwm"].start)
        # 0: not selected, 1: selected but not masked, 2: masked.
        token_actions = is_target.astype(int) + (batch.ids == vocabulary.mask_id)
        for start, length in zip(batch.piece_start, batch.rows.length, strict=True):
            tokens = [vocabulary.tokens[i] for i in batch.original[start : start + length]]
            if any(token.isascii() for token in tokens):
                continue
            words = segmenter.split_words("".join(tokens))
            word_offsets = np.cumsum([len(word) for word in words])[:-1]
            for word_actions in np.split(token_actions[start : start + length], word_offsets):
                assert len(set(word_actions)) == 1
                selected_word_count += len(word_actions) > 1 and word_actions[0] > 0
    assert selected_word_count > 50


def test_entities_are_masked_at_entity_rate(recipe_factory):
    objective = {"name": "wwm", "entities": "things.txt", "entity_rate": 0.6}
    batch, is_target = sample_masked_batch(recipe_factory(objective, "dialogues.jsonl"))
    assert is_target[batch.in_entity].mean() == pytest.approx(0.6, abs=0.02)
    assert is_target[batch.is_text & ~batch.in_entity].mean() == pytest.approx(0.15, abs=0.01)


@pytest.mark.parametrize("options", [{}, {"spans": "trigrams"}, {"entities": "things.txt"}])
def test_word_order_permutes_tokens_and_targets_the_changed_ones(
    options, recipe_factory, vocabulary
):
    recipe = recipe_factory({"name": "word_order"} | options)
    batch, is_target = sample_masked_batch(recipe, "word_order")
    assert is_target.any()
    assert np.array_equal(is_target, batch.ids != batch.original)
    unit_ids = batch.row if "spans" in options else batch.starts_word.cumsum()
    assert np.array_equal(np.bincount(unit_ids, batch.ids), np.bincount(unit_ids, batch.original))
    if "entities" in options:
        assert {vocabulary.tokens[i] for i in batch.ids[is_target]} <= set("".join(NOUNS))


def test_objectives_select_disjoint_tokens(recipe_factory):
    task = build_task(recipe_factory(["segmentation", "wwm", "word_order"]))
    prepared = task.sample_batch(1, range(5000))
    token_indices = np.concatenate([targets.start for targets in prepared.targets.values()])
    assert len(token_indices) == len(set(token_indices))


def test_rtd_labels_exactly_the_changed_tokens(recipe_factory, models, vocabulary):
    task = build_task(recipe_factory("rtd"))
    model = load_model(models["bert"])
    model.add_heads(task.processor.heads["model"])
    # Bias the generator toward frequent tokens, so that some samples equal the original.
    frequent_ids = [vocabulary.ids[token] for token in "房，"]
    model.heads["vocabulary"].bias.data[frequent_ids] = torch.tensor([21.0, 20.0])
    pass_ids = []
    model.encoder.register_forward_pre_hook(lambda _, inputs: pass_ids.append(inputs[0].flatten()))
    module = TrainModule({"model": model}, {"main": task.processor})
    batch = copy_to_device(sample_packed_batch(task, 8000), module.device)
    labels = module("main", batch)[1]["rtd"].labels

    _, discriminator_ids = pass_ids
    is_changed = discriminator_ids != batch.original_ids
    target_indices = batch.targets["wwm"].token_index
    assert torch.equal(labels.bool(), is_changed[batch.targets["rtd"].token_index])
    assert 0 < is_changed.sum() == is_changed[target_indices].sum() < len(target_indices)
    is_top_token = discriminator_ids[target_indices] == frequent_ids[0]
    assert is_top_token.float().mean().item() == pytest.approx(0.73, abs=0.05)
