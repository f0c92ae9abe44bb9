"""`train.ema_decay`."""

import shutil
from pathlib import Path

import pytest
import torch

import dapt
from tests.runs import assert_same_model, read_losses, read_weights, train_model

EVERY_STEP = {"steps": 6, "save_every": 1, "keep_checkpoints": 6, "log_every": 1}


def read_model_weights(recipe, name):
    weights = read_weights(Path(recipe["output"], name))
    return {key: value for key, value in weights.items() if not key.startswith("optimizer")}


def test_model_is_the_average_of_an_unchanged_trajectory(recipe_factory):
    plain, averaged = (
        recipe_factory(train=EVERY_STEP | {"ema_decay": decay}) for decay in (None, 0.3)
    )
    expected = read_model_weights({"output": train_model(recipe_factory(train={"steps": 0}))}, "")
    for recipe in (plain, averaged):
        dapt.train(recipe)
    for step in range(1, 7):
        decay, weights = (
            min(0.3, step / (step + 9)),
            read_model_weights(plain, f"checkpoints/step-{step}"),
        )
        expected = {key: decay * expected[key] + (1 - decay) * weights[key] for key in expected}
    torch.testing.assert_close(read_model_weights(averaged, "model"), expected)
    assert read_losses(averaged) == read_losses(plain)


def test_validation_scores_are_those_of_the_average(recipe_factory):
    recipe = recipe_factory(train={"ema_decay": 0.9, "evaluate_every": 2})
    loss = dapt.train(recipe)["main"]["wwm"]["loss"]
    reloaded = recipe_factory(model=recipe["output"], train={"steps": 0})
    assert dapt.train(reloaded)["main"]["wwm"]["loss"] == pytest.approx(loss)
    assert dapt.train(recipe_factory())["main"]["wwm"]["loss"] != pytest.approx(loss)


def test_resumed_run_has_the_same_average(recipe_factory, models):
    objective = {"name": "rtd", "generator": str(models["generator"])}
    train = EVERY_STEP | {"ema_decay": 0.9, "evaluate_every": 2}
    unbroken, resumed = (
        recipe_factory(objective, model=str(models["electra"]), train=train) for _ in "ab"
    )
    for recipe in (unbroken, resumed):
        dapt.train(recipe)
    for name in ("model", *(f"checkpoints/step-{step}" for step in (4, 5, 6))):
        shutil.rmtree(Path(resumed["output"], name))
    dapt.train(resumed)
    assert_same_model(resumed, unbroken)
