"""Recipe loading: overrides, path resolution and validation errors."""

import re

import pytest

from dapt.config.recipe import load_recipe
from data_tools.common.errors import UserError
from tests.factories import ROOT

RECIPE_YAML = """\
model: google-bert/bert-base-chinese
output: out
tasks:
  chat:
    data: chat.txt
    objectives: [wwm]
train:
  epochs: 2
  learning_rate: 5e-5
"""
SHIPPED_RECIPES = [path for path in ROOT.glob("recipes/*/*.yaml") if "\ntasks:" in path.read_text()]


@pytest.fixture
def recipe_file(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE_YAML)
    return tmp_path / "recipe.yaml"


def test_paths_resolve_against_recipe_and_overrides_against_cwd(recipe_file, monkeypatch):
    working_directory = recipe_file.parent / "elsewhere"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    recipe = load_recipe(recipe_file, ["tasks.chat.validation=more.txt"])
    assert recipe.model == "google-bert/bert-base-chinese"
    assert recipe.output == recipe_file.parent / "out"
    assert recipe.tasks["chat"].data[0].path == recipe_file.parent / "chat.txt"
    assert recipe.tasks["chat"].validation[0].path == working_directory / "more.txt"
    recipe = load_recipe(recipe_file, ["data_folder=d"])
    assert recipe.tasks["chat"].data[0].path == working_directory / "d/chat.txt"


def test_overrides_set_nested_keys(recipe_file):
    overrides = [
        "train.steps=50",
        "tasks.chat.objectives.0.rate=0.3",
        "tasks.chat.data.encoding=gbk",
    ]
    recipe = load_recipe(recipe_file, overrides)
    assert (recipe.train.steps, recipe.train.epochs, recipe.train.learning_rate) == (50, None, 5e-5)
    assert recipe.tasks["chat"].objectives[0].rate == 0.3
    assert recipe.tasks["chat"].data[0].encoding == "gbk"


def test_labels_are_parsed_as_strings(recipe_file):
    override = "tasks.chat.objectives=[{name: classify, labels: [no, 007, 1]}]"
    recipe = load_recipe(recipe_file, [override])
    assert recipe.tasks["chat"].objectives[0].labels == ["no", "007", "1"]


def test_recipe_loads_from_gbk_with_crlf(recipe_file):
    expected = load_recipe(recipe_file)
    text = "# 房产聊天的配方\n" + RECIPE_YAML
    recipe_file.write_bytes(text.replace("\n", "\r\n").encode("gbk"))
    assert load_recipe(recipe_file) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.setps=5", "train: unknown key 'setps'. Did you mean 'steps'?"),
        ("max_lenght=64", "Did you mean 'max_length'?"),
        ("tasks.chat.objectives=[wmm]", "unknown objective 'wmm'. Did you mean 'wwm'?"),
        ("tasks.chat.objectives.0.rat=1", "Did you mean 'rate'?"),
        ("tasks.chat.objectives.3=mlm", "is a list"),
        ("train.steps=many", "train.steps: Input should be a valid integer"),
        ("train.steps", "is not key=value"),
        ("output=", "output: this key is required"),
        ("tasks.chat.objectives=[mlm,wwm]", "each computes mlm_logits"),
        ("tasks.chat.objectives=[wwm,wwm]", "listed twice"),
        ("tasks.chat.objectives=[sop,nsp]", "each determines the contents of a row"),
        ("tasks.chat.objectives=[match,sop]", "a label is not valid"),
        ("tasks.chat.objectives=[match,similarity]", "a row has one label"),
        ("tasks.chat.objectives=[adversary]", "two tasks or more"),
        ("tasks.chat.objectives=[absent.module:Thing]", "cannot import"),
        ("tasks.chat.objectives=[pathlib:Path]", "is not an Objective"),
        ("tasks.chat={data: a.txt, rows: pair, objectives: reply_shuffle}", "take rows: dialogue"),
        ("tasks.chat.objectives.0.masked=0.95", "masked (0.95) + random (0.1) must be at most 1"),
        ("tasks.chat.objectives.0.entity_rate=0.5", "needs 'entities'"),
        ("tasks.chat.data={queries: q.tsv}", "both 'queries' and 'replies'"),
        ("schedule=[chta]", "Did you mean 'chat'?"),
        ("schedule=[[chat,chat]]", "is duplicated"),
        ("train.batch_tokens=10", "must hold a complete row"),
        ("train.folds=3", "exactly one classifier"),
        ("train.monitor=f1", "task.objective.metric"),
    ],
)
def test_invalid_override_raises_descriptive_error(override, message, recipe_file):
    with pytest.raises(UserError, match=re.escape(message)):
        load_recipe(recipe_file, [override])


YAML_ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE_YAML + "output: again\n", "line 10: a key is duplicated"),
        (RECIPE_YAML + " seed: [", "line 10: not valid YAML"),
        ("- a\n", "should hold keys and values"),
        ("a: " + "[" * 5000, "over 20 levels"),
        ("a: &a [*a]", "over 20 levels"),
        (YAML_ALIAS_BOMB, "100,000 values"),
    ],
    ids=range(6),
)
def test_invalid_yaml_is_rejected(text, message, recipe_file):
    recipe_file.write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(recipe_file)


@pytest.mark.parametrize("path", SHIPPED_RECIPES, ids=lambda p: f"{p.parent.name}/{p.stem}")
def test_shipped_recipes_load_and_round_trip(path):
    recipe = load_recipe(path)
    assert load_recipe(recipe).model_dump() == recipe.model_dump()
