"""`dapt sweep`."""

import json
from pathlib import Path

import numpy as np
import pytest

import dapt
from dapt.config.recipe import load_recipe
from dapt.config.sweep import expand_grid
from dapt.workflows.compare.jobs import COUNTS_FILE
from data_tools.common.errors import UserError
from tests.runs import write_recipe_file


def test_grid_splits_only_at_top_level_commas():
    grid = expand_grid(["a=1,'x,y'", "b=fixed", "c=[p, q],{name: r, rate: 0.3}"])
    assert list(grid)[:3] == ["a=1 c=[p, q]", "a=1 c={name: r, rate: 0.3}", "a='x,y' c=[p, q]"]
    assert grid["a=1 c=[p, q]"] == ["a=1", "b=fixed", "c=[p, q]"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a=1"], "has 1 settings"),
        ([f"{key}=1,2" for key in "abcdefghijklmnopqrstuvwxyz"], "needs 2 to 1,000"),
        (["a"], "is not key=a,b"),
        (["a=[1,2"], "is not key=a,b"),
        (["a=1,2", "a=3"], "given twice"),
        (["seed=1,2"], "--seeds"),
    ],
)
def test_invalid_grid_is_rejected(arguments, message):
    with pytest.raises(UserError, match=message):
        expand_grid(arguments)


def test_settings_are_ranked_on_validation_and_reported_on_test_rows(
    recipe_factory, data, started_jobs, run_command
):
    file = write_recipe_file(
        recipe_factory("match", "pairs.csv", {"validation": "dialogues.jsonl"}, {"steps": 50})
    )
    grid = "train.learning_rate=1e-9,6e-3"
    status, output, log = run_command("sweep", file, grid)
    best, worst = (results := json.loads(output))["settings"]
    assert (status, len(started_jobs), results["best"]) == (0, 6, best), log
    assert (best["setting"], worst["setting"]) == ("train.learning_rate=6e-3", results["reference"])
    assert best["low"] > 0 and best["difference"] == pytest.approx(best["test"] - worst["test"])
    assert dapt.load(best["model"]).evaluate(data / "dialogues.jsonl")["f1"] == pytest.approx(
        best["test_scores"][0]
    )
    run = Path(best["model"]).parent
    assert (
        json.loads((run / "result.json").read_bytes())["main"]["match"]["f1"]
        == best["validation_scores"][0]
    )

    for counts_file in Path(best["model"]).parents[1].glob(f"*6e_3*/{COUNTS_FILE}"):
        np.save(counts_file, np.load(counts_file) * [1, 1, 0])
    best = json.loads(run_command("sweep", file, grid)[1])["best"]
    assert (best["setting"], best["test"], len(started_jobs)) == ("train.learning_rate=6e-3", 0, 6)


def test_pretraining_settings_are_ranked_by_a_downstream_recipe(
    recipe_factory, started_jobs, run_command
):
    file, grid = (
        write_recipe_file(recipe_factory()),
        ["tasks.main.objectives.rate=0.1,0.4", "layers=1"],
    )
    assert "--downstream" in run_command("sweep", file, *grid)[2]
    downstream = write_recipe_file(recipe_factory("match", "pairs.csv"))
    status, output, log = run_command(
        "sweep", file, *grid, "--downstream", downstream, "--seeds", 1
    )
    assert (status, len(started_jobs)) == (0, 4), log
    for row in json.loads(output)["settings"]:
        adapted = load_recipe(
            Path(load_recipe(Path(row["model"], "recipe.yaml")).model, "recipe.yaml")
        )
        assert row["setting"].endswith(f"={adapted.tasks['main'].objectives[0].rate}")
        assert dapt.load(row["model"]).pipeline.backend.model.config.num_hidden_layers == 1


def test_contrastive_recipe_is_scored_by_its_recall(
    recipe_factory, data, started_jobs, run_command
):
    recipe = recipe_factory("contrastive", "faq.jsonl", {"validation": "faq.jsonl"})
    grid = "train.learning_rate=1e-9,6e-3", "--seeds", 1
    status, output, log = run_command("sweep", write_recipe_file(recipe), *grid)
    assert status == 0, log
    for setting in json.loads(output)["settings"]:
        expected = dapt.load(setting["model"]).evaluate(data / "faq.jsonl")["recall_at_1"]
        assert setting["test"] == pytest.approx(expected)
