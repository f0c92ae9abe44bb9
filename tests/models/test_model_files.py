"""Strict loading, and exports that transformers loads without dapt."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dapt
from dapt.models.loading import load_model
from data_tools.common.errors import UserError
from tests.models.transformers_reference import convert_to_legacy_names
from tests.runs import read_weights, train_model


@pytest.fixture
def model_copy(models, tmp_path):
    return shutil.copytree(models["bert"], tmp_path / "copy")


def update_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", ["bert", "ernie", "electra", "generator"])
def test_export_loads_as_masked_language_model(family, models, recipe_factory):
    directory = train_model(recipe_factory(model=str(models[family]), layers=1))
    model_class = transformers.AutoModelForMaskedLM
    model, loading_info = model_class.from_pretrained(directory, output_loading_info=True)
    assert not loading_info["missing_keys"]
    assert model.config.num_hidden_layers == 1
    assert len(transformers.pipeline("fill-mask", str(directory))("看[MASK]")) == 5


def test_export_includes_tokenizer_recipe_and_model_card(recipe_factory, models):
    directory = train_model(recipe_factory())
    assert transformers.AutoTokenizer.from_pretrained(directory).tokenize("VIP") == ["vip"]
    assert (directory / "vocab.txt").read_bytes() == (models["bert"] / "vocab.txt").read_bytes()
    assert "main.wwm.loss" in (directory / "README.md").read_text()
    for name in ("config.json", "tokenizer_config.json", "README.md"):
        assert str(models["bert"].parent) not in (directory / name).read_text()
    rerun_output = directory.parent / "rerun"
    dapt.train(directory / "recipe.yaml", [f"output={rerun_output}"])
    actual, expected = read_weights(rerun_output / "model"), read_weights(directory)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["bert", "ernie", "electra", "generator", "nezha"])
def test_load_and_save_round_trip_preserves_weights(family, models, recipe_factory):
    directory = train_model(
        recipe_factory("segmentation", model=str(models[family]), train={"steps": 0})
    )
    before, after = (load_file(path / "model.safetensors") for path in (models[family], directory))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_unused_heads_are_preserved_by_training(recipe_factory):
    pretrained = train_model(recipe_factory(["wwm", "sop"]))
    fine_tuned = train_model(recipe_factory("classify", "reviews.csv", model=str(pretrained)))
    before, after = load_model(pretrained).unused_heads, load_model(fine_tuned).unused_heads
    for head in ("vocabulary", "sop", "next_sentence"):
        torch.testing.assert_close(after[head].tensors, before[head].tensors, rtol=0, atol=0)


def test_new_heads_are_logged_and_pretrained_heads_are_reused(recipe_factory, models, capfd):
    dapt.train(recipe_factory(["rtd", "nsp"], "documents.txt"))
    assert "New heads, with random weights: discriminator\n" in capfd.readouterr().err
    dapt.train(recipe_factory(["rtd"], model=str(models["electra"])))
    assert "New heads, with random weights: vocabulary\n" in capfd.readouterr().err


def test_untrained_mlm_head_logs_warning(recipe_factory, capfd):
    task = {"validation": "chat.txt"}
    adapted_model = train_model(
        recipe_factory(task=task, train={"steps": 100, "learning_rate": 0.01})
    )
    assert "looks random" in capfd.readouterr().err
    dapt.train(recipe_factory(task=task, model=str(adapted_model)))
    assert "looks random" not in capfd.readouterr().err


@pytest.mark.parametrize("family", ["bert", "ernie", "electra", "nezha"])
def test_model_without_weights_trains_only_with_random_weights(
    family, models, recipe_factory, tmp_path
):
    ignore_weights = shutil.ignore_patterns("*.safetensors")
    directory = str(shutil.copytree(models[family], tmp_path / "no_weights", ignore=ignore_weights))
    with pytest.raises(UserError, match="random_weights"):
        dapt.train(recipe_factory(model=directory))
    model = load_model(train_model(recipe_factory(model=directory, random_weights=True)))
    assert model.config.model_type == family


def test_load_model_maps_legacy_names_in_pickle(model_copy, models):
    tensors = load_file(model_copy / "model.safetensors")
    (model_copy / "model.safetensors").unlink()
    torch.save(convert_to_legacy_names(tensors), model_copy / "pytorch_model.bin")
    expected = load_model(models["bert"]).state_dict()
    torch.testing.assert_close(load_model(model_copy).state_dict(), expected, rtol=0, atol=0)


def test_load_model_rejects_pickle_that_runs_code(model_copy):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(model_copy / "created"),)

    (model_copy / "model.safetensors").unlink()
    torch.save({"weight": DirectoryCreator()}, model_copy / "pytorch_model.bin")
    with pytest.raises(UserError, match="could run code"):
        load_model(model_copy)
    assert not (model_copy / "created").exists()


def test_load_model_names_missing_encoder_weight(model_copy):
    tensors = load_file(model_copy / "model.safetensors")
    del tensors["bert.encoder.layer.1.output.dense.bias"]
    save_file(tensors, model_copy / "temporary")
    (model_copy / "temporary").replace(model_copy / "model.safetensors")
    with pytest.raises(UserError, match=r"first encoder.layer.1.output.dense.bias"):
        load_model(model_copy)


def replace_weights_with_list(directory):
    torch.save([1], (directory / "model.safetensors").rename(directory / "a.bin"))


@pytest.mark.parametrize(
    ("corrupt_directory", "message"),
    [
        (lambda path: update_config(path, intermediate_size=9), "does not match the config"),
        (lambda path: update_config(path, model_type="gpt2"), "not a BERT"),
        (lambda path: (path / "config.json").write_text("{"), "not a JSON object"),
        (lambda path: (path / "config.json").unlink(), "no config.json"),
        (lambda path: (path / "vocab.txt").unlink(), "no vocab.txt"),
        (lambda path: os.truncate(path / "model.safetensors", 5000), "corrupt or incomplete"),
        (replace_weights_with_list, "state dict"),
        (lambda path: (path / "dapt.json").write_text('{"format": 99}'), "Upgrade dapt"),
    ],
)
def test_corrupt_model_directory_raises_user_error(
    corrupt_directory, message, model_copy, recipe_factory
):
    corrupt_directory(model_copy)
    with pytest.raises(UserError, match=message):
        dapt.train(recipe_factory(model=str(model_copy)))
