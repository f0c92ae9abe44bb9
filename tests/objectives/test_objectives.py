"""The contract of every registered objective, and the composition of objectives."""

from dataclasses import asdict

import numpy as np
import pytest
import torch

import dapt
from dapt.config.recipe import load_recipe
from dapt.models.device import copy_to_device
from dapt.objectives import OBJECTIVES
from dapt.training.model_builder import build_train_module
from dapt.training.run_config import build_run_config
from data_tools.common.errors import UserError
from tests.factories import write_lines
from tests.objectives.batches import build_module_and_batch, sample_packed_batch
from tests.runs import build_task, read_log_entries, read_weights, train_model

SOURCES = {
    **dict.fromkeys(["sop", "nsp", "reply_shuffle", "match"], "dialogues.jsonl"),
    **dict.fromkeys(["similarity", "prompt", "distill"], "pairs.csv"),
    "classify": "reviews.csv",
    "punctuation": "marks.txt",
    "ner": "names.bio",
    "regress": "scores.csv",
    "contrastive": "faq.jsonl",
}
OPTIONS = {"prompt": {"template": "{a}[SEP]{b}[MASK]", "words": {"1": "对", "0": "错"}}}
parametrize_objectives = pytest.mark.parametrize(
    "objective",
    [{"name": name} | OPTIONS.get(name, {}) for name in OBJECTIVES]
    + [{"name": "ner", "tagger": "bilstm_crf"}],
    ids=lambda objective: objective.get("tagger", objective["name"]),
)


@pytest.fixture(scope="module")
def teacher(recipe_factory):
    return str(train_model(recipe_factory("match", "pairs.csv", train={"steps": 60})))


@pytest.fixture
def recipe(objective, recipe_factory, request):
    if objective["name"] == "distill":
        # At a low temperature, the minimum of the loss is near zero.
        objective = objective | {"teacher": request.getfixturevalue("teacher"), "temperature": 0.1}
    recipe = recipe_factory(objective, SOURCES.get(objective["name"], "chat.txt"), dropout=0)
    if objective["name"] == "adversary":
        recipe["tasks"]["other"] = recipe["tasks"]["main"]
    return recipe


@parametrize_objectives
def test_batch_is_determined_by_seed(recipe):
    def sample_arrays(seed):
        return asdict(sample_packed_batch(build_task(recipe | {"seed": seed}), 256))

    np.testing.assert_equal(sample_arrays(0), sample_arrays(0))
    assert not np.array_equal(sample_arrays(0)["input_ids"], sample_arrays(1)["input_ids"])


@parametrize_objectives
def test_empty_batch_gives_zero_loss_and_zero_gradient_for_every_parameter(recipe):
    """DDP and ZeRO require the same autograd graph in every process, even for an empty shard."""
    config = build_run_config(load_recipe(recipe))
    module = build_train_module(config, None)
    prepared = config.tasks["main"].sample_batch(1, range(256))
    empty_batch = prepared.pack_rows(np.zeros(0, int))
    loss = module("main", copy_to_device(empty_batch, module.device))[0]
    loss.backward()
    assert loss.item() == 0
    for name, parameter in module.named_parameters():
        assert parameter.grad is not None, name
        assert not parameter.grad.any(), name


@parametrize_objectives
def test_objective_overfits_one_batch(recipe, objective):
    module, batch = build_module_and_batch(recipe, 160)
    # The encoder maximizes the adversary's loss, so only the heads are optimized in that case.
    optimized_module = module.model.heads if objective["name"] == "adversary" else module
    optimizer = torch.optim.Adam(optimized_module.parameters(), 4e-3, fused=True)
    losses = []
    while len(losses) < 300 and (not losses or losses[-1] > 0.1 * losses[0]):
        loss, outputs = module("main", batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(outputs[objective["name"]].loss.item())
    assert 0 <= losses[-1] <= 0.1 * losses[0] > 0


@parametrize_objectives
@pytest.mark.parametrize("family", ["bert", "nezha", "electra"])
def test_objective_trains_and_reports_on_every_backbone(family, recipe, objective, models):
    recipe["train"] |= {"steps": 2, "precision": "bf16" if family == "nezha" else "fp32"}
    recipe["tasks"]["main"]["validation"] = recipe["tasks"]["main"]["data"]
    scores = dapt.train(recipe | {"model": str(models[family])})["main"][objective["name"]]
    assert np.isfinite(list(scores.values())).all()
    assert {"loss"} < set(scores)
    log_entry = next(entry for entry in read_log_entries(recipe) if entry.get("task") == "main")
    assert log_entry["scores"]["main"][objective["name"]]["loss"] > 0


@pytest.mark.parametrize(
    ("objective", "source", "message"),
    [
        ("nsp", "chat.txt", "documents of several lines"),
        ("reply_shuffle", "pairs.csv", "two replies or more"),
        ("similarity", "chat.txt", "line 1: no label"),
        ("match", "reviews.csv", "needs pairs or dialogues"),
        ("classify", "pairs.csv", "needs single texts"),
        ("ner", "chat.txt", "line 1: no tags"),
        ("punctuation", "things.txt", "needs punctuated text"),
        ("sop", "things.txt", "two words or more"),
        ("half_swap", "things.txt", "two words or more"),
        ({"name": "word_order", "entities": "things.txt"}, None, "no name of two tokens"),
    ],
)
def test_objective_rejects_incompatible_data(objective, source, message, recipe_factory, tmp_path):
    source = source or str(write_lines(tmp_path / "a.txt", ["你好", "好的"]))
    with pytest.raises(UserError, match=message):
        dapt.train(recipe_factory(objective, source))


def test_objective_order_does_not_affect_weights(recipe_factory):
    names = ["wwm", "word_order", "sop", "segmentation"]
    expected = read_weights(train_model(recipe_factory(names)))
    actual = read_weights(train_model(recipe_factory(names[::-1])))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_logged_loss_is_weighted_sum(recipe_factory):
    recipe = recipe_factory(["wwm", {"name": "sop", "weight": 0.25}])
    dapt.train(recipe)
    entry = next(entry for entry in read_log_entries(recipe) if "loss" in entry)
    scores = entry["scores"]["main"]
    assert entry["loss"] == pytest.approx(scores["wwm"]["loss"] + 0.25 * scores["sop"]["loss"])


def test_zero_weight_objective_does_not_affect_encoder(recipe_factory):
    expected = read_weights(train_model(recipe_factory("wwm", dropout=0)))
    recipe = recipe_factory(["wwm", {"name": "segmentation", "weight": 0}], dropout=0)
    weights = read_weights(train_model(recipe))
    actual = {name: weights[name] for name in expected}
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_separate_generator_shares_embeddings(recipe_factory, models):
    objective = {"name": "rtd", "generator": str(models["generator"])}
    recipe = recipe_factory(objective, model=str(models["electra"]))
    assert load_recipe(recipe).tasks["main"].objectives[-1].weight == 50
    weights = read_weights(train_model(recipe))
    embedding_key = "model.safetensors:electra.embeddings.word_embeddings.weight"
    assert torch.equal(weights[embedding_key], weights[f"generator/{embedding_key}"])
    layer_key = "model.safetensors:electra.encoder.layer.0.output.dense.weight"
    initial_weight = read_weights(models["generator"])[layer_key]
    assert not torch.equal(weights[f"generator/{layer_key}"], initial_weight)
    with pytest.raises(UserError, match="embedding size of 32"):
        dapt.train(recipe_factory(objective))
